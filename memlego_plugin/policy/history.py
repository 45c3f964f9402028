# SPDX-License-Identifier: Apache-2.0
"""What the policy remembers of a guest: its demand, and whether it gives when asked."""

import math
from dataclasses import dataclass, replace

from memlego_plugin.policy.model import Grade, Guest, Sample, Tuning

# A little less than the balloon driver's period.
_BEAT_S = 0.75
_LONGEST_GAP_S = 3.0


@dataclass(frozen=True)
class History:
    current_mb: int
    demand_mb: float = 0.0
    """Rises at once and falls slowly."""
    last_demands_mb: tuple[float, float] = (0.0, 0.0)
    """The highest in each of the last two beats."""
    sampled_at: float = -math.inf
    critical_until: float = -math.inf
    hot_cache_until: float = -math.inf
    stuck_until: float = -math.inf
    """Until then the guest is not asked to give."""
    giving_since: tuple[float, int] | None = None
    """When the window over which a donor is judged began, and its size then."""
    last_hot_mb: tuple[float, float] = (0.0, 0.0)
    beat_at: float = -math.inf
    squeezed_at: float = -math.inf
    """When it last gave memory that it held, on its word that it was cold."""
    doubt_until: float = -math.inf
    """Until then that word is not taken."""
    yielding_since: float | None = None
    """Since when its burst has been in the way of its balloon."""
    growing_to_mb: int = 0
    """A target that it has not reached, and may still be acting on after that was lowered."""
    seen_since: float = -math.inf

    @property
    def busy_at(self) -> float:
        """When it may last have been short of memory."""
        return max(self.seen_since, self.critical_until)

    @property
    def present_mb(self) -> float:
        """Demand as it is now. A lone low sample waits for a second one."""
        return max(self.last_demands_mb)

    @property
    def hot_mb(self) -> float:
        """The part of that which is in use: the working set."""
        return max(self.last_hot_mb)


def update(history: History | None, guest: Guest, now: float, tuning: Tuning) -> History:
    history = history or History(guest.current_mb, seen_since=now)
    if guest.sample and guest.sample.taken_at > history.sampled_at:
        history = _take_sample(history, guest.sample, now, tuning)
    if guest.current_mb > max(guest.reach_mb, history.current_mb, history.growing_to_mb):
        # It deflated by itself, which a kernel does on the brink of killing something.
        history = replace(
            history,
            demand_mb=max(history.demand_mb, guest.current_mb),
            last_demands_mb=(history.present_mb, guest.current_mb),
            last_hot_mb=(history.hot_mb, guest.current_mb),
            critical_until=now + tuning.hold_off_s,
            stuck_until=now + tuning.stuck_rest_s,
        )
    gave = guest.current_mb < history.current_mb and now >= history.critical_until
    if gave and history.present_mb > (1 - tuning.critical_free) * guest.current_mb:
        history = replace(history, squeezed_at=now)
    if history.giving_since or guest.current_mb > guest.target_mb:
        history = _judge_donor(history, guest, now, tuning)
    has_turned = guest.current_mb < history.current_mb or guest.current_mb <= guest.target_mb
    growing_to_mb = max(
        guest.reach_mb * (guest.reach_mb > guest.current_mb),
        history.growing_to_mb * (not has_turned),
    )
    if growing_to_mb != history.growing_to_mb:
        history = replace(history, growing_to_mb=growing_to_mb)
    if history.current_mb != guest.current_mb:
        history = replace(history, current_mb=guest.current_mb)
    return history


def grade(history: History, guest: Guest, now: float, tuning: Tuning) -> Grade:
    if guest.sample is None:
        return Grade.SILENT
    size_mb = guest.target_mb + guest.burst_mb
    if history.hot_mb > (1 - tuning.critical_free) * size_mb or now < history.critical_until:
        return Grade.CRITICAL
    return Grade.WARN if history.demand_mb > (1 - tuning.warn_free) * size_mb else Grade.NORMAL


