# SPDX-License-Identifier: Apache-2.0
"""The filter and the weigher on nova's own objects, with no cloud."""

import socket
from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nova import exception, objects
from nova.scheduler import weights

from memlego_plugin.nova import groups, instances, scheduler
from memlego_plugin.nova.scheduler import MemLegoFilter, MemLegoWeigher
from memlego_plugin.policy import admission
from memlego_plugin.policy.admission import Capacity, Commitment
from memlego_plugin.policy.needs import HostNeed
from tests.openstack.hosts import arrive, flavor, host, request

MANAGED, ORDINARY = flavor(400, min_mb=100), flavor(400)
HUGE_PAGES = {"hw:mem_page_size": "large"}
FLAVORS = st.builds(
    lambda ram, floor: flavor(ram, min_mb=min(ram, floor)) if floor else flavor(ram),
    st.integers(64, 900),
    st.none() | st.integers(32, 900),
)


def passes(state, wanted, uuid=None):
    return MemLegoFilter().host_passes(state, request(wanted, uuid))


@settings(max_examples=100)
@given(st.lists(FLAVORS, max_size=6), st.lists(FLAVORS, max_size=2), st.integers(0, 3), FLAVORS)
def test_the_filter_is_the_admission_rule_whatever_came_or_went_since_the_report(
    reported, come, gone, wanted
):
    state = host("h", reported, 2000)
    for uuid in list(state.instances)[:gone]:
        del state.instances[uuid]
        state.num_instances -= 1
    for each in come:
        arrive(state, flavor=each)
    promises = [instances.commitment_of(each) for each in (*reported[gone:], *come, wanted)]
    fits = admission.needed_mb(Capacity(2000, 100, 50, None), promises) <= 2000
    assert passes(state, wanted) == fits


def test_instances_that_are_chosen_but_not_listed_count_as_the_one_asked_for():
    state = host("h", [], 100 + 300 + 3 * 150)
    state.num_instances = 2
    assert passes(state, MANAGED)
    state.num_instances = 3
    assert not passes(state, MANAGED)


def test_an_instance_that_has_migrated_away_does_not_count_though_it_is_still_listed():
    state = host("h", [ORDINARY], 1000)
    arrive(state, flavor=ORDINARY)
    assert not passes(state, ORDINARY)
    state.num_instances -= 1
    assert passes(state, ORDINARY)


def test_a_visitor_counts_and_an_instance_that_resizes_in_place_counts_once():
    state = host("h", [ORDINARY], 1000, visitors={"leaving": Commitment(400, None)})
    assert not passes(state, flavor(64))
    assert passes(state, ORDINARY, next(iter(state.instances)))


@pytest.mark.parametrize(
    ("state", "wanted", "reason"),
    [
        (host("h"), MANAGED, "it does not have MemLego"),
        (host("h", [], 9000, agent_up=False), MANAGED, "its agent does not answer"),
        (host("h", [], 9000, bricks=("balloon",)), flavor(400, min_mb=99, swap_mb=8), "no swap"),
        (host("h", [], 9000, capacity=Capacity(9000, 0, 0, 200)), MANAGED, "add 100 MiB of swap"),
        (host("h", [MANAGED], 9000, agent_up=False, capacity=None), ORDINARY, "is not known"),
        (host("h", [], 500), ORDINARY, "raise budget_mb to 550"),
    ],
)
def test_it_logs_why_not(caplog, state, wanted, reason):
    with caplog.at_level("INFO"):
        assert not passes(state, wanted)
    assert reason in caplog.text


def test_ordinary_instances_need_neither_memlego_nor_its_agent():
    assert passes(host("h"), ORDINARY)
    assert passes(host("h", [], 9000, agent_up=False), ORDINARY)
    assert passes(host("h", [ORDINARY], 9000, agent_up=False, capacity=None), ORDINARY)


def test_a_report_of_a_later_release_closes_only_that_host():
    later, known = host("later", [], 9000), host("known", [], 9000)
    later.stats["memlego"] = '{"version": 2}'
    assert list(MemLegoFilter().filter_all([later, known], request(MANAGED))) == [known]


def test_an_image_or_a_port_that_pins_memory_is_refused_with_the_reason():
    locked, passed_through = request(MANAGED), request(MANAGED)
    locked.image = objects.ImageMeta.from_dict({"properties": {"hw_locked_memory": "true"}})
    passed_through.pci_requests = objects.InstancePCIRequests(
        requests=[objects.InstancePCIRequest(count=1)]
    )
    for each, reason in ((locked, "locked memory"), (passed_through, "PCI passthrough")):
        with pytest.raises(exception.NoValidHost, match=reason):
            MemLegoFilter().host_passes(host("h", [], 9000), each)


