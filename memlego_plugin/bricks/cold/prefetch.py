# SPDX-License-Identifier: Apache-2.0
"""Reading the rest of a huge page back, once a guest has begun to fault it in.

Each fault that comes before that is a wait, so this has a thread of its own, and waits neither for
a survey nor for reclaim.
"""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from memlego_plugin.bricks.cold import growth
from memlego_plugin.bricks.cold.guest import GuestCold
from memlego_plugin.bricks.cold.returns import Returns
from memlego_plugin.core import accounting
from memlego_plugin.core.state import HostState
from memlego_plugin.host import cgroups, pagemap

LOG = logging.getLogger(__name__)

HUGE_MB = pagemap.HUGE_BYTES >> 20
MOST_MB = 64
"""After one scan."""
REST_FACTOR = 10
"""The next look comes after this many times the length of the scans, at the earliest."""


class Target(NamedTuple):
    pid: int
    group: Path
    returns: Returns
    charged_mb: int


class Orders(NamedTuple):
    targets: Sequence[Target] = ()
    room_mb: int = 0
    """By how much all of them together may grow."""


class Prefetcher:
    def __init__(self, host: HostState) -> None:
        self.orders = Orders()
        """The event loop replaces them whole."""
        self._host = host
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._looking: Future[None] | None = None
        self._charges: dict[Path, int] = {}
        self._next_at = 0.0

    def direct(self, guests: Sequence[GuestCold]) -> None:
        """It may fill the upper three quarters of the headroom for these."""
        host, targets, room_mb = self._host, [], 0
        is_paged = any(own.usage and own.usage.paged_mb for own in guests)
        if host.paging and host.settings.prefetch and is_paged:
            room_mb = accounting.free_mb(host) - host.paging.headroom_mb // 4
            for own in guests:
                run = own.guest.run
                if run and run.pid and not run.in_job and own.group and own.usage:
                    targets.append(Target(run.pid, own.group, own.returns, own.usage.charged_mb))
        self.orders = Orders(targets, room_mb)

    def begin(self) -> bool:
        """When what the guests hold has changed. Returns False if it is too soon for a look."""
        if not self.orders.targets:
            return True
        if time.monotonic() < self._next_at or (self._looking and not self._looking.done()):
            return False
        self._next_at = time.monotonic() + growth.TICK_S * (self._host.poll_factor - 1)
        self._looking = self._thread.submit(self._try_to_look)
        return True

    def _try_to_look(self) -> None:
        try:
            # A group goes with its QEMU.
            with suppress(OSError):
                self.look(growth.TICK_S * self._host.poll_factor)
        except Exception:
            LOG.exception("Prefetching failed")

    def look(self, tick_s: float) -> None:
        """The guest that has faulted most goes first. One whose charge is the same has not."""
        targets, room_mb = self.orders
        charges = {each.group: cgroups.charged_bytes(each.group) for each in targets}
        changed = [t for t in targets if charges[t.group] != self._charges.get(t.group)]
        room_mb -= sum((charges[t.group] >> 20) - t.charged_mb for t in targets)
        self._charges = charges
        faults = {target: cgroups.faults(target.group) for target in changed}
        news = {target: target.returns.news(count) for target, count in faults.items()}
        rest_s = 0.0
        for target in sorted(filter(news.get, changed), key=news.__getitem__, reverse=True):
            if room_mb < HUGE_MB or rest_s > tick_s:
                return
            cpu_s, most = time.thread_time(), min(room_mb, MOST_MB) // HUGE_MB
            chosen = target.returns.scan(target.pid, faults[target], most)
            rest_s += (time.thread_time() - cpu_s) * REST_FACTOR
            self._next_at = max(self._next_at, time.monotonic() + rest_s)
            room_mb -= len(chosen) * HUGE_MB
            if chosen:
                pagemap.read_back(target.pid, chosen)
