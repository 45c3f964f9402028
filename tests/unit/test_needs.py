# SPDX-License-Identifier: Apache-2.0
"""A host's record of what its guests need."""

from memlego_plugin.policy.needs import DAY_S, GuestNeed, HostNeed, Needs, Starvation

HOUR_S = 3600


def test_starvation_takes_a_while_to_begin_and_then_does_not_flap():
    starvation, states = Starvation(), []
    for now in range(200):
        if now < 100 and now % 3 == 0:
            starvation.add(now, 1)
        states.append(starvation.lasts(now))
    assert states == [False] * 27 + [True] * 132 + [False] * 41
    starvation.add(200, 1)
    assert not starvation.lasts(200)


def test_a_peak_is_of_one_moment_leaves_with_its_guest_and_ages_out():
    needs = Needs()
    needs.note(0, {"a": 900, "b": 200}, True)
    needs.note(1, {"a": 100, "b": 700}, False)
    needs.note(HOUR_S, {"a": 100, "b": 300}, False)
    assert needs.of_host(HOUR_S, 1000, False) == HostNeed(1000, 400, 1100, False, True)
    assert needs.of_guests() == {"a": GuestNeed(100, 900, 900), "b": GuestNeed(300, 700, 200)}

    # A newcomer would have been there at the peak too.
    needs.note(2 * HOUR_S, {"a": 100, "b": 300, "c": 50}, False)
    assert needs.of_host(2 * HOUR_S, 1000, False).peak_mb == 1150
    needs.note(3 * HOUR_S, {"b": 300, "c": 50}, False)
    assert needs.of_host(3 * HOUR_S, 1000, False).peak_mb == 350

    needs.note(later := DAY_S + 4 * HOUR_S, {"b": 10}, False)
    assert needs.of_host(later, 1000, False) == HostNeed(1000, 10, 10)
    assert needs.of_guests() == {"b": GuestNeed(10, 10, 10)}
