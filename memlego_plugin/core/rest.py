# SPDX-License-Identifier: Apache-2.0
"""Letting the agent sleep on a host where it has nothing to divide.

Each time that it wakes, some guest may wait for the CPU. So while the host rests, all routine work
is done at one moment of each period, and at any news.
"""

import asyncio
import time

PERIOD_S = 10.0


def until_next_s() -> float:
    return PERIOD_S - time.monotonic() % PERIOD_S


class Rest:
    """The decision loop ends it for each decision, and may begin it again."""

    def __init__(self) -> None:
        self._ended = asyncio.Event()
        self._ended.set()

    @property
    def is_on(self) -> bool:
        return not self._ended.is_set()

    def begin(self) -> None:
        self._ended.clear()

    def end(self) -> None:
        self._ended.set()

    async def sleep(self, seconds: float) -> None:
        """Between the rounds of a routine check. During a rest, until the next decision instead."""
        await (self._ended.wait() if self.is_on else asyncio.sleep(seconds))
