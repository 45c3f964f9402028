# SPDX-License-Identifier: Apache-2.0
"""One QEMU's cgroup, and what has been taken from it."""

import math
from collections.abc import Mapping
from pathlib import Path

from memlego_plugin.bricks.cold.ages import Ages
from memlego_plugin.bricks.cold.returns import Returns
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.guest_brick import GuestBrick
from memlego_plugin.core.run import Run
from memlego_plugin.core.state import HostState
from memlego_plugin.host.cgroups import PAGE_TABLES_ONE_IN, Usage
from memlego_plugin.policy.cold import Holder
from memlego_plugin.spec.model import DEFAULT_SHARES


class GuestCold(GuestBrick):
    group: Path | None = None
    usage: Usage | None = None
    extra_overhead_mb = taken_mb = 0
    rests_until = -math.inf
    """The kernel has found nothing to take, and looking is costly."""
    _missed_mb = 0.0
    """About what it has read back within the time that memory takes to go cold."""
    _missed_since: tuple[float, float] | None = None

    def __init__(self, host: HostState, guest: Guest) -> None:
        super().__init__(host, guest)
        self.ages = Ages()
        self.returns = Returns()

    def protected_mb(self) -> int:
        """All of a guest that is not managed."""
        guest, overhead_mb = self.guest, self.host.settings.overhead_mb + self.extra_overhead_mb
        if guest.spec:
            return guest.spec.min_mb + overhead_mb
        ram_mb = guest.domain.budgeted_mb if guest.domain else 0
        return ram_mb + ram_mb // PAGE_TABLES_ONE_IN + overhead_mb

    def idle_s(self) -> float | None:
        oldest = self.ages.oldest()
        return oldest.idle_s if oldest else 0.0 if self.ages.are_known else None

    def active_mb(self, usage: Usage, stall: float, now: float) -> int:
        """One that stalls needs all that it holds. No reclaim takes any below its protection."""
        before_at, before_mb = self._missed_since or (now, usage.refaulted_mb)
        kept = math.exp((before_at - now) / max(self.host.settings.tuning.cold_s, 1))
        self._missed_mb = self._missed_mb * kept + usage.refaulted_mb - before_mb
        self._missed_since = now, usage.refaulted_mb
        warm_mb = usage.held_mb + min(round(self._missed_mb), usage.paged_mb)
        if stall <= self.host.settings.tuning.stall_target:
            warm_mb -= usage.compressed_mb + self.ages.unused_mb
        return max(warm_mb, min(usage.held_mb, self.protected_mb()))

    def holder(self, usage: Usage, now: float) -> Holder:
        guest = self.guest
        is_spared = self.host.holds_still(guest) or guest.starting_mb or now < self.rests_until
        least_mb = self.protected_mb() + guest.account.hotplug_mb
        return Holder(
            id=guest.uuid,
            held_mb=usage.held_mb,
            least_mb=max(least_mb, usage.held_mb) if is_spared or not guest.spec else least_mb,
            shares=guest.spec.shares if guest.spec else DEFAULT_SHARES,
            compressed_mb=usage.compressed_mb,
            taken_mb=self.taken_mb,
            faults=usage.faults,
            stalled_s=usage.stalled_s,
            idle_s=self.idle_s(),
        )

    def inactive_reason(self, run: Run, now: float) -> str | None:
        return None if self.usage else "its cgroup has not been read yet"

    def status(self, is_active: bool, now: float) -> Mapping[str, object]:
        usage, idle_s = self.usage, self.idle_s()
        return {
            "cold_mb": usage.paged_mb if usage else 0,
            "cold": usage
            and {
                "compressed_mb": usage.compressed_mb,
                "refaulted_mb": round(usage.refaulted_mb),
                "prefetched_mb": round(self.returns.prefetched_mb),
                "idle_s": None if idle_s is None else round(idle_s),
            },
        }
