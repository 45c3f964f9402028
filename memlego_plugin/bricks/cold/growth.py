# SPDX-License-Identifier: Apache-2.0
"""Watching the sum of all guests, for which the kernel has no notification."""

import asyncio
import math
import time
from collections.abc import Callable, Collection
from pathlib import Path

from memlego_plugin.core.tasks import Worker, wait_for
from memlego_plugin.host import cgroups

TICK_S = 0.25


class GrowthWatch:
    """It has a thread, as waking the event loop at each tick would cost more than the look."""

    def __init__(self, on_change: Callable[[], bool]) -> None:
        """`on_change` is called in that thread, and again at each tick until it returns True."""
        self.news = asyncio.Event()
        """Whoever sets it ends the wait that is under way, or else the next."""
        self._on_change = on_change
        self._groups: frozenset[Path] = frozenset()
        self._regrouped = asyncio.Event()
        self._bounds = -math.inf, math.inf

    async def wait(self, change_mb: float, most_s: float) -> None:
        """Until the groups together have grown or shrunk by more than that."""
        charge, change = sum(map(cgroups.charged_bytes, self._groups)), change_mb * (1 << 20)
        self._bounds = charge - change, charge + change
        await wait_for(self.news, most_s)
        self._bounds = -math.inf, math.inf

    def follow(self, groups: Collection[Path]) -> None:
        self._groups = frozenset(groups)
        self._regrouped.set()

    async def run(self) -> None:
        in_thread, loop = Worker("growth"), asyncio.get_running_loop()
        try:
            while True:
                self._regrouped.clear()
                if self._groups:
                    await in_thread(self._watch, self._groups, loop)
                else:
                    await self._regrouped.wait()
        finally:
            self._groups = frozenset()

    def _watch(self, groups: frozenset[Path], loop: asyncio.AbstractEventLoop) -> None:
        told = None
        with cgroups.charges(groups) as read:
            while self._groups == groups:
                (least, most), charge = self._bounds, read()
                if not least <= charge <= most:
                    loop.call_soon_threadsafe(self.news.set)
                if charge != told and self._on_change():
                    told = charge
                time.sleep(TICK_S)
