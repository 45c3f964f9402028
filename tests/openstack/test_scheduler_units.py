# SPDX-License-Identifier: Apache-2.0
"""The filter and the weigher on nova's own objects, with no cloud."""

import socket
from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nova import exception, objects
from nova.scheduler import weights

from memlego_plugin.nova import groups, instances
from memlego_plugin.nova.scheduler import MemLegoFilter, MemLegoWeigher
from memlego_plugin.policy import admission
from memlego_plugin.policy.admission import Capacity, Commitment
from tests.openstack.hosts import arrive, flavor, host, request

MANAGED, ORDINARY = flavor(400, min_mb=100), flavor(400)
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
    assert [each.obj.host for each in ranked] == ["idle", "pressed", "pool", "both"]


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


def test_a_misspelt_key_is_refused_at_a_boot_and_does_not_tie_an_instance_down():
    boot, move = (request(flavor(400, minmb=100)) for _ in range(2))
    with pytest.raises(exception.NoValidHost, match="did you mean 'memlego:min_mb'"):
        MemLegoFilter().host_passes(host("h"), boot)
    move.requested_destination = objects.Destination(cell=objects.CellMapping())
    assert MemLegoFilter().host_passes(host("h"), move)


def test_the_filter_opens_no_connection(monkeypatch):
    wanted = request(flavor(400, min_mb=100, pipe=True))
    wanted.image = objects.ImageMeta.from_dict({"id": str(uuid4()), "properties": {}})
    monkeypatch.setattr(socket, "socket", lambda *_: pytest.fail("it uses the network"))
    assert MemLegoFilter().host_passes(host("h", [], 9000, bricks=("balloon", "pipe")), wanted)
