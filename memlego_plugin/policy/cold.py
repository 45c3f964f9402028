# SPDX-License-Identifier: Apache-2.0
"""How much of which guests' memory the host is to page out now.

The aim is a headroom of a few seconds' growth, so that a guest which grows waits for nobody.

- Its upper half is made slowly, of cold memory only, and the oldest goes first. The pace falls to
  nothing as a guest's pressure rises to the target, as in Senpai and TMO. Where the kernel does
  not tell ages, that pressure is the only sign that a guest has no more to spare.
- Its lower half is made at once: of cold memory, and then from the guests that feel it least.
  If only thrashing guests are left, the host is contended, and those that hold the most for
  their shares give.
- A guest that misses its memory gives only for the least headroom. What it reads back looks like
  growth, which would widen the headroom at its own expense.
- For the first seconds of a spurt of growth, every guest gives only for that. The headroom is there
  to be spent, and paging out would take CPU time from the guest that grows.

No guest is taken below its floor.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from memlego_plugin.policy.model import Tuning
from memlego_plugin.policy.shares import Claim, split

FAULT_S = 200e-6
"""What a major fault counts for at least, with the minor ones for what it has read ahead. KVM waits
for the disk in a kernel worker, where the guest's cgroup sees no stall."""

# The least that is worth a request: a huge page.
_LEAST_STEP_MB = 2
# Of what a guest holds. The next step knows what this one has done to it.
_MOST_STEP_PART = 1 / 16
_MOST_STEP_MB = 256
_PACE_PART_S = 1 / 32
_LONGEST_GAP_S = 1.0
_AHEAD_S = 3.0
# Growth by this part of the headroom between two decisions.
_SPURT_PART = 1 / 8
_GROWTH_HALF_LIFE_S = 30.0
_ROOMY_HEADROOM_MB = 512
_CONTENDED_AFTER_S = 10.0
_CONTENDED_FOR_S = 30.0
# What a guest has left to give, in the order in which it is taken.
_COLD, _WARM, _THRASHING = range(3)


@dataclass(frozen=True)
class Holder:
    """A guest's QEMU, by the host kernel's count."""

    id: str
    held_mb: int
    least_mb: int
    """Its floor, and what its QEMU may need beside that."""
    shares: int
    compressed_mb: int = 0
    """The part of `held_mb` that is in zswap."""
    taken_mb: float = 0.0
    """This and the next two only ever rise."""
    faults: float = 0
    stalled_s: float = 0.0
    idle_s: float | None = None
    """How long its coldest memory has gone unused, at least. None if the kernel does not tell."""

    @property
    def received_mb(self) -> float:
        """A count that reclaim does not change."""
        return self.held_mb - self.compressed_mb + self.taken_mb


@dataclass(frozen=True)
class State:
    at: float = -math.inf
    holders: Mapping[str, Holder] = field(default_factory=dict)
    pressures: Mapping[str, float] = field(default_factory=dict)
    """The part of its time that each guest waits for the host. It rises at once."""
    growth_mb_s: float = 0.0
    """Of all guests together. It rises at once too."""
    spurt_since: float = math.inf
    thrashing_since: float = math.inf
    thrashed_at: float = -math.inf
    contended_until: float = -math.inf
    squeezed_at: float = -math.inf
    """When the lower half of the headroom last had to be made of memory that will be missed."""


@dataclass(frozen=True)
class Decision:
    takes_mb: Mapping[str, int]
    headroom_mb: int
    shares_mb: Mapping[str, int]
    """While the host is contended, what the guests that hold too much may hold."""
    short: frozenset[str]
    """The guests that wait for their memory because the host has no idle memory to take."""
    is_behind: bool
    """More is to be taken soon."""
    state: State


