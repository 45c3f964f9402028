# SPDX-License-Identifier: Apache-2.0
"""When burst comes and goes, and how it shares the pool."""

from dataclasses import replace
from uuid import UUID

import pytest

from memlego_plugin.errors import InvalidError
from memlego_plugin.policy import balloon, burst, history, pool
from memlego_plugin.policy.model import Guest, Host, Sample
from memlego_plugin.pool.ledger import Entry, Ledger
from memlego_plugin.pool.pool import Pool
from memlego_plugin.spec import Spec, flavor
from tests.unit.world import TUNING


def guest(now, use_mb, burst_mb=0, size_mb=512, name="g", cold_mb=0):
    free_mb = max(0, size_mb + burst_mb - use_mb)
    sample = Sample(now, size_mb + burst_mb, free_mb, free_mb, cold_mb=cold_mb)
    sizes = size_mb, size_mb, size_mb
    return Guest(name, 512, 128, 1000, *sizes, sample, burst_mb, burst_mb, most_burst_mb=512)


def follow(loads_mb, **options):
    """The burst after each second, if every wish is granted."""
    past, sizes = None, [0]
    for now, use_mb in enumerate(loads_mb):
        view = guest(now, use_mb, sizes[-1], **options)
        past = history.update(past, view, now, TUNING)
        sizes.append(burst.wish(view, past, view.target_mb, now, TUNING).whole_mb)
    return sizes[1:]


def test_it_grows_with_pressure_holds_still_and_ends_with_it():
    sizes = follow([400] * 3 + [600] * 30 + [100] * 20)
    assert sizes[:3] == [0, 0, 0]
    assert set(sizes[5:33]) == {288}
    assert sizes[-1] == 0
    assert max(follow([5000] * 10)) == 512


def test_there_is_none_while_the_balloon_holds_memory():
    assert set(follow([600] * 5, size_mb=480)) == {0}


def test_it_goes_back_before_the_balloon_inflates_or_until_a_deadline():
    def shrinks(now, burst_mb, histories):
        guests = guest(now, 900, burst_mb), guest(now, 900, size_mb=256, name="rival")
        decision = balloon.decide(Host(now, 776, guests), histories, TUNING)
        wish = burst.wish(guests[0], decision.histories["g"], decision.plan["g"], now, TUNING)
        assert wish == burst.Wish(0, 0)
        return "g" in [resize.id for resize in decision.resizes], decision.histories

    shrunk, waiting = shrinks(0, 256, {})
    assert not shrunk
    assert not shrinks(1, 256, waiting)[0]
    assert shrinks(1, 0, waiting)[0]
    assert shrinks(TUNING.unplug_s, 256, waiting)[0]


def test_a_guest_without_figures_or_a_daemon_keeps_what_it_has_and_gets_no_more():
    view = replace(guest(0, 2000, 128), most_burst_mb=128)
    past = history.update(None, view, 0, TUNING)
    for each in (view, replace(view, sample=None, most_burst_mb=512)):
        assert burst.wish(each, past, 512, 0, TUNING).whole_mb == 128


def test_a_guest_has_one_share_of_the_pool_for_swap_and_burst():
    swaps = {key: pool.SwapRequest(500, 500, 1000) for key in "ab"}
    limits = pool.divide(160, swaps, {"a": pool.BurstRequest(500, 500, 0, 1000)})
    assert limits == pool.Limits({"a": 10, "b": 80}, {"a": 70})


def test_cold_burst_yields_to_any_use_and_stuck_burst_costs_its_guest_its_swap():
    swaps = {key: pool.SwapRequest(500, 500, 1000) for key in "ab"}
    cold = {"c": pool.BurstRequest(0, 100, 0, 1000)}
    assert (pool.divide(160, {}, cold).burst, pool.divide(160, swaps, cold).burst) == (
        {"c": 100},
        {"c": 0},
    )
    stuck = {"a": pool.BurstRequest(0, 0, 100, 1000)}
    assert pool.divide(160, swaps, stuck) == pool.Limits({"a": 0, "b": 60}, {"a": 0})


def test_burst_mb_is_a_multiple_of_128():
    assert Spec.parse([("min_mb", "128"), (" Burst-MB", "384 ")]).burst_mb == 384
    with pytest.raises(InvalidError, match="burst_mb=200 is not a multiple of 128: use 128 or 256"):
        Spec.parse([("min_mb", "128"), ("burst_mb", "200")])


def test_a_flavor_with_burst_needs_its_trait_and_a_tenant_can_leave_it_off():
    ceiling = Spec(128, burst_mb=256)
    assert flavor.extra_specs(ceiling)["trait:CUSTOM_MEMLEGO_BURST"] == "required"
    assert flavor.resolve(ceiling, {"memlego_disable": "Burst"}) == Spec(128)
    assert flavor.resolve(ceiling, {"memlego_disable": "demand"}) == replace(ceiling, demand=False)
    assert flavor.resolve(ceiling, {"memlego_agent": "none"}).burst_mb == 0


def test_the_pool_promises_no_more_than_it_has_and_a_new_agent_finds_the_charge(tmp_path):
    def open_pool():
        return Pool(256, tmp_path / "pool", Ledger(tmp_path / "ledger"), tmp_path.joinpath)

    first = open_pool()
    one, other = (first.open(Entry(str(UUID(int=number)))) for number in range(2))
    assert (first.promise_hotplug(one, 192), first.promise_hotplug(other, 192)) == (192, 64)
    one.record_hotplug(192)
    assert first.promise_hotplug(one, 0) == 0
    assert first.promise_hotplug(other, 192) == 64, "given before it was unplugged"

    second = open_pool()
    assert second.load()[one.entry.uuid].hotplug_mb == 192
    assert second.charged_chunks() == 96
