# SPDX-License-Identifier: Apache-2.0
"""Whether a host can keep its promises to a set of guests."""

from collections.abc import Sequence
from dataclasses import dataclass

from memlego_plugin.errors import NoRoomError


@dataclass(frozen=True)
class Capacity:
    budget_mb: int
    pool_mb: int
    overhead_mb: int
    """For each QEMU."""
    backstop_mb: int | None
    """The host's swap, or None if the operator has opted out of it."""


@dataclass(frozen=True)
class Promise:
    ram_mb: int
    min_mb: int | None
    """None for a guest that is never shrunk."""

    @property
    def gap_mb(self) -> int:
        return 0 if self.min_mb is None else self.ram_mb - self.min_mb


def _terms(capacity: Capacity, promises: Sequence[Promise]) -> dict[str, int]:
    return {
        "floors": sum(p.min_mb for p in promises if p.min_mb is not None),
        "unmanaged guests": sum(p.ram_mb for p in promises if p.min_mb is None),
        "room to boot": max((p.gap_mb for p in promises), default=0),
        "pool": capacity.pool_mb,
        "QEMU overhead": capacity.overhead_mb * len(promises),
    }


def needed_mb(capacity: Capacity, promises: Sequence[Promise]) -> int:
    return sum(_terms(capacity, promises).values())


def check_budget(capacity: Capacity, promises: Sequence[Promise]) -> None:
    terms = _terms(capacity, promises)
    needed = sum(terms.values())
    if needed > capacity.budget_mb:
        parts = " + ".join(f"{name} {mb}" for name, mb in terms.items() if mb)
        raise NoRoomError(
            f"a budget of {capacity.budget_mb} MiB is too small for {parts}: "
            f"raise budget_mb to {needed}, or lower the floors or pool_mb"
        )


def check_backstop(capacity: Capacity, promises: Sequence[Promise]) -> None:
    gaps = sum(promise.gap_mb for promise in promises)
    if capacity.backstop_mb is not None and gaps > capacity.backstop_mb:
        raise NoRoomError(
            f"the host has {capacity.backstop_mb} MiB of swap, and guests could take back "
            f"{gaps} MiB unasked: add {gaps - capacity.backstop_mb} MiB of swap, "
            "or accept the risk with [host] require_swap = false"
        )