def decide(
    now: float, budget_mb: int, free_mb: int, holders: Sequence[Holder], past: State, tuning: Tuning
) -> Decision:
    pressures, grown_mb, growth_mb_s = _measure(now, holders, past, tuning)
    headroom = headroom_mb(budget_mb, growth_mb_s)
    spurt_since = min(past.spurt_since, now) if grown_mb >= headroom * _SPURT_PART else math.inf
    is_deferred = 0 <= now - spurt_since < _AHEAD_S
    spare = {each.id: _spare_mb(each, pressures[each.id], tuning) for each in holders}

    def turn(holder: Holder) -> tuple[int, float]:
        if (idle_s := holder.idle_s or 0) >= tuning.cold_s:
            return _COLD, -idle_s / holder.shares
        if (pressure := pressures[holder.id]) < tuning.thrash_stalled:
            return _WARM, pressure * holder.shares
        return _THRASHING, -spare[holder.id] / holder.shares

    turns = {each.id: turn(each) for each in holders}
    takes, needed_mb = {}, headroom // 2 - free_mb
    thrashes = others_have_more = False
    squeezed_at, widening_mb = past.squeezed_at, (headroom - headroom_mb(budget_mb)) // 2
    wanted_mb, seconds = headroom - free_mb, min(now - past.at, _LONGEST_GAP_S)
    for holder in sorted(holders, key=lambda each: (turns[each.id], -spare[each.id])):
        kind, most_mb = turns[holder.id][0], min(spare[holder.id], _step_mb(holder))
        ease = 1 - pressures[holder.id] / tuning.stall_target
        pace_mb = holder.held_mb * _PACE_PART_S * seconds * ease
        if is_deferred or (kind != _COLD and holder.idle_s is not None):
            pace_mb = 0
        at_once_mb = needed_mb - widening_mb * (is_deferred or ease < 0)
        take_mb = max(at_once_mb, min(wanted_mb, math.ceil(pace_mb)))
        if kind != _THRASHING:
            others_have_more |= spare[holder.id] - most_mb >= _LEAST_STEP_MB
        elif others_have_more:
            break
        if take_mb > 0 and most_mb >= _LEAST_STEP_MB:
            takes[holder.id] = take_mb = min(max(take_mb, _LEAST_STEP_MB), most_mb)
            if at_once_mb > 0 and (kind != _COLD or ease < 0):
                squeezed_at = now
            needed_mb, wanted_mb = needed_mb - take_mb, wanted_mb - take_mb
            thrashes |= kind == _THRASHING

    thrashed_at = now if thrashes else past.thrashed_at
    since = min(past.thrashing_since, now) if now - thrashed_at < tuning.hold_off_s else math.inf
    is_lasting = thrashes and now - since >= _CONTENDED_AFTER_S
    until = now + _CONTENDED_FOR_S if is_lasting else past.contended_until
    is_squeezed = now - squeezed_at < tuning.hold_off_s
    by_id = {each.id: each for each in holders}
    return Decision(
        takes,
        headroom,
        _shares(holders, free_mb - headroom) if now < until else {},
        frozenset(key for key in by_id if is_squeezed and pressures[key] > tuning.stall_target),
        wanted_mb > 0 and (is_deferred or bool(takes)),
        State(
            now, by_id, pressures, growth_mb_s, spurt_since, since, thrashed_at, until, squeezed_at
        ),
    )


def headroom_mb(budget_mb: int, growth_mb_s: float = 0.0) -> int:
    least_mb = max(budget_mb // 50, min(_ROOMY_HEADROOM_MB, budget_mb // 16))
    return min(max(least_mb, round(growth_mb_s * _AHEAD_S)), budget_mb // 8)


def _measure(
    now: float, holders: Sequence[Holder], past: State, tuning: Tuning
) -> tuple[dict[str, float], float, float]:
    gap_s = now - past.at
    # Two readings in quick succession would make one fault look like a storm.
    seconds = max(gap_s, _LONGEST_GAP_S / 2)
    kept = 0.5 ** (gap_s / max(tuning.hold_off_s, _LONGEST_GAP_S))
    pressures, grown_mb = {}, 0.0
    for holder in holders:
        before = past.holders.get(holder.id, holder)
        faulting_s = (holder.faults - before.faults) * FAULT_S
        waited = min(max(faulting_s, holder.stalled_s - before.stalled_s) / seconds, 1.0)
        pressures[holder.id] = max(waited, past.pressures.get(holder.id, 0.0) * kept)
        grown_mb += max(0, holder.received_mb - before.received_mb)
    growth_mb_s = past.growth_mb_s * 0.5 ** (gap_s / _GROWTH_HALF_LIFE_S)
    return pressures, grown_mb, max(growth_mb_s, grown_mb / seconds)


def _spare_mb(holder: Holder, pressure: float, tuning: Tuning) -> int:
    """What is compressed counts towards the floor only while the guest does not miss it."""
    return (
        holder.held_mb - holder.least_mb - holder.compressed_mb * (pressure > tuning.stall_target)
    )


def _step_mb(holder: Holder) -> int:
    return min(math.ceil(holder.held_mb * _MOST_STEP_PART), _MOST_STEP_MB)


def _shares(holders: Sequence[Holder], free_mb: int) -> dict[str, int]:
    above = {each.id: max(0, each.held_mb - each.least_mb) for each in holders}
    claims = {each.id: Claim(0, above[each.id], each.shares) for each in holders}
    fair = split(sum(above.values()) + free_mb, claims)
    return {h.id: h.least_mb + fair[h.id] for h in holders if fair[h.id] < above[h.id]}