def _take_sample(history: History, sample: Sample, now: float, tuning: Tuning) -> History:
    low_mb = tuning.critical_free * sample.size_mb
    # Faults in a guest with free memory are a program starting, or pages coming home.
    full = sample.free_mb < low_mb
    if full:
        history = _note_faults(history, sample, now, tuning)
    idle_mb, cold_mb = _unused(history, sample, now)

    demand: float = sample.size_mb - idle_mb
    paging_mb_s = sample.fault_mb_s + sample.swap_out_mb_s
    pages = paging_mb_s >= tuning.paging_mb_s or _stalls(sample, tuning)
    if full and pages and (sample.cold_mb is None or idle_mb < low_mb):
        # What it lacks cannot be seen. Guess from the rate, and at most double it.
        ahead_s = tuning.prompt_ahead_s if sample.prompt else tuning.paging_ahead_s
        demand = sample.size_mb + min(paging_mb_s * ahead_s, sample.size_mb)
    hot = max(0, demand - cold_mb)
    if (demand if sample.asks else hot) > sample.size_mb - low_mb:
        history = replace(history, critical_until=now + tuning.hold_off_s)

    if now < history.doubt_until:
        # It has just thrashed, so it may well want all of its swap back.
        demand = max(demand, sample.size_mb - idle_mb + min(sample.swapped_mb, 2 * sample.size_mb))
    # Where it is heading can earn it others' free memory, but nothing that they hold.
    ahead_mb = min(sample.growth_mb_s * tuning.prompt_ahead_s, sample.size_mb)
    heading = sample.size_mb - idle_mb + ahead_mb
    smoothed = max(demand, heading)
    if smoothed < history.demand_mb:
        # Samples come at any pace, so the weight goes by time.
        seconds = 0 if now < history.critical_until else sample.taken_at - history.sampled_at
        weight = 1 - (1 - tuning.fall_weight) ** min(seconds, _LONGEST_GAP_S)
        smoothed = history.demand_mb + weight * (smoothed - history.demand_mb)
    return _remember(history, sample.taken_at, demand, hot, smoothed)


def _stalls(sample: Sample, tuning: Tuning) -> bool:
    """On a slow disk a guest thrashes at a low rate."""
    return sample.stalled >= tuning.thrash_stalled and sample.fault_mb_s >= tuning.least_fault_mb_s


def _note_faults(history: History, sample: Sample, now: float, tuning: Tuning) -> History:
    stalls = _stalls(sample, tuning)
    if sample.cold_mb is None and (stalls or sample.fault_mb_s >= tuning.paging_mb_s):
        return replace(history, hot_cache_until=now + tuning.hot_cache_s)
    if sample.cold_mb is not None and (stalls or sample.fault_mb_s >= tuning.thrash_mb_s):
        # Faults right after it gave show that what looked cold was only slow.
        mistaken = now - history.squeezed_at < tuning.hold_off_s
        until = now + (tuning.doubt_s if mistaken else tuning.hold_off_s)
        return replace(history, doubt_until=max(history.doubt_until, until))
    return history


def _unused(history: History, sample: Sample, now: float) -> tuple[int, int]:
    """What the guest can give at no cost, and what more it can give by swapping."""
    free_mb = min(sample.free_mb, sample.available_mb)
    # Taking memory from a guest that has just faulted for it would only start that again.
    if sample.cold_mb is None:
        return free_mb if now < history.hot_cache_until else sample.available_mb, 0
    if now < history.doubt_until:
        return free_mb, 0
    return max(free_mb, sample.available_mb - sample.hot_cache_mb), sample.cold_mb


def _remember(
    history: History, taken_at: float, demand: float, hot: float, smoothed: float
) -> History:
    same_beat = taken_at - history.beat_at < _BEAT_S

    def add(peaks: tuple[float, float], value: float) -> tuple[float, float]:
        return (peaks[0], max(peaks[1], value)) if same_beat else (peaks[1], value)

    return replace(
        history,
        demand_mb=smoothed,
        sampled_at=taken_at,
        last_demands_mb=add(history.last_demands_mb, demand),
        last_hot_mb=add(history.last_hot_mb, hot),
        beat_at=history.beat_at if same_beat else taken_at,
    )


def _judge_donor(history: History, guest: Guest, now: float, tuning: Tuning) -> History:
    owed_mb = guest.current_mb - guest.target_mb
    if owed_mb <= 0:
        return replace(history, giving_since=None)
    if history.giving_since:
        since, from_mb = history.giving_since
        if now - since < tuning.stuck_window_s:
            return history
        enough_mb = min(tuning.stuck_progress_mb, tuning.stuck_progress_part * guest.ram_mb)
        if from_mb - guest.current_mb < min(owed_mb, enough_mb):
            history = replace(history, stuck_until=now + tuning.stuck_rest_s)
    return replace(history, giving_since=(now, guest.current_mb))
