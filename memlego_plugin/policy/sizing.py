# SPDX-License-Identifier: Apache-2.0
"""From what guests have used over days to floors, a pool and an allocation ratio.

A guest needs what it uses and the policy's cushion. Its floor covers its usual need, and the
host covers the greater of the admission rule and the highest need of all its guests at once.
A host with the cold brick needs no cushions, no room to boot, and no pool but for the swap and
burst bricks. It needs a headroom.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from memlego_plugin.policy import cold
from memlego_plugin.policy.model import Tuning

USUAL_PERCENTILE = 90
STEP_MB = 64
_LEAST_FLOOR_MB = 128
_MOST_POOL_PART = 0.25


@dataclass(frozen=True)
class GuestAdvice:
    ram_mb: int
    usual_mb: int
    peak_mb: int
    spare_mb: int
    """What it could have done without, even at its peak."""
    floor_mb: int


@dataclass(frozen=True)
class Moment:
    """One minute of a host: sums over the guests that ran."""

    minute: int
    guests: int
    ram_mb: int
    used_mb: int
    floors_mb: int
    pooled_mb: int = 0
    """What they had of the pool as swap and burst."""


@dataclass(frozen=True)
class HostAdvice:
    ram_mb: int
    """The most that its guests had at once."""
    peak_mb: int
    needed_mb: int
    """The budget that would have served them, with the pool and QEMU's overhead."""
    spare_mb: int
    pool_mb: int
    swap_mb: int
    ratio: float
    needed_with_cold_mb: int
    """The budget at which the cold brick would have had to page out only what was not in use."""
    ratio_with_cold: float
    pool_with_cold_mb: int


def advise_guest(ram_mb: int, minutes_at: Mapping[int, int], tuning: Tuning) -> GuestAdvice:
    """`minutes_at` says in how many minutes each size was the most that it used."""
    rank, usual_mb = math.ceil(sum(minutes_at.values()) * USUAL_PERCENTILE / 100), 0
    for usual_mb in sorted(minutes_at):
        if (rank := rank - minutes_at[usual_mb]) <= 0:
            break
    peak_mb = max(minutes_at)
    return GuestAdvice(
        ram_mb=ram_mb,
        usual_mb=usual_mb,
        peak_mb=peak_mb,
        spare_mb=max(0, ram_mb - _need_mb(peak_mb, tuning)),
        floor_mb=min(ram_mb, max(_LEAST_FLOOR_MB, _rounded_up(_need_mb(usual_mb, tuning)))),
    )


def advise_host(
    moments: Sequence[Moment],
    guests: Sequence[GuestAdvice],
    overhead_mb: int,
    tuning: Tuning,
    ceiling_mb: int = 0,
) -> HostAdvice:
    """`ceiling_mb` is the most swap and burst that any one guest may have."""
    boot_mb = max(guest.ram_mb - guest.floor_mb for guest in guests)

    def guests_need_mb(moment: Moment) -> int:
        need_mb = max(moment.floors_mb + boot_mb, _need_mb(moment.used_mb, tuning))
        return min(need_mb, moment.ram_mb) + moment.guests * overhead_mb

    # The pool is for what comes faster than balloons move. A start has room made for it.
    rises = (
        after.used_mb - before.used_mb
        for before, after in pairwise(moments)
        if (after.minute - 1, after.guests) == (before.minute, before.guests)
    )
    need_mb = max(map(guests_need_mb, moments))
    plain_mb = max(moment.ram_mb + moment.guests * overhead_mb for moment in moments)
    most_pool_mb = min(need_mb * _MOST_POOL_PART, plain_mb - need_mb) // STEP_MB * STEP_MB
    pool_mb = min(_rounded_up(max([1, *rises])), int(most_pool_mb))
    least_pool_mb = _rounded_up(max(ceiling_mb, *(moment.pooled_mb for moment in moments)))
    pool_mb = max(pool_mb, least_pool_mb)
    ram_mb = max(moment.ram_mb for moment in moments)
    held_mb = max(
        min(max(moment.floors_mb, moment.used_mb), moment.ram_mb) + moment.guests * overhead_mb
        for moment in moments
    )
    cold_mb = min(held_mb + cold.headroom_mb(held_mb), plain_mb) + least_pool_mb
    return HostAdvice(
        ram_mb=ram_mb,
        peak_mb=max(moment.used_mb for moment in moments),
        needed_mb=need_mb + pool_mb,
        spare_mb=max(0, plain_mb - need_mb - pool_mb),
        pool_mb=pool_mb,
        pool_with_cold_mb=least_pool_mb,
        swap_mb=max(0, *(moment.ram_mb - moment.floors_mb for moment in moments)),
        ratio=_ratio(ram_mb, need_mb + pool_mb),
        needed_with_cold_mb=cold_mb,
        ratio_with_cold=_ratio(ram_mb, cold_mb),
    )


def _ratio(ram_mb: int, budget_mb: int) -> float:
    return max(1.0, 10 * ram_mb // budget_mb / 10)


def _need_mb(used_mb: int, tuning: Tuning) -> int:
    return math.ceil(used_mb / (1 - tuning.cushion_free))


def _rounded_up(size_mb: int) -> int:
    return -(-size_mb // STEP_MB) * STEP_MB
