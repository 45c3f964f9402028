# SPDX-License-Identifier: Apache-2.0
"""Whose memory the host pages out, and the ceiling that a contended host sets for a balloon."""

from dataclasses import dataclass, field, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memlego_plugin.policy import balloon, cold
from memlego_plugin.policy.cold import Holder
from memlego_plugin.policy.model import Guest, Host, Sample, Tuning
from memlego_plugin.policy.presets import PRESETS

TUNING = Tuning()
BUDGET_MB = 4096
HEADROOM_MB = cold.headroom_mb(BUDGET_MB)
LEAST_MB = 256
THRASHING = 0.5


def holder(name, held_mb=1024, shares=1000, **more):
    return Holder(name, held_mb, LEAST_MB, shares, **more)


def decide(free_mb, holders, stalled=None, budget_mb=BUDGET_MB, tuning=TUNING):
    """The decision after a second in which guests have stalled for the given parts of it."""
    past = cold.decide(0, budget_mb, budget_mb, holders, cold.State(), tuning).state
    later = [replace(each, stalled_s=(stalled or {}).get(each.id, 0)) for each in holders]
    return cold.decide(1, budget_mb, free_mb, later, past, tuning)


@dataclass
class Qemu:
    id: str
    held_mb: int
    wants_mb: int = 0
    """It thrashes while it holds less, and reads back as much as it can."""
    shares: int = 1000
    fakes: float = 0.0
    taken_mb: int = 0
    stalled_s: float = 0.0


@dataclass
class PagingHost:
    qemus: list[Qemu]
    now: float = 0.0
    state: cold.State = field(default_factory=cold.State)

    @property
    def free_mb(self):
        return BUDGET_MB - sum(qemu.held_mb for qemu in self.qemus)

    def run(self, seconds):
        """Returns the last decision."""
        for _ in range(2 * seconds):
            self.now += 0.5
            for qemu in self.qemus:
                lacking_mb = max(0, qemu.wants_mb - qemu.held_mb)
                qemu.held_mb += min(lacking_mb, 8, max(0, self.free_mb))
                qemu.stalled_s += 0.5 * max(qemu.fakes, THRASHING * bool(lacking_mb))
            holders = [
                holder(q.id, q.held_mb, q.shares, taken_mb=q.taken_mb, stalled_s=q.stalled_s)
                for q in self.qemus
            ]
            decision = cold.decide(self.now, BUDGET_MB, self.free_mb, holders, self.state, TUNING)
            self.state = decision.state
            for qemu in self.qemus:
                qemu.held_mb -= decision.takes_mb.get(qemu.id, 0)
                qemu.taken_mb += decision.takes_mb.get(qemu.id, 0)
                assert qemu.held_mb >= LEAST_MB
        return decision


def test_idle_guests_give_until_there_is_headroom_and_no_longer():
    host = PagingHost([Qemu("a", 2048), Qemu("b", 2048)])
    assert not host.run(10).takes_mb
    assert host.free_mb == pytest.approx(HEADROOM_MB, abs=2)


