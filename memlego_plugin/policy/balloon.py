# SPDX-License-Identifier: Apache-2.0
"""Who should have how much RAM, and which moves towards that are safe now.

The plan is a ladder. Every guest gets one rung before any gets the next, and
the room runs out somewhere on the way up:

1. its floor;
2. its working set and a cushion;
3. its present demand, which includes cold memory, and a cushion;
4. comfort at its present demand;
5. comfort at its smoothed demand;
6. the rest of what it has now;
7. its whole RAM.

Only a Critical guest climbs to 2, 3 or 4, and a Warn guest to 5; the others just
keep what they have of those rungs. So free memory is given first and cold memory
next, and shares decide when there is not enough for every working set.
Smoothing keeps a guest's memory from one that merely wants more, but not from
one that is about to swap.

When nothing else is to be done, guests that have long been idle share their spare memory evenly.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from memlego_plugin.policy import history
from memlego_plugin.policy.history import History
from memlego_plugin.policy.model import Grade, Guest, Host, Resize, Sample, Split, Tuning
from memlego_plugin.policy.shares import Claim, split

_FEW_DONORS = 8
_WORTHY_GIFT_MB = 256
_UNEVEN_PART = 1 / 16


@dataclass(frozen=True)
class Decision:
    resizes: tuple[Resize, ...]
    """Shrinks come first. A growth counts only on memory that is free already."""
    histories: Mapping[str, History]
    grades: Mapping[str, Grade]
    starved: tuple[str, ...]
    """Critical guests whose demand the donors cannot cover."""
    plan: Mapping[str, int] = field(default_factory=dict)
    """Where the moves are heading."""


class _Needs(NamedTuple):
    guest: Guest
    grade: Grade
    demand_mb: int
    stuck: bool
    least_mb: int
    working_mb: int
    cushion_mb: int
    relief_mb: int
    comfort_mb: int

    @property
    def kept_mb(self) -> int:
        return min(self.guest.target_mb, self.guest.most_mb)


def decide(host: Host, histories: Mapping[str, History], tuning: Tuning) -> Decision:
    histories = {
        guest.id: history.update(histories.get(guest.id), guest, host.now, tuning)
        for guest in host.guests
    }
    needs = [_assess(guest, histories[guest.id], host.now, tuning) for guest in host.guests]
    # A little is kept back, or each wobble in a QEMU's overhead would move a balloon.
    plan = _plan(needs, host.room_mb - tuning.dead_band_mb // 2, tuning.split)
    worthwhile = sum(guest.target_mb for guest in host.guests) > host.room_mb or any(
        _gains(need, plan[need.guest.id], tuning)
        or need.guest.target_mb - max(need.kept_mb, need.least_mb) >= tuning.dead_band_mb
        for need in needs
    )
    starved = tuple(
        need.guest.id
        for need in needs
        if need.grade is Grade.CRITICAL
        and plan[need.guest.id] < min(need.demand_mb, need.guest.ram_mb - tuning.dead_band_mb)
    )
    if not worthwhile:
        idle = [
            need for need in needs if _is_idle(need, histories[need.guest.id], host.now, tuning)
        ]
        evened = _even_out(idle, tuning)
        plan = {guest.id: guest.target_mb for guest in host.guests} | evened
        worthwhile = bool(evened)
    for guest in host.guests:
        histories[guest.id], plan[guest.id] = _burst_first(
            guest, histories[guest.id], plan[guest.id], host.now, tuning
        )
    return Decision(
        resizes=_move(needs, plan, host.room_mb) if worthwhile else (),
        histories=histories,
        grades={need.guest.id: need.grade for need in needs},
        starved=starved,
        plan=plan,
    )


def ceiling_mb(
    ram_mb: int, fair_mb: int, paged_mb: int, spill_mb: int, sample: Sample, tuning: Tuning
) -> int:
    """For a guest that holds more than `fair_mb` on a contended host that pages.

    The balloon lets the guest choose what to lose, but only among what it can lose unharmed. It
    does not push the guest into its own swap over pages that are in the host's, which would be
    read in only to be written out. Nor does it begin if it would take no more than the host has
    paged out, as the guest too would choose its coldest pages, and those cost no RAM.
    """
    spare_mb = sample.available_mb + spill_mb * (paged_mb < tuning.dead_band_mb)
    size_mb = max(fair_mb, sample.size_mb - spare_mb + math.ceil(tuning.cushion_free * ram_mb))
    is_in_vain = sample.size_mb >= ram_mb > size_mb >= ram_mb - paged_mb
    return ram_mb if is_in_vain else size_mb


def _burst_first(
    guest: Guest, past: History, planned_mb: int, now: float, tuning: Tuning
) -> tuple[History, int]:
    """A balloon waits for the guest's burst to go back, but only so long."""
    if not guest.plugged_mb or planned_mb >= guest.ram_mb - tuning.dead_band_mb:
        if past.yielding_since is not None:
            past = replace(past, yielding_since=None)
        return past, planned_mb
    since = now if past.yielding_since is None else past.yielding_since
    if now - since < tuning.unplug_s:
        planned_mb = max(planned_mb, guest.target_mb)
    return replace(past, yielding_since=since), planned_mb


