# SPDX-License-Identifier: Apache-2.0
"""Whether a host can keep its promises to a set of guests."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from memlego_plugin.errors import NoRoomError


@dataclass(frozen=True)
class Capacity:
    budget_mb: int
    pool_mb: int
    overhead_mb: int
    """For each QEMU."""
    backstop_mb: int | None
    """The host's swap, or None if the operator has opted out of it."""
    pages: bool = False
    """The host pages guests' memory out as it must, so a boot needs no room of its own."""

    @classmethod
    def among(cls, told: Mapping[str, Any]) -> Self:
        return cls(**{key: told[key] for key in cls.__annotations__ if key in told})


@dataclass(frozen=True)
class Commitment:
    ram_mb: int
    min_mb: int | None
    """None for a guest that is never shrunk."""


@dataclass(frozen=True)
class Load:
    """All that the rule needs to know of a set of guests."""

    count: int = 0
    floors_mb: int = 0
    unmanaged_mb: int = 0
    gaps_mb: int = 0
    largest_gap_mb: int = 0

    def plus(self, commitments: Iterable[Commitment]) -> Self:
        count, floors, unmanaged = self.count, self.floors_mb, self.unmanaged_mb
        gaps, largest = self.gaps_mb, self.largest_gap_mb
        for commitment in commitments:
            count += 1
            if commitment.min_mb is None:
                unmanaged += commitment.ram_mb
            else:
                gap = commitment.ram_mb - commitment.min_mb
                floors += commitment.min_mb
                gaps += gap
                if gap > largest:
                    largest = gap
        return type(self)(count, floors, unmanaged, gaps, largest)


Guests = Load | Sequence[Commitment]


def _load(guests: Guests) -> Load:
    return guests if isinstance(guests, Load) else Load().plus(guests)


def _terms(capacity: Capacity, load: Load) -> dict[str, int]:
    return {
        "floors": load.floors_mb,
        "unmanaged guests": load.unmanaged_mb,
        "room to boot": 0 if capacity.pages else load.largest_gap_mb,
        "pool": capacity.pool_mb,
        "QEMU overhead": capacity.overhead_mb * load.count,
    }


def needed_mb(capacity: Capacity, commitments: Guests) -> int:
    return sum(_terms(capacity, _load(commitments)).values())


def check_budget(capacity: Capacity, commitments: Guests) -> None:
    terms = _terms(capacity, _load(commitments))
    needed = sum(terms.values())
    if needed > capacity.budget_mb:
        parts = " + ".join(f"{name} {mb}" for name, mb in terms.items() if mb)
        raise NoRoomError(
            f"a budget of {capacity.budget_mb} MiB is too small for {parts}: "
            f"raise budget_mb to {needed}, or lower the floors or the pool's size"
        )


def check_backstop(capacity: Capacity, commitments: Guests) -> None:
    gaps = _load(commitments).gaps_mb
    if capacity.backstop_mb is not None and gaps > capacity.backstop_mb:
        raise NoRoomError(
            f"the host has {capacity.backstop_mb} MiB of swap, and guests could take back "
            f"{gaps} MiB unasked: add {gaps - capacity.backstop_mb} MiB of swap, "
            "or accept the risk with [host] require_swap = false"
        )
