# SPDX-License-Identifier: Apache-2.0
"""How long each guest's memory has gone unused, by the generations of the host's LRU."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from memlego_plugin.core.state import HostState
from memlego_plugin.core.tasks import Worker
from memlego_plugin.host import lru_gen
from memlego_plugin.host.lru_gen import MOST_GENERATIONS, PROTECTED_GENERATIONS, Generation, Lru

# A generation with less than a huge page counts as empty.
_LEAST_MB = 2
_POLL_S = 2.0
# Aging walks all of a guest's page tables, so it is followed by this many times its length.
_REST_FACTOR = 20


class Oldest(NamedTuple):
    """The generation that is next to be evicted."""

    idle_s: float
    lru: Lru
    number: int


class Ages:
    def __init__(self) -> None:
        self.lrus: Sequence[Lru] = ()
        self._spent: dict[int, int] = {}
        """For each node, the youngest generation that eviction has got nothing from."""

    @property
    def are_known(self) -> bool:
        """The generations of a kernel that uses the classic LRU are all empty."""
        return any(each.anonymous_mb for lru in self.lrus for each in lru.generations)

    @property
    def unused_mb(self) -> int:
        """What is resident, and was not in use when the guest was last aged."""
        older = (each for lru in self.lrus for each in lru.generations[:-PROTECTED_GENERATIONS])
        return sum(each.anonymous_mb for each in older)

    def oldest(self) -> Oldest | None:
        found = (
            Oldest(held[1].age_s, lru, held[0].number)
            for lru in self.lrus
            if len(held := self._held(lru)) > PROTECTED_GENERATIONS
        )
        return max(found, key=lambda each: each.idle_s, default=None)

    def spend(self, oldest: Oldest) -> None:
        self._spent[oldest.lru.node] = oldest.number

    def due(self, period_s: float) -> Iterator[Lru]:
        """Those that have room for another generation. An idle guest soon has none."""
        for lru in self.lrus:
            held = self._held(lru)
            if 0 < len(held) < MOST_GENERATIONS and held[-1].age_s >= period_s:
                yield lru

    def _held(self, lru: Lru) -> Sequence[Generation]:
        """From the oldest that has something to give."""
        spent = self._spent.get(lru.node, -1)
        for index, each in enumerate(lru.generations):
            if each.anonymous_mb >= _LEAST_MB and each.number > spent:
                return lru.generations[index:]
        return ()


async def keep_aging(host: HostState, all_ages: Callable[[], Sequence[Ages]]) -> None:
    in_thread = Worker("aging")
    while True:
        await host.rest.sleep(_POLL_S * host.poll_factor)
        for ages in all_ages() if host.paging else ():
            for lru in [*ages.due(host.settings.tuning.cold_s)]:
                began = time.monotonic()
                with suppress(OSError):
                    await in_thread(lru_gen.age, lru)
                await asyncio.sleep((time.monotonic() - began) * _REST_FACTOR)