def _assess(guest: Guest, past: History, now: float, tuning: Tuning) -> _Needs:
    grade = history.grade(past, guest, now, tuning)
    # A guest whose pressure cannot be seen may be under any.
    present = guest.ram_mb if grade is Grade.SILENT else past.present_mb
    hot = guest.ram_mb if grade is Grade.SILENT else past.hot_mb
    stuck = now < past.stuck_until
    least = guest.min_mb
    if stuck:
        least = max(least, guest.current_mb)
    if grade is Grade.SILENT:
        least = max(least, guest.current_mb, guest.target_mb)
    least = min(least, guest.ram_mb)
    working = math.ceil(hot / (1 - tuning.cushion_free))
    cushion = math.ceil(present / (1 - tuning.cushion_free))
    relief = math.ceil(present / (1 - tuning.comfort_free))
    comfort = math.ceil(past.demand_mb / (1 - tuning.comfort_free))
    # A guest defends each line, but climbs back to it only from the grade below.
    if grade in (Grade.NORMAL, Grade.WARN):
        working, cushion, relief = (min(mb, guest.target_mb) for mb in (working, cushion, relief))
    if grade is Grade.NORMAL:
        comfort = min(comfort, guest.target_mb)
    return _Needs(guest, grade, round(hot), stuck, least, working, cushion, relief, comfort)


def _plan(needs: Sequence[_Needs], room_mb: int, how: Split) -> dict[str, int]:
    keep = _evenly if how is Split.EVEN else _least_slack_first

    def climb(sizes: Mapping[str, int], rung: Callable[[_Needs], int]) -> dict[str, int]:
        if sum(sizes.values()) >= room_mb:
            return dict(sizes)
        sizes = keep(needs, sizes, room_mb, lambda need: min(rung(need), need.kept_mb))
        return _by_shares(needs, sizes, room_mb, rung)

    sizes = {need.guest.id: need.least_mb for need in needs}
    sizes = _by_shares(needs, sizes, room_mb, lambda need: need.working_mb)
    sizes = climb(sizes, lambda need: need.cushion_mb)
    sizes = climb(sizes, lambda need: need.relief_mb)
    sizes = climb(sizes, lambda need: need.comfort_mb)
    return climb(sizes, lambda need: need.guest.ram_mb)


def _by_shares(
    needs: Sequence[_Needs], sizes: Mapping[str, int], room_mb: int, rung: Callable[[_Needs], int]
) -> dict[str, int]:
    """Raise sizes towards a rung. Shares weigh what guests have above their floors."""
    tops = ((need.guest, min(rung(need), need.guest.most_mb)) for need in needs)
    short = [(guest, top_mb) for guest, top_mb in tops if top_mb > sizes[guest.id]]
    whole = {**sizes, **{guest.id: top_mb for guest, top_mb in short}}
    if sum(whole.values()) <= room_mb:
        return whole
    claims = {
        guest.id: Claim(sizes[guest.id] - guest.min_mb, top_mb - guest.min_mb, guest.shares)
        for guest, top_mb in short
    }
    free_mb = room_mb - sum(sizes.values())
    above = split(free_mb + sum(claim.least for claim in claims.values()), claims)
    return whole | {guest.id: guest.min_mb + above[guest.id] for guest, _ in short}


def _by_slack(
    needs: Sequence[_Needs], sizes: Mapping[str, int], room_mb: int, rung: Callable[[_Needs], int]
) -> dict[str, int]:
    """Raise sizes towards a rung, each by the same fraction of the way."""
    slack = {need.guest.id: rung(need) - sizes[need.guest.id] for need in needs}
    claims = {key: Claim(0, mb, mb) for key, mb in slack.items() if mb > 0}
    kept = split(room_mb - sum(sizes.values()), claims)
    return {key: mb + kept.get(key, 0) for key, mb in sizes.items()}


