# SPDX-License-Identifier: Apache-2.0
"""What the policy remembers of a guest: its demand, and whether it gives when asked."""

import math
from dataclasses import dataclass, replace

from memlego_plugin.policy.model import Grade, Guest, Sample, Tuning


@dataclass(frozen=True)
class History:
    current_mb: int
    demand_mb: float = 0.0
    """Rises at once and falls slowly."""
    last_demands_mb: tuple[float, float] = (0.0, 0.0)
    sampled_at: float = -math.inf
    critical_until: float = -math.inf
    hot_cache_until: float = -math.inf
    stuck_until: float = -math.inf
    """Until then the guest is not asked to give."""
    giving_since: tuple[float, int] | None = None
    """When the window over which a donor is judged began, and its size then."""

    @property
    def present_mb(self) -> float:
        """Demand as it is now. A lone low sample waits for a second one."""
        return max(self.last_demands_mb)


def update(history: History | None, guest: Guest, now: float, tuning: Tuning) -> History:
    history = history or History(guest.current_mb)
    if guest.sample and guest.sample.taken_at > history.sampled_at:
        history = _take_sample(history, guest.sample, now, tuning)
    if guest.current_mb > max(guest.reach_mb, history.current_mb):
        # It deflated by itself, which a kernel does on the brink of killing something.
        history = replace(
            history,
            demand_mb=max(history.demand_mb, guest.current_mb),
            last_demands_mb=(history.present_mb, guest.current_mb),
            critical_until=now + tuning.hold_off_s,
            stuck_until=now + tuning.stuck_rest_s,
        )
    return replace(_judge_donor(history, guest, now, tuning), current_mb=guest.current_mb)


def grade(history: History, guest: Guest, now: float, tuning: Tuning) -> Grade:
    if guest.sample is None:
        return Grade.SILENT
    size_mb = guest.target_mb
    if history.present_mb > (1 - tuning.critical_free) * size_mb or now < history.critical_until:
        return Grade.CRITICAL
    return Grade.WARN if history.demand_mb > (1 - tuning.warn_free) * size_mb else Grade.NORMAL


def _take_sample(history: History, sample: Sample, now: float, tuning: Tuning) -> History:
    # Faults in a guest with free memory are a program starting, or pages coming home.
    full = sample.free_mb < tuning.critical_free * sample.size_mb
    if full and sample.fault_mb_s >= tuning.paging_mb_s:
        history = replace(history, hot_cache_until=now + tuning.hot_cache_s)

    # Taking cache from a guest that has just faulted for it would only start that again.
    idle_mb = sample.free_mb if now < history.hot_cache_until else sample.available_mb
    demand: float = sample.size_mb - min(idle_mb, sample.available_mb)
    paging_mb_s = sample.fault_mb_s + sample.swap_out_mb_s
    if full and paging_mb_s >= tuning.paging_mb_s:
        # What it lacks cannot be seen. Guess from the rate, and at most double it.
        demand = sample.size_mb + min(paging_mb_s * tuning.paging_ahead_s, sample.size_mb)

    if demand > (1 - tuning.critical_free) * sample.size_mb:
        history = replace(history, critical_until=now + tuning.hold_off_s)
    history = replace(history, last_demands_mb=(history.last_demands_mb[1], demand))
    if demand < history.demand_mb:
        weight = 0 if now < history.critical_until else tuning.fall_weight
        demand = history.demand_mb + weight * (demand - history.demand_mb)
    return replace(history, demand_mb=demand, sampled_at=sample.taken_at)


def _judge_donor(history: History, guest: Guest, now: float, tuning: Tuning) -> History:
    owed_mb = guest.current_mb - guest.target_mb
    if owed_mb <= 0:
        return replace(history, giving_since=None)
    if history.giving_since:
        since, from_mb = history.giving_since
        if now - since < tuning.stuck_window_s:
            return history
        if from_mb - guest.current_mb < min(owed_mb, tuning.stuck_progress_mb):
            history = replace(history, stuck_until=now + tuning.stuck_rest_s)
    return replace(history, giving_since=(now, guest.current_mb))
