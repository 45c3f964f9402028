# SPDX-License-Identifier: Apache-2.0
"""Reading the rest of a huge page back, once a guest has begun to fault it in."""

import math
import time

from memlego_plugin.host import pagemap

HUGE_MB = pagemap.HUGE_BYTES >> 20

# So many of its small pages must have come back within the window.
_EVIDENCE_PAGES = 32
_WINDOW_S = 30.0
# A scan walks all of the guest's page tables, so it is followed by this many times its length.
_REST_FACTOR = 20
_PAGE_MB = pagemap.PAGE_BYTES / (1 << 20)


class Prefetcher:
    def __init__(self) -> None:
        self.prefetched_mb = 0.0
        self._peaks: dict[int, tuple[int, float]] = {}
        """For each huge page, the most of it that was lately seen in swap, and when."""
        self._refaulted_mb = 0.0
        self._rests_until = -math.inf

    def is_due(self, refaulted_mb: float, now: float) -> bool:
        """`refaulted_mb` is all that the guest has ever read back by itself."""
        has_news = refaulted_mb - self._refaulted_mb >= _EVIDENCE_PAGES * _PAGE_MB
        return has_news and now >= self._rests_until

    def run(self, pid: int, refaulted_mb: float, most_mb: int) -> int:
        """Blocks. Returns how much of `most_mb` it has used."""
        now, cpu_s = time.monotonic(), time.thread_time()
        swapped = pagemap.swapped(pid)
        self._refaulted_mb = refaulted_mb
        self._rests_until = now + (time.thread_time() - cpu_s) * _REST_FACTOR
        peaks, returned = {}, {}
        for address, count in swapped.items():
            peak, seen_at = self._peaks.get(address, (0, now))
            if peak - count >= _EVIDENCE_PAGES:
                returned[address] = peak - count
            is_current = count < peak and now - seen_at < _WINDOW_S
            peaks[address] = (peak, seen_at) if is_current else (count, now)
        self._peaks = peaks
        chosen = sorted(returned, key=returned.__getitem__, reverse=True)[: most_mb // HUGE_MB]
        if chosen:
            pagemap.read_back(pid, chosen)
        for address in chosen:
            self.prefetched_mb += swapped[address] * _PAGE_MB
            del peaks[address]
        return len(chosen) * HUGE_MB