def _evenly(
    needs: Sequence[_Needs], sizes: Mapping[str, int], room_mb: int, rung: Callable[[_Needs], int]
) -> dict[str, int]:
    """As `_by_slack`, but of a crowd only those with the most slack are disturbed."""
    slack = {need.guest.id: max(0, rung(need) - sizes[need.guest.id]) for need in needs}
    owed_mb = sum(sizes.values()) + sum(slack.values()) - room_mb
    if owed_mb <= 0:
        return {key: mb + slack[key] for key, mb in sizes.items()}
    donors: set[str] = set()
    covered_mb = 0
    for key in sorted(slack, key=slack.__getitem__, reverse=True):
        if len(donors) >= max(_FEW_DONORS, owed_mb / _WORTHY_GIFT_MB) and covered_mb >= 2 * owed_mb:
            break
        donors.add(key)
        covered_mb += slack[key]
    raised = {key: mb + slack[key] * (key not in donors) for key, mb in sizes.items()}
    giving = [need for need in needs if need.guest.id in donors]
    spared_mb = sum(mb for key, mb in raised.items() if key not in donors)
    return raised | _by_slack(giving, {k: sizes[k] for k in donors}, room_mb - spared_mb, rung)


def _least_slack_first(
    needs: Sequence[_Needs], sizes: Mapping[str, int], room_mb: int, rung: Callable[[_Needs], int]
) -> dict[str, int]:
    """Raise sizes to a rung one by one, so that few are left to give."""
    raised, left_mb = dict(sizes), room_mb - sum(sizes.values())
    for slack_mb, key in sorted((rung(n) - sizes[n.guest.id], n.guest.id) for n in needs):
        kept_mb = max(0, min(slack_mb, left_mb))
        raised[key] += kept_mb
        left_mb -= kept_mb
    return raised


def _is_idle(need: _Needs, past: History, now: float, tuning: Tuning) -> bool:
    guest = need.guest
    is_still = guest.current_mb == guest.target_mb and not need.stuck and not guest.plugged_mb
    return is_still and need.grade is Grade.NORMAL and now - past.busy_at >= tuning.idle_s


def _even_out(idle: Sequence[_Needs], tuning: Tuning) -> dict[str, int]:
    """New sizes with the same sum, or none if no guest would gain much by them."""
    sizes = {need.guest.id: max(need.least_mb, need.relief_mb, need.comfort_mb) for need in idle}
    room_mb = sum(need.guest.target_mb for need in idle)
    sizes = _by_shares(idle, sizes, room_mb, lambda need: need.guest.ram_mb)
    is_uneven = any(
        sizes[guest.id] - guest.target_mb >= max(tuning.dead_band_mb, guest.ram_mb * _UNEVEN_PART)
        for guest in (need.guest for need in idle)
    )
    return sizes if is_uneven else {}


def _gains(need: _Needs, planned_mb: int, tuning: Tuning) -> bool:
    """The dead band applies to the gain, as many donors may each owe only a little."""
    target_mb = need.guest.target_mb
    return planned_mb > target_mb and (
        planned_mb - target_mb >= tuning.dead_band_mb
        or planned_mb == need.guest.ram_mb
        or target_mb < need.least_mb
    )


def _move(needs: Sequence[_Needs], plan: Mapping[str, int], room_mb: int) -> tuple[Resize, ...]:
    """Shrink at once. Grow only into what is free now, floors first."""
    sizes = {need.guest.id: need.guest.charged_mb for need in needs}
    sizes = _by_slack(needs, sizes, room_mb, lambda need: need.guest.min_mb)
    sizes = _by_shares(needs, sizes, room_mb, lambda need: plan[need.guest.id])
    targets = ((min(plan[need.guest.id], sizes[need.guest.id]), need) for need in needs)
    moves = [(mb, need) for mb, need in targets if mb != need.guest.target_mb]
    moves.sort(key=lambda move: move[0] - move[1].guest.target_mb)
    return tuple(_resize(need, mb, plan[need.guest.id], room_mb) for mb, need in moves)


def _resize(need: _Needs, target_mb: int, planned_mb: int, room_mb: int) -> Resize:
    guest = need.guest
    if planned_mb < guest.target_mb:
        why = "gives slack" if planned_mb >= need.cushion_mb else "gives cold memory"
        if planned_mb < need.working_mb:
            why = "is held to its share"
    elif guest.target_mb < guest.min_mb:
        why = "is below its floor"
    elif need.stuck and planned_mb <= guest.current_mb:
        why = "keeps what it will not give"
    else:
        why = "gets spare memory" if need.grade is Grade.NORMAL else "needs memory"
    reason = (
        f"{why} ({need.grade}, uses {need.demand_mb}, holds {guest.current_mb}, "
        f"planned {planned_mb}, room {room_mb} MiB)"
    )
    inputs = {
        "pressure": need.grade,
        "uses_mb": need.demand_mb,
        "holds_mb": guest.current_mb,
        "planned_mb": planned_mb,
        "room_mb": room_mb,
    }
    if sample := guest.sample:
        inputs |= {"available_mb": sample.available_mb, "fault_mb_s": round(sample.fault_mb_s, 1)}
    return Resize(guest.id, target_mb, reason, why, inputs)
