# SPDX-License-Identifier: Apache-2.0
"""The planner of 'memlego rebalance'."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memlego_plugin.policy import rebalance
from memlego_plugin.policy.needs import GuestNeed, HostNeed
from tests.bench.cluster_model import offer_of, request_of

ROOM_MB = 10_000
FULL_MB = 9_500


def guest(name, need_mb, peak_mb=None, held_mb=4096, **fields):
    need = GuestNeed(need_mb, peak_mb or need_mb, peak_mb or need_mb)
    return rebalance.Guest(name, request_of(4096), need, held_mb, **fields)


def host(name, *guests, budget_mb=ROOM_MB, **fields):
    need_mb = sum(each.need.now_mb for each in guests)
    peak_mb = sum(each.need.peak_mb for each in guests)
    need = HostNeed(ROOM_MB, need_mb, peak_mb, need_mb > ROOM_MB, peak_mb > ROOM_MB)
    offer = offer_of(budget_mb, [each.request for each in guests])
    return rebalance.Host(name, need, offer, guests, **fields)


def moves(*hosts):
    planned = rebalance.plan(hosts).moves
    return [("+".join(each.id for each in move.guests), move.destination) for move in planned]


FIXED = guest("fixed", 7000, stays_because="it is locked")
EMPTY = host("empty")


def test_one_move_that_is_enough_beats_two_and_the_cheapest_such_is_taken():
    guests = [
        guest("small", 900, held_mb=900),
        guest("large", 3000, held_mb=4000),
        guest("dirty", 3000, held_mb=3000, dirty_mb_s=500),
        guest("calm", 3000, held_mb=3500),
        guest("tiny", 900, held_mb=900),
    ]
    assert moves(host("h", *guests), EMPTY) == [("calm", "empty")]


def test_a_group_moves_whole_to_one_host_or_stays():
    pair = [guest(name, 2000, group="db") for name in "ab"]
    assert moves(host("h", FIXED, *pair), EMPTY) == [("a+b", "empty")]
    assert not moves(host("h", FIXED, *pair), host("one floor", budget_mb=300))
    assert not moves(host("h", FIXED, pair[0], replace(pair[1], stays_because="so")), EMPTY)


@pytest.mark.parametrize(
    "other",
    [
        host("other", guest("x", 8000)),
        host("other", budget_mb=100),
        host("other", zone="elsewhere"),
        replace(host("other"), offer=None),
        replace(host("other"), need=HostNeed(ROOM_MB, 0, 0, True, True)),
        host("barred"),
    ],
)
def test_a_host_that_cannot_take_the_guest_gets_none(other):
    plan = rebalance.plan([host("h", FIXED, guest("g", 4000, barred=frozenset(["barred"]))), other])
    assert not plan.moves
    assert "no other host in its zone" in plan.unrelieved["h"]


def test_rivals_do_not_meet():
    sources = [host(name, FIXED, guest(name, 3500, rivals="web")) for name in "ab"]
    assert moves(*sources, EMPTY) == [("a", "empty")]


def test_a_past_peak_moves_a_guest_only_to_a_host_that_would_hold_both_peaks():
    peaky = host("peaky", guest("x", 100, 7000))
    past, present = (host("h", FIXED, guest("g", now_mb, 4000)) for now_mb in (100, 4000))
    assert not moves(past, peaky)
    assert moves(present, peaky) == [("g", "peaky")]
    steady = host("steady", guest("y", 5000))
    assert moves(past, peaky, steady) == moves(present, peaky, steady) == [("g", "steady")]


def test_a_host_that_still_counts_as_starved_after_its_relief_is_left_alone():
    relieved = replace(host("h", guest("g", 7000)), need=HostNeed(ROOM_MB, 7000, 7000, True, True))
    assert rebalance.plan([relieved, EMPTY]) == rebalance.Plan()


def test_it_says_why_a_guest_stays():
    plan = rebalance.plan([host("h", FIXED, replace(FIXED, id="too")), EMPTY])
    assert plan.unrelieved["h"].endswith("it is locked")


@given(st.lists(st.lists(st.integers(200, 5000), max_size=7), min_size=2, max_size=6))
def test_no_plan_overfills_a_host_and_one_that_relieves_all_needs_no_second(sizes):
    before = {
        str(h): [guest(f"{h}.{n}", mb) for n, mb in enumerate(s)] for h, s in enumerate(sizes)
    }
    plan = rebalance.plan([host(name, *guests) for name, guests in before.items()])
    after = {name: list(guests) for name, guests in before.items()}
    for move in plan.moves:
        after[move.source].remove(move.guests[0])
        after[move.destination].append(replace(move.guests[0], stays_because="it has moved"))
    hosts = {name: host(name, *guests) for name, guests in after.items()}
    assert max(Counter(move.guests for move in plan.moves).values(), default=1) == 1
    assert all(hosts[move.destination].need.need_mb <= FULL_MB for move in plan.moves)
    starved = {name for name, each in hosts.items() if each.need.is_starved}
    assert starved <= plan.unrelieved.keys()
    assert starved or not moves(*hosts.values())