def test_the_weigher_prefers_low_pressure_and_pool_headroom():
    hosts = [
        host("both", [], 9000, pressure=0.5, pool_free=0.2),
        host("idle", [], 9000),
        host("pool", [], 9000, pool_free=0.2),
        host("pressed", [], 9000, pressure=0.5),
    ]
    handler = weights.HostWeightHandler()
    ranked = handler.get_weighed_objects([MemLegoWeigher()], hosts, request(MANAGED))
    assert [each.obj.host for each in ranked] == ["idle", "pool", "pressed", "both"]


def test_the_weigher_goes_by_use_and_peaks_and_counts_what_it_has_just_placed():
    def ranking():
        ranked = weights.HostWeightHandler().get_weighed_objects([MemLegoWeigher()], hosts, wanted)
        return [each.obj.host for each in ranked]

    wanted = request(MANAGED)
    hosts = [
        host("busy", [MANAGED], 9000, need=HostNeed(9000, 6000, 6000)),
        host("peaky", [MANAGED], 9000, need=HostNeed(9000, 2000, 6000)),
        host("sold out but idle", [MANAGED] * 20, 9000, need=HostNeed(9000, 3000, 3000)),
    ]
    assert ranking() == ["sold out but idle", "peaky", "busy"]
    hosts[2].num_instances += 3
    assert ranking() == ["peaky", "sold out but idle", "busy"]


@pytest.mark.parametrize("wanted", [MANAGED, ORDINARY])
def test_a_starved_host_is_passed_over_whatever_its_floors_allow(wanted):
    assert not passes(host("h", [], 9000, need=HostNeed(9000, 9500, 9500, True, True)), wanted)
    assert passes(host("h", [], 9000, need=HostNeed(9000, 100, 9500, False, True)), wanted)


@pytest.mark.parametrize(
    ("stored", "now", "floor_mb"),
    [
        ("100/400", ORDINARY, 100),
        ("100/400", flavor(800), 200),
        ("100/400", flavor(64), 32),
        ("100/400", flavor(800, min_mb=50), None),
        ("100/400", objects.Flavor(memory_mb=400, swap=0, extra_specs=HUGE_PAGES), None),
        ("100/0", ORDINARY, None),
    ],
)
def test_an_adopted_floor_is_the_same_part_of_any_flavor_that_can_have_one(stored, now, floor_mb):
    instance = objects.Instance(system_metadata={instances.ADOPTED: stored})
    spec = instances.adopted_spec(instance, now)
    assert (spec and spec.min_mb) == floor_mb


def test_a_group_outweighs_spreading_but_not_pressure_and_counts_its_own_request(monkeypatch):
    def best(wanted):
        weighers = [MemLegoWeigher()]
        return weights.HostWeightHandler().get_weighed_objects(weighers, hosts, wanted)[0].obj.host

    hosts = [
        host("idle", [], 9000),
        host("fellow", [], 9000, pressure=0.4, pool_free=0.1),
        host("pressed", [], 9000, pressure=0.5),
    ]
    piped = flavor(400, min_mb=100, pipe=True)
    monkeypatch.setattr(groups, "hosts_of_fellows", lambda _: {"fellow", "pressed"})
    assert (best(request(piped)), best(request(MANAGED))) == ("fellow", "idle")

    monkeypatch.setattr(groups, "hosts_of_fellows", lambda _: set())
    several = request(piped)
    assert best(several) == "idle"
    hosts[1].num_instances += 1
    assert best(several) == "fellow"


def test_a_misspelt_key_is_refused_at_a_boot_and_does_not_tie_an_instance_down(monkeypatch):
    monkeypatch.setattr(scheduler, "_adopted_spec", lambda _: None)
    boot, move = (request(flavor(400, minmb=100)) for _ in range(2))
    with pytest.raises(exception.NoValidHost, match="did you mean 'memlego:min_mb'"):
        MemLegoFilter().host_passes(host("h"), boot)
    for place in ({"cell": objects.CellMapping()}, {"cell": None, "allow_cross_cell_move": True}):
        move.requested_destination = objects.Destination(**place)
        assert MemLegoFilter().host_passes(host("h"), move)


def test_the_filter_opens_no_connection(monkeypatch):
    wanted = request(flavor(400, min_mb=100, pipe=True))
    wanted.image = objects.ImageMeta.from_dict({"id": str(uuid4()), "properties": {}})
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("it uses the network"))
    assert MemLegoFilter().host_passes(host("h", [], 9000, bricks=("balloon", "pipe")), wanted)
