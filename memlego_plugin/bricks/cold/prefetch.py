# SPDX-License-Identifier: Apache-2.0
"""Reading the rest of a huge page back, once a guest has begun to fault it in.

Each fault that comes before that is a wait, so this has a thread of its own, and waits neither for
a survey nor for reclaim.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from memlego_plugin.bricks.cold.guest import GuestCold
from memlego_plugin.bricks.cold.returns import LEAST_FAULTS, Returns
from memlego_plugin.core import accounting
from memlego_plugin.core.state import HostState
from memlego_plugin.core.tasks import Worker
from memlego_plugin.host import cgroups, pagemap

HUGE_MB = pagemap.HUGE_BYTES >> 20
MOST_MB = 64
"""After one scan."""
REST_FACTOR = 10
"""The next look comes after this many times the length of the scans, at the earliest."""

_TICK_S = 0.25
_WATCH_S = 2.0


class Target(NamedTuple):
    pid: int
    group: Path
    returns: Returns


class Orders(NamedTuple):
    targets: Sequence[Target] = ()
    most_mb: int = 0
    """What all of them together may hold."""


class Prefetcher:
    def __init__(self, host: HostState) -> None:
        self.orders = Orders()
        """The event loop replaces them whole."""
        self._host = host
        self._faults = 0
        self._next_at = 0.0

    def direct(self, guests: Sequence[GuestCold]) -> None:
        """It may fill the upper three quarters of the headroom for these."""
        host, targets, most_mb = self._host, [], 0
        if host.paging and host.settings.prefetch:
            most_mb = accounting.free_mb(host) - host.paging.headroom_mb // 4
            for own in guests:
                run = own.guest.run
                if run and run.pid and not run.in_job and own.group and own.usage:
                    most_mb += own.usage.held_mb
                    targets.append(Target(run.pid, own.group, own.returns))
        self.orders = Orders(targets, most_mb)

    async def run(self) -> None:
        host, in_thread = self._host, Worker("prefetch")
        while True:
            if any(guest.run and guest.run.paged_mb for guest in host.guests.values()):
                await in_thread(self._watch, _TICK_S * host.poll_factor)
            else:
                await asyncio.sleep(_WATCH_S * host.poll_factor)

    def _watch(self, tick_s: float) -> None:
        """Blocks for a while. Waking the event loop at each tick would cost more than the look."""
        end = time.monotonic() + _WATCH_S
        while self._next_at < end:
            time.sleep(max(0, self._next_at - time.monotonic()))
            self._next_at = time.monotonic() + tick_s
            # A group goes with its QEMU.
            with suppress(OSError):
                self.look(tick_s)
        time.sleep(max(0, end - time.monotonic()))

    def look(self, tick_s: float) -> None:
        """The guest that has faulted most goes first."""
        targets, room_mb = self.orders
        tops = {cgroups.top_of(target.group) for target in targets}
        if abs((faults := sum(map(cgroups.faults, tops))) - self._faults) < LEAST_FAULTS:
            return
        self._faults = faults
        usages = {target: cgroups.usage(target.group) for target in targets}
        room_mb -= sum(usage.held_mb for usage in usages.values())
        news = {target: target.returns.news(usage.faults) for target, usage in usages.items()}
        rest_s = 0.0
        for target in sorted(filter(news.get, targets), key=news.__getitem__, reverse=True):
            if room_mb < HUGE_MB or rest_s > tick_s:
                return
            cpu_s, most = time.thread_time(), min(room_mb, MOST_MB) // HUGE_MB
            chosen = target.returns.scan(target.pid, usages[target].faults, most)
            rest_s += (time.thread_time() - cpu_s) * REST_FACTOR
            self._next_at = max(self._next_at, time.monotonic() + rest_s)
            room_mb -= len(chosen) * HUGE_MB
            if chosen:
                pagemap.read_back(target.pid, chosen)
