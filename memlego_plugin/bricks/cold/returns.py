# SPDX-License-Identifier: Apache-2.0
"""Which of one guest's huge pages it has begun to fault back in."""

import math
import time
from collections.abc import Sequence

from memlego_plugin.host import pagemap
from memlego_plugin.policy.cold import FAULT_S

# So many of its small pages must have come back within the window.
EVIDENCE_PAGES = 32
WINDOW_S = 30.0
SCAN_PER_WAIT = 4
"""A scan walks all of the guest's page tables. It may take this many times the guest's waits."""
_LEAST_FAULTS = EVIDENCE_PAGES // 8
"""The kernel reads up to eight pages at a fault."""

_MAPS_S = 60.0


class Returns:
    def __init__(self) -> None:
        self.prefetched_mb = 0.0
        self._peaks: dict[int, tuple[int, float]] = {}
        """For each huge page, the most of it that was lately seen in swap, and when."""
        self._faults, self._scan_s = 0, 0.0
        self._stretches: Sequence[pagemap.Stretch] = ()
        self._mapped_at = -math.inf

    def news(self, faults: int) -> int:
        """How many of all its major faults are new, if they are worth a scan."""
        count = faults - self._faults
        is_enough = count >= _LEAST_FAULTS and count * FAULT_S * SCAN_PER_WAIT >= self._scan_s
        return count * is_enough

    def scan(self, pid: int, faults: int, most: int) -> list[int]:
        """Blocks. The addresses of those that are furthest along, which are to be read back."""
        if (now := time.monotonic()) > self._mapped_at + _MAPS_S:
            self._stretches, self._mapped_at = [*pagemap.stretches(pid)], now
        cpu_s = time.thread_time()
        swapped, peaks, returned = pagemap.swapped(pid, self._stretches), {}, {}
        for address, count in swapped.items():
            # The kernel evicts a huge page whole, so what little a new one has in RAM is back.
            is_nearly_whole = pagemap.PAGES_PER_HUGE - count < EVIDENCE_PAGES
            peak, seen_at = self._peaks.get(
                address, (pagemap.PAGES_PER_HUGE * is_nearly_whole, now)
            )
            if peak - count >= EVIDENCE_PAGES:
                returned[address] = peak - count
            is_current = count < peak and now - seen_at < WINDOW_S
            peaks[address] = (peak, seen_at) if is_current else (count, now)
        self._peaks, self._faults, self._scan_s = peaks, faults, time.thread_time() - cpu_s
        chosen = sorted(returned, key=returned.__getitem__, reverse=True)[:most]
        for address in chosen:
            self.prefetched_mb += swapped[address] * pagemap.PAGE_BYTES / (1 << 20)
            del peaks[address]
        return chosen
