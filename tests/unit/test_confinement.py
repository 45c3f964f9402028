# SPDX-License-Identifier: Apache-2.0
"""Who is flagged for keeping memory, and the soft limit that follows."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import etree

from memlego_plugin.errors import InvalidError
from memlego_plugin.host.libvirt import soft_limit
from memlego_plugin.policy.confinement import Holder, Standing, judge
from memlego_plugin.policy.model import Tuning

ROOM_MB = 1200
GREEDY = Holder("greedy", ram_mb=1000, min_mb=200, shares=1000, held_mb=1000, defiant=True)
MEEK = Holder("meek", ram_mb=1000, min_mb=200, shares=1000, held_mb=200)
STARVED = replace(MEEK, critical=True)


def shares_after(*moments, free_mb=0):
    """Each moment is the holders as they are, 40 s after the last."""
    standings = {holder.id: Standing() for holder in moments[0]}
    for index, holders in enumerate(moments):
        standings = judge(
            holders, standings, room_mb=ROOM_MB, free_mb=free_mb, now=40 * index, tuning=Tuning()
        )
    return {key: each.share_mb for key, each in standings.items() if each.share_mb is not None}


def test_holding_more_than_a_share_is_an_offence_only_once_it_has_hurt_for_long():
    assert shares_after(*[(GREEDY, MEEK)] * 3) == {}
    assert shares_after(*[(GREEDY, STARVED)] * 2) == {}
    assert shares_after(*[(replace(GREEDY, defiant=False), STARVED)] * 3) == {}
    assert shares_after((GREEDY, STARVED), (GREEDY, MEEK), (GREEDY, STARVED)) == {}
    assert shares_after(*[(GREEDY, STARVED)] * 3) == {"greedy": 600}
    assert shares_after(*[(GREEDY, MEEK)] * 3, free_mb=-100) == {"greedy": 600}
    assert shares_after(*[(GREEDY, replace(STARVED, shares=3000))] * 3) == {"greedy": 400}


@pytest.mark.parametrize(("step_mb", "flagged"), [(40, {}), (4, {"greedy": 600})])
def test_a_slow_giver_is_spared_and_one_that_only_dribbles_is_not(step_mb, flagged):
    moments = [(replace(GREEDY, held_mb=1000 - step_mb * n), STARVED) for n in range(5)]
    assert shares_after(*moments) == flagged


def test_a_flag_outlasts_the_hurt_and_goes_when_the_guest_is_within_its_share():
    flagged = [(GREEDY, STARVED)] * 3
    assert shares_after(*flagged, (GREEDY, MEEK)) == {"greedy": 600}
    assert shares_after(*flagged, (replace(GREEDY, held_mb=600), MEEK)) == {}
    assert shares_after(*flagged, (GREEDY,)) == {}


def test_chunks_that_are_kept_come_out_of_the_share_but_never_out_of_the_floor():
    for owed_mb, share_mb in ((100, 500), (900, 200)):
        kept = [(GREEDY, replace(MEEK, owed_pool_mb=owed_mb))] * 4
        assert shares_after(*kept) == {"meek": share_mb}
        assert shares_after(*kept, (GREEDY, MEEK)) == {}


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.tuples(*[st.integers(1, 1000)] * 3, st.booleans()), min_size=1, max_size=6))
def test_nobody_is_held_below_its_floor_or_flagged_while_at_it(guests):
    holders = [
        Holder(str(key), 1000, min_mb, shares, held_mb, critical=starved, defiant=True)
        for key, (min_mb, shares, held_mb, starved) in enumerate(guests)
    ]
    for key, share_mb in shares_after(*[holders] * 3, free_mb=-500).items():
        assert holders[int(key)].min_mb <= share_mb < holders[int(key)].held_mb


def test_the_mark_is_read_with_the_limit_and_a_later_one_is_refused():
    xml = (
        "<domain><metadata><c:confined xmlns:c='urn:memlego:confinement' version='{}' "
        "share_mb='600' usual_kb='9007199254740991'/></metadata>"
        "<memtune><soft_limit unit='KiB'>679936</soft_limit></memtune></domain>"
    )
    assert soft_limit.read(etree.fromstring(xml.format(1))) == soft_limit.Mark(600, 2**53 - 1, 664)
    with pytest.raises(InvalidError, match="later release"):
        soft_limit.read(etree.fromstring(xml.format(2)))
