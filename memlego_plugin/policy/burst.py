# SPDX-License-Identifier: Apache-2.0
"""How much RAM beyond its own a guest should have. The pool's split has the last word."""

import math
from dataclasses import dataclass

from memlego_plugin.policy.history import History
from memlego_plugin.policy.model import Guest, Sample, Tuning

_LEAST_LEFT_MB = 24
_LEFT_ONE_IN = 16


@dataclass(frozen=True)
class Wish:
    working_mb: int
    """What its working set needs."""
    whole_mb: int
    """With its cold memory as well."""


def wish(guest: Guest, past: History, planned_mb: int, now: float, tuning: Tuning) -> Wish:
    """`planned_mb` is where its balloon is heading."""
    # A balloon takes up each wobble in the budget, which should not cost a guest its burst.
    empty = planned_mb >= guest.ram_mb - tuning.dead_band_mb and past.yielding_since is None
    if not empty:
        return Wish(0, 0)

    def beyond_ram(demand_mb: float) -> int:
        if demand_mb <= (1 - tuning.cushion_free) * guest.ram_mb:
            return 0
        steps = (demand_mb / (1 - tuning.burst_free) - guest.ram_mb) / tuning.burst_step_mb
        return math.ceil(steps) * tuning.burst_step_mb

    whole_mb, size_mb = guest.burst_mb, guest.ram_mb + guest.burst_mb
    if guest.sample is None:
        whole_mb = min(whole_mb, guest.most_burst_mb)
        return Wish(whole_mb, whole_mb)
    if now < past.critical_until:
        if (
            guest.current_mb >= planned_mb
            and past.present_mb > (1 - tuning.critical_free) * size_mb
        ):
            whole_mb = max(whole_mb, beyond_ram(past.present_mb))
    elif past.demand_mb < (1 - tuning.comfort_free) * size_mb or not beyond_ram(past.demand_mb):
        whole_mb = min(whole_mb, beyond_ram(past.demand_mb))
    whole_mb = min(whole_mb, guest.most_burst_mb)
    return Wish(min(whole_mb, beyond_ram(past.hot_mb)), whole_mb)


def vital_mb(sample: Sample, own_mb: int, swap_free_mb: int) -> int:
    """What a guest with `own_mb` of RAM has nowhere else to put, and a little to live on."""
    left_mb = max(_LEAST_LEFT_MB, sample.size_mb // _LEFT_ONE_IN)
    return max(0, sample.size_mb - sample.available_mb + left_mb - own_mb - swap_free_mb)
