# SPDX-License-Identifier: Apache-2.0
"""Waiting on the event loop, and blocking away from it."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from memlego_plugin.errors import NotFoundError

P = ParamSpec("P")
T = TypeVar("T")
Loop = Callable[[], Awaitable[None]]


async def wait_for(event: asyncio.Event, timeout_s: float) -> None:
    """Return when the event is set or the time is up, and leave it clear."""
    if not event.is_set():
        # A plain timer, as asyncio.timeout would cancel the task and raise at each wait.
        timer = asyncio.get_running_loop().call_later(timeout_s, event.set)
        try:
            await event.wait()
        finally:
            timer.cancel()
    event.clear()


class Worker:
    """A thread for blocking calls, which it runs in order."""

    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)
        self._is_closed = False

    async def __call__(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        if self._is_closed:
            raise NotFoundError("the guest has just been deleted")
        return await asyncio.wrap_future(self._executor.submit(function, *args, **kwargs))

    def close(self) -> None:
        self._is_closed = True
        self._executor.shutdown(wait=False)
