# SPDX-License-Identifier: Apache-2.0
"""What the balloon policy sees, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from memlego_plugin.enums import StrEnum


class Split(StrEnum):
    """How donors share what is asked of them."""

    EVEN = "even"
    """All give at once, each the same fraction of its slack."""
    SKEWED = "skewed"
    """The one with the most slack gives all of it before the next gives any."""


@dataclass(frozen=True)
class Tuning:
    """Fractions are of a guest's size, and say how much of it is free."""

    critical_free: float = 0.15
    cushion_free: float = 0.20
    warn_free: float = 0.30
    comfort_free: float = 0.35
    """Past the line for Warn, so that a guest that was served does not ask again at once."""
    fall_weight: float = 0.125
    """Of a new sample in the moving average, when demand falls. It rises at once."""
    paging_mb_s: float = 1.0
    paging_ahead_s: float = 2.0
    hot_cache_s: float = 300.0
    dead_band_mb: int = 16
    hold_off_s: float = 5.0
    idle_s: float = 60.0
    """How long after it was last short a guest shares its spare memory with other idle ones."""
    stuck_window_s: float = 5.0
    stuck_progress_mb: int = 32
    stuck_progress_part: float = 1 / 32
    """Of its RAM, if that is less."""
    stuck_rest_s: float = 20.0
    split: Split = Split.EVEN
    prompt_ahead_s: float = 0.5
    """As `paging_ahead_s`, for a guest that will say so at once if that was too little."""
    thrash_mb_s: float = 4.0
    thrash_stalled: float = 0.1
    least_fault_mb_s: float = 1 / 16
    """Stalls with fewer faults than this are only reclaim."""
    doubt_s: float = 30.0
    burst_free: float = 0.25
    burst_step_mb: int = 16
    unplug_s: float = 3.0
    give_back_s: float = 60.0
    cold_s: float = 30.0
    """How long memory must have gone unused for the host to page it out unhurriedly."""
    stall_target: float = 0.005
    """The part of its time that a guest may wait for what the host has paged out unhurriedly."""


@dataclass(frozen=True)
class Sample:
    """A guest's own word on its memory: a hint, never a fact."""

    taken_at: float
    size_mb: int
    available_mb: int
    """Free memory and reclaimable cache, less the watermarks."""
    free_mb: int
    fault_mb_s: float = 0.0
    """Pages read back from swap or from files because a program touched them."""
    swap_out_mb_s: float = 0.0
    prompt: bool = False
    """From a daemon, which speaks as soon as anything changes."""
    asks: bool = False
    cold_mb: int | None = None
    """Unused anonymous memory that its swap has room for. None if it has not looked."""
    hot_cache_mb: int = 0
    growth_mb_s: float = 0.0
    swapped_mb: int = 0
    stalled: float = 0.0
    """The part of the time in which some task waits for memory."""


@dataclass(frozen=True)
class Guest:
    id: str
    ram_mb: int
    min_mb: int
    shares: int
    current_mb: int
    target_mb: int
    reach_mb: int
    """The largest target that the guest may still be acting on."""
    sample: Sample | None
    """None while it has no fresh figures."""
    burst_mb: int = 0
    """What it is to have beyond `target_mb`. Its samples count that as their own."""
    plugged_mb: int = 0
    """What it may really have of that."""
    most_burst_mb: int = 0
    ceiling_mb: int | None = None
    """A size to stay within, however much room there is."""

    @property
    def most_mb(self) -> int:
        return min(self.ram_mb, max(self.ceiling_mb or self.ram_mb, self.min_mb))

    @property
    def charged_mb(self) -> int:
        return max(self.current_mb, self.reach_mb)


@dataclass(frozen=True)
class Host:
    now: float
    room_mb: int
    """What the budget leaves for the RAM of `guests`."""
    guests: tuple[Guest, ...]


class Grade(StrEnum):
    NORMAL = "normal"
    WARN = "warn"
    CRITICAL = "critical"
    SILENT = "silent"


@dataclass(frozen=True)
class Resize:
    id: str
    target_mb: int
    reason: str
    why: str = field(default="", compare=False)
    """The reason, without its figures."""
    inputs: Mapping[str, object] = field(default_factory=dict, compare=False)
