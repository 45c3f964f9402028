# SPDX-License-Identifier: Apache-2.0
"""From the balloon driver's counters, which any guest OS has, to the policy's samples."""

from collections.abc import Mapping

from memlego_plugin.policy.model import Sample

FRESH_S = 10.0
_KB_PER_FAULT = 4


class Sampler:
    """Make a new one whenever the guest's past figures stop meaning anything."""

    def __init__(self, now: float) -> None:
        self.started_at = now
        self.period_s = 0.0
        """Of the polls, where they are so far apart that figures must count for longer."""
        self._latest: Sample | None = None
        self._size_mb = 0
        self._stats: Mapping[str, int] | None = None
        self._stats_at = now

    def fresh(self, now: float, within_s: float = FRESH_S) -> Sample | None:
        within_s += self.period_s
        return self._latest if self._latest and now - self._latest.taken_at < within_s else None

    def is_awaited(self, now: float, for_s: float = FRESH_S) -> bool:
        """It has no figures yet, and it is too soon to do without them."""
        return self._latest is None and now - self.started_at < for_s

    def silent_s(self, now: float) -> float:
        return now - (self._latest.taken_at if self._latest else self.started_at)

    def take(self, now: float, size_mb: int, ram_mb: int, stats: Mapping[str, int]) -> bool:
        """Call after each poll. Returns whether there is a new sample."""
        # The guest counted between two polls. The larger size errs in its favour.
        counted_at_mb, self._size_mb = max(size_mb, self._size_mb), size_mb
        before, before_at = self._stats, self._stats_at
        if not stats.get("last_update") or (
            before and stats["last_update"] == before["last_update"]
        ):
            return False
        self._stats, self._stats_at = stats, now
        # The first figures may be of any age; they only start the counters.
        if before is None or "unused" not in stats:
            return False

        # MemTotal is not used: whether it follows the balloon depends on autodeflate.
        free_mb = stats["unused"] >> 10
        available_mb = stats.get("usable", stats["unused"]) >> 10
        if max(free_mb, available_mb) > ram_mb:
            return False

        def rate(key: str) -> float:
            return max(0, stats.get(key, 0) - before.get(key, 0)) / max(now - before_at, 0.5)

        self._latest = Sample(
            taken_at=now,
            size_mb=counted_at_mb,
            available_mb=min(available_mb, counted_at_mb),
            free_mb=min(free_mb, counted_at_mb),
            fault_mb_s=max(rate("swap_in"), rate("major_fault") * _KB_PER_FAULT) / 1024,
            swap_out_mb_s=rate("swap_out") / 1024,
        )
        return True
