# SPDX-License-Identifier: Apache-2.0
"""The policy over random hosts and histories. World.tick checks promises 1 and 2."""

from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from memlego_plugin.policy import pool
from memlego_plugin.policy.model import Split, Tuning
from memlego_plugin.policy.shares import Claim, split
from tests.unit.world import TUNING, Vm, World

NO_COLD = st.sampled_from([None, 0])


@st.composite
def worlds(draw, inflate_mb=(40, 80, 400), cold_mb=NO_COLD):
    vms = []
    for index in range(draw(st.integers(1, 6))):
        ram_mb = draw(st.integers(128, 4096))
        min_mb = draw(st.integers(32, ram_mb))
        vms.append(
            Vm(
                f"g{index}",
                ram_mb=ram_mb,
                min_mb=min_mb,
                size_mb=draw(st.integers(32, ram_mb)),
                use_mb=draw(st.integers(16, 2 * ram_mb)),
                shares=draw(st.sampled_from([1, 500, 1000, 4000, 1_000_000])),
                inflate_mb=draw(st.sampled_from(inflate_mb)),
                cold_mb=draw(cold_mb),
            )
        )
    floors_mb = sum(vm.min_mb for vm in vms)
    room_mb = draw(st.integers(floors_mb, sum(vm.ram_mb for vm in vms) + 100))
    return World(room_mb, vms, tuning=Tuning(split=draw(st.sampled_from(Split))))


EVENTS = st.tuples(
    st.sampled_from(["use", "deflate", "mute", "stall", "floor", "room"]),
    st.integers(0, 5),
    st.floats(0, 1),
    st.integers(1, 12),
)


def befall(world, what, index, amount):
    vm = world.vms[index % len(world.vms)]
    floors_mb = sum(each.min_mb for each in world.vms)
    if what == "use":
        vm.use_mb = int(amount * 2 * vm.ram_mb)
    elif what == "deflate":
        vm.size_mb += int(amount * (vm.ram_mb - vm.size_mb))
    elif what == "mute":
        vm.reports = amount < 0.5
    elif what == "stall":
        vm.inflate_mb = 0 if amount < 0.5 else 80
    elif what == "floor":
        most_mb = min(vm.ram_mb, world.room_mb - floors_mb + vm.min_mb)
        vm.min_mb = 32 + int(amount * (most_mb - 32))
    else:
        world.room_mb = floors_mb + int(amount * world.room_mb)


@settings(max_examples=150)
@given(worlds((0, 1, 80), st.none() | st.integers(0, 9000)), st.lists(EVENTS, max_size=15))
def test_floors_and_the_budget_hold_through_any_history_and_are_restored_after(world, events):
    for what, index, amount, seconds in events:
        befall(world, what, index, amount)
        world.run(seconds)
    for vm in world.vms:
        vm.inflate_mb, vm.reports = 400, True
    world.run(TUNING.stuck_rest_s + 15)
    assert world.charged_mb() <= world.room_mb
    assert all(vm.size_mb >= vm.min_mb for vm in world.vms)


@settings(max_examples=150)
@given(worlds())
def test_under_a_steady_load_sizes_settle_and_stay(world):
    targets = {vm.id: [vm.target_mb] for vm in world.vms}
    for resize in world.run(120):
        targets[resize.id].append(resize.target_mb)
    assert world.run(30) == []
    for history in targets.values():
        rises = [b > a for a, b in pairwise(history) if abs(b - a) >= TUNING.dead_band_mb]
        assert sum(a != b for a, b in pairwise(rises)) <= 2, history


@settings(max_examples=100)
@given(worlds())
def test_no_guest_goes_short_while_another_has_plenty(world):
    world.run(120)
    slack_mb = 2 * TUNING.dead_band_mb
    short = any(vm.size_mb + slack_mb < min(vm.use_mb, vm.ram_mb) for vm in world.vms)
    plenty = any(vm.size_mb - slack_mb > max(vm.min_mb, vm.use_mb / 0.8) for vm in world.vms)
    assert not (short and plenty)


CLAIMS = st.dictionaries(
    st.text("abcdefgh", min_size=1, max_size=1),
    st.builds(Claim, st.integers(0, 300), st.integers(0, 1000), st.integers(1, 1_000_000)),
)


@given(st.integers(-10, 4000), CLAIMS)
def test_a_split_is_whole_bounded_and_fair(total, claims):
    got = split(total, claims)
    most = {key: max(claim.least, claim.most) for key, claim in claims.items()}
    assert sum(got.values()) == min(
        max(total, sum(c.least for c in claims.values())), sum(most.values())
    )
    for key, claim in claims.items():
        assert claim.least <= got[key] <= most[key]
        for other, rival in claims.items():
            if got[key] < most[key] and got[other] > rival.least:
                assert (got[key] + 1) * rival.weight >= (got[other] - 1) * claim.weight


WISHES = st.dictionaries(
    st.text("abcdef", min_size=1, max_size=1),
    st.builds(pool.SwapRequest, st.integers(0, 600), st.integers(0, 500), st.integers(1, 5000)),
)


@given(st.integers(0, 1000), WISHES)
def test_pool_limits_stay_under_the_pool_and_the_ceilings(pool_chunks, requests):
    limits = pool.divide(pool_chunks, requests, {}).swap
    assert sum(limits.values()) <= pool_chunks
    assert all(limits[key] <= asks.ceiling_chunks for key, asks in requests.items())


@given(st.integers(0, 2000))
def test_with_room_in_the_pool_a_guest_is_never_made_to_demote(want):
    limit = pool.divide(10_000, {"a": pool.SwapRequest(want, 10_000, 1)}, {}).swap["a"]
    assert want <= limit - min(-(-limit // 4), 32)  # is_crowded() in the module


def test_a_contended_pool_goes_by_shares_and_a_modest_guest_gets_all_it_wants():
    requests = {
        "heavy": pool.SwapRequest(500, 500, 3000),
        "light": pool.SwapRequest(500, 500, 1000),
        "modest": pool.SwapRequest(3, 500, 1000),
    }
    assert pool.divide(104, requests, {}).swap == {"heavy": 75, "light": 25, "modest": 4}


BURSTS = st.dictionaries(
    st.text("defgh", min_size=1, max_size=1),
    st.builds(
        lambda working, cold, shares: pool.BurstRequest(working, working + cold, 0, shares),
        st.integers(0, 300),
        st.integers(0, 300),
        st.integers(1, 5000),
    ),
)


@given(st.integers(0, 1000), WISHES, BURSTS)
def test_swap_and_burst_together_stay_under_the_pool_and_waste_none(pool_chunks, swaps, bursts):
    limits = pool.divide(pool_chunks, swaps, bursts)
    assert all(0 <= limits.swap[key] <= asks.ceiling_chunks for key, asks in swaps.items())
    assert all(0 <= limits.burst[key] <= asks.whole_chunks for key, asks in bursts.items())
    plenty = pool.divide(10**6, swaps, bursts)
    wanted = sum(plenty.swap.values()) + sum(plenty.burst.values())
    assert sum(limits.swap.values()) + sum(limits.burst.values()) == min(pool_chunks, wanted)