def test_the_pace_falls_as_pressure_nears_the_target():
    def take_mb(part):
        stalled = {"a": part * TUNING.stall_target}
        return decide(HEADROOM_MB // 2, [holder("a")], stalled).takes_mb.get("a", 0)

    assert [take_mb(part) for part in (0, 0.5, 1, 2)] == [32, 16, 0, 0]


def test_the_oldest_memory_goes_first_and_none_that_is_warm_goes_unhurriedly():
    holders = [holder(name, idle_s=s) for name, s in (("warm", 29), ("cold", 30), ("old", 900))]
    assert decide(HEADROOM_MB - 10, holders).takes_mb == {"old": 10}
    assert decide(HEADROOM_MB // 2, holders).takes_mb == {"old": 32, "cold": 32}


def test_in_a_hurry_cold_memory_goes_before_warm_even_from_a_guest_that_waits():
    holders = [holder("warm", idle_s=0), holder("cold", idle_s=30)]
    decision = decide(HEADROOM_MB // 2 - 70, holders, {"cold": THRASHING})
    assert decision.takes_mb == {"cold": 64, "warm": 6}
    assert decision.state.thrashed_at < 0


def test_more_shares_keep_cold_memory_for_longer():
    holders = [holder("heavy", shares=4000, idle_s=300), holder("light", idle_s=100)]
    assert decide(HEADROOM_MB - 10, holders).takes_mb == {"light": 10}


def test_reading_from_the_disk_is_pressure_although_the_cgroup_sees_no_stall():
    past = decide(HEADROOM_MB, [holder("a")]).state
    later = [holder("a", faults=50)]
    assert not cold.decide(2, BUDGET_MB, HEADROOM_MB // 2, later, past, TUNING).takes_mb


def test_a_guest_is_asked_again_once_its_pressure_has_faded():
    past, later = decide(HEADROOM_MB, [holder("a")], {"a": 0.02}).state, [holder("a")]
    assert not cold.decide(2, BUDGET_MB, HEADROOM_MB // 2, later, past, TUNING).takes_mb
    assert cold.decide(30, BUDGET_MB, HEADROOM_MB // 2, later, past, TUNING).takes_mb


def test_the_lower_half_of_the_headroom_is_made_even_from_a_guest_that_hurts():
    assert decide(HEADROOM_MB // 2 - 20, [holder("a")], {"a": 0.05}).takes_mb == {"a": 20}


def test_a_guest_that_misses_what_is_compressed_has_its_floor_beside_that():
    holders = [holder("a", LEAST_MB + 100, compressed_mb=90)]
    assert decide(0, holders).takes_mb["a"] > 10
    assert decide(0, holders, {"a": 0.05}).takes_mb == {"a": 10}


def test_a_growing_guest_is_served_by_an_idle_one_and_loses_nothing():
    idle, busy = Qemu("idle", 3300), Qemu("busy", 512, wants_mb=2500)
    assert not PagingHost([idle, busy]).run(180).shares_mb
    assert (busy.held_mb, busy.taken_mb) == (2500, 0)


def test_the_headroom_follows_growth_up_to_an_eighth_of_the_budget_and_falls_back():
    def headroom_mb(grown_mb, later_s=0):
        state, grown = decide(BUDGET_MB, [holder("a")]).state, [holder("a", 1024 + grown_mb)]
        state = cold.decide(2, BUDGET_MB, BUDGET_MB, grown, state, TUNING).state
        return cold.decide(2 + later_s, BUDGET_MB, BUDGET_MB, grown, state, TUNING).headroom_mb

    assert [headroom_mb(mb) for mb in (0, 100, 1000)] == [HEADROOM_MB, 300, BUDGET_MB // 8]
    assert headroom_mb(1000, later_s=300) == HEADROOM_MB


@pytest.mark.parametrize(("stalled", "takes_mb"), [(0, {"a": 100}), (THRASHING, {})])
def test_a_guest_that_misses_its_memory_gives_none_to_widen_the_headroom(stalled, takes_mb):
    past = replace(decide(BUDGET_MB, [holder("a", 2048)]).state, growth_mb_s=1000)
    later, free_mb = [holder("a", 2048, stalled_s=stalled)], BUDGET_MB // 16 - 100
    assert free_mb >= HEADROOM_MB // 2
    assert cold.decide(2, BUDGET_MB, free_mb, later, past, TUNING).takes_mb == takes_mb


def test_a_short_spurt_is_made_up_for_afterwards_and_a_long_one_as_it_goes():
    def takes(*grown_mb, free_mb=HEADROOM_MB - 50):
        state, found = cold.State(), []
        for now, size_mb in enumerate((0, *grown_mb)):
            holders = [holder("idle", 2048, idle_s=60), holder("busy", 512 + size_mb, idle_s=0)]
            decision = cold.decide(now, BUDGET_MB, free_mb, holders, state, TUNING)
            assert decision.takes_mb or decision.is_behind
            state, found = decision.state, [*found, decision.takes_mb.get("idle", 0)]
        return found[1:]

    assert takes(80, 160, 160) == [0, 0, 50]
    assert takes(80, 160, 240, 320) == [0, 0, 0, 50]
    assert takes(80, free_mb=HEADROOM_MB // 2 - 20) == [20]


def test_contention_begins_only_after_it_has_lasted_and_ends_after_the_thrashing():
    host = PagingHost([Qemu("a", 3000, wants_mb=9000), Qemu("b", 1000, wants_mb=9000)])
    assert not any(host.run(1).shares_mb for _ in range(10))
    assert host.run(5).shares_mb.keys() == {"a"}
    even_mb = pytest.approx((BUDGET_MB - HEADROOM_MB) / 2, abs=8)
    assert host.run(120).shares_mb == {"a": even_mb, "b": even_mb}
    for qemu in host.qemus:
        qemu.wants_mb = 0
    host.run(25)
    assert host.now < host.state.contended_until
    assert not host.run(10).shares_mb
    assert host.now > host.state.contended_until


def test_short_spells_of_thrashing_do_not_add_up_to_contention():
    state, stalled_s = cold.State(), 0.0
    for now in range(120):
        is_spell = now % 15 < 8
        stalled_s += THRASHING * is_spell
        holders = [holder("a", 4000, stalled_s=stalled_s)]
        free_mb = 0 if is_spell else HEADROOM_MB
        state = cold.decide(now, BUDGET_MB, free_mb, holders, state, TUNING).state
        assert state.contended_until < now
    assert state.thrashed_at > 100


SHARES = st.sampled_from([250, 1000, 4000])
FIRST_MB = st.integers(LEAST_MB, BUDGET_MB - LEAST_MB)
ABOVE_FLOORS_MB = BUDGET_MB - HEADROOM_MB // 2 - 2 * LEAST_MB


@settings(max_examples=20)
@given(FIRST_MB, SHARES, SHARES)
def test_under_lasting_thrash_memory_above_the_floors_goes_by_shares(first_mb, ours, theirs):
    a, b = Qemu("a", first_mb, 9000, ours), Qemu("b", BUDGET_MB - first_mb, 9000, theirs)
    PagingHost([a, b]).run(240)
    assert a.held_mb - LEAST_MB == pytest.approx(ABOVE_FLOORS_MB * ours / (ours + theirs), abs=32)


@settings(max_examples=30)
@given(FIRST_MB, SHARES, st.sampled_from([0.004, 0.09, 0.1, 1.0]), st.sampled_from([0, 9000]))
def test_faked_pressure_wins_no_more_than_a_share(first_mb, shares, fakes, wants_mb):
    faker = Qemu("faker", first_mb, wants_mb, shares, fakes)
    PagingHost([faker, Qemu("honest", BUDGET_MB - first_mb, 9000)]).run(240)
    assert faker.held_mb - LEAST_MB <= ABOVE_FLOORS_MB * shares / (shares + 1000) + 32


@st.composite
def hosts(draw, idle_s=(None, 0, 60)):
    """A budget, guests, how much each stalls, and a preset."""
    holders, stalled = [], {}
    for name in "abcdef"[: draw(st.integers(0, 6))]:
        held_mb, least_mb = draw(st.integers(0, 16384)), draw(st.integers(32, 4096))
        shares = draw(st.sampled_from([1, 1000, 1_000_000]))
        compressed_mb, age_s = draw(st.integers(0, held_mb)), draw(st.sampled_from(idle_s))
        holders.append(Holder(name, held_mb, least_mb, shares, compressed_mb, idle_s=age_s))
        stalled[name] = draw(st.sampled_from([0, 0, 0.0005, 0.003, 0.03, 0.1, 5]))
    return {
        "holders": holders,
        "stalled": stalled,
        "budget_mb": draw(st.integers(256, 1 << 18)),
        "tuning": PRESETS[draw(st.sampled_from(sorted(PRESETS)))],
    }


@given(hosts(), st.integers(-8192, 8192))
def test_no_guest_is_taken_or_held_below_its_floor(host, free_mb):
    decision = decide(free_mb, **host)
    contended = replace(decision.state, contended_until=60)
    later = cold.decide(2, host["budget_mb"], free_mb, host["holders"], contended, host["tuning"])
    for each in host["holders"]:
        if each.id in decision.takes_mb:
            assert 0 < decision.takes_mb[each.id] <= each.held_mb - each.least_mb
        if each.id in later.shares_mb:
            assert each.least_mb <= later.shares_mb[each.id] < each.held_mb


@given(hosts(), st.integers(-8192, 8192))
def test_no_more_is_taken_than_the_headroom_lacks_so_nothing_while_it_is_whole(host, lacking_mb):
    decision = decide(cold.headroom_mb(host["budget_mb"]) - lacking_mb, **host)
    # A take is never smaller than 2 MiB.
    assert sum(decision.takes_mb.values()) <= (lacking_mb + 1 if lacking_mb > 0 else 0)


@given(hosts(), st.floats(0.5, 1))
def test_a_guest_over_its_target_is_spared_while_the_lower_half_is_intact(host, part):
    decision = decide(int(cold.headroom_mb(host["budget_mb"]) * part), **host)
    assert all(host["stalled"][name] < host["tuning"].stall_target for name in decision.takes_mb)


@given(hosts(idle_s=[None]), st.integers(-8192, 8192))
def test_without_ages_a_guest_under_pressure_gives_only_if_each_idle_one_does(host, free_mb):
    takes_mb, stalled = decide(free_mb, **host).takes_mb, host["stalled"]
    if any(stalled[name] for name in takes_mb):
        for each in host["holders"]:
            assert stalled[each.id] or each.id in takes_mb or each.held_mb < each.least_mb + 2


def ceiling_mb(fair_mb=300, available_mb=500, paged_mb=0, spill_mb=0):
    sample = Sample(0, 1000, available_mb, available_mb)
    return balloon.ceiling_mb(1000, fair_mb, paged_mb, spill_mb, sample, TUNING)


def test_a_ceiling_takes_what_the_guest_can_spare_and_leaves_it_a_cushion():
    assert ceiling_mb() == 500 + 200
    assert ceiling_mb(available_mb=0) >= 1000


def test_a_ceiling_pushes_a_guest_into_its_own_swap_only_if_it_has_nothing_in_the_hosts():
    assert ceiling_mb(spill_mb=300) == 200 + 200
    assert ceiling_mb(spill_mb=300, paged_mb=TUNING.dead_band_mb) == 500 + 200


@given(st.integers(32, 2000), *[st.integers(0, 1 << 20)] * 3)
def test_a_ceiling_is_never_below_the_fair_share_whatever_the_guest_says(fair_mb, a, b, c):
    assert ceiling_mb(fair_mb, available_mb=a, paged_mb=b, spill_mb=c) >= fair_mb


@dataclass
class Ballooned:
    """One guest that follows its target at once."""

    use_mb: int
    room_mb: int = 1 << 20
    size_mb: int = 1024
    now: int = 0
    histories: dict = field(default_factory=dict)

    def settle(self, ceiling_mb):
        for _ in range(15):
            self.now += 1
            free_mb = max(0, self.size_mb - self.use_mb)
            sample = Sample(self.now, self.size_mb, free_mb, free_mb, 40 * (not free_mb))
            sizes = [self.size_mb] * 3
            guest = Guest("g", 1024, LEAST_MB, 1000, *sizes, sample, ceiling_mb=ceiling_mb)
            host = Host(self.now, self.room_mb, (guest,))
            decision = balloon.decide(host, self.histories, TUNING)
            self.histories = decision.histories
            for resize in decision.resizes:
                assert resize.target_mb >= LEAST_MB
                self.size_mb = resize.target_mb
        return self.size_mb


@settings(max_examples=60)
@given(st.integers(16, 2048), st.integers(1100, 1 << 20), st.integers(1, 1000))
def test_a_balloon_keeps_to_its_ceiling_however_much_room_there_is_until_that_goes(
    use_mb, room_mb, ceiling_mb
):
    guest = Ballooned(use_mb, room_mb)
    assert guest.settle(ceiling_mb) == max(ceiling_mb, LEAST_MB)
    assert guest.settle(None) == 1024


def test_a_balloon_follows_a_ceiling_that_rises_but_not_beyond_the_guests_ram():
    guest = Ballooned(use_mb=100)
    assert [guest.settle(mb) for mb in (400, 700, 5000)] == [400, 700, 1024]


def test_a_ceiling_within_the_dead_band_moves_no_balloon():
    assert Ballooned(use_mb=100).settle(1024 - TUNING.dead_band_mb + 1) == 1024


def test_a_thrashing_guest_gives_nothing_while_an_idle_one_has_more():
    holders = [holder("idle", 32768), holder("busy", 32768)]
    assert set(decide(0, holders, {"busy": THRASHING}, budget_mb=65536).takes_mb) == {"idle"}


def test_what_goes_into_zswap_is_not_taken_for_growth():
    past = cold.decide(0, BUDGET_MB, 0, [holder("a")], cold.State(), TUNING).state
    after = holder("a", 1024 - 150, compressed_mb=100, taken_mb=250)
    assert cold.decide(1, BUDGET_MB, 0, [after], past, TUNING).state.growth_mb_s == 0


def test_a_balloon_does_not_begin_for_what_the_host_has_paged_out_already():
    assert [ceiling_mb(paged_mb=mb) for mb in (299, 300)] == [700, 1000]
    inflated = Sample(0, 700, 200, 200)
    assert balloon.ceiling_mb(1000, 300, 300, 0, inflated, TUNING) == 700


@pytest.mark.parametrize(
    ("free_mb", "idle_s", "short"),
    [
        (0, {"a": 0, "b": 0}, {"a"}),
        (0, {"a": 900, "b": 0}, {"a"}),
        (HEADROOM_MB // 2 - 10, {"a": 0, "b": 900}, set()),
        (HEADROOM_MB // 2, {"a": 0, "b": 0}, set()),
    ],
    ids=["warm memory goes", "its own goes", "an idle guest gives", "there is room"],
)
def test_a_guest_that_waits_is_short_only_if_no_idle_memory_is_left(free_mb, idle_s, short):
    holders = [holder(name, idle_s=seconds) for name, seconds in idle_s.items()]
    assert decide(free_mb, holders, {"a": 2 * TUNING.stall_target}).short == short
