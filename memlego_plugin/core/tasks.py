# SPDX-License-Identifier: Apache-2.0
"""Waiting on the event loop, and blocking away from it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from memlego_plugin.errors import NotFoundError

P = ParamSpec("P")
T = TypeVar("T")
Loop = Callable[[], Awaitable[None]]


async def wait_for(event: asyncio.Event, timeout_s: float) -> None:
    """Return when the event is set or the time is up, and leave it clear."""
    if not event.is_set():
        # A plain timer, as a time-out would cancel the task and raise at each wait.
        timer = asyncio.get_running_loop().call_later(timeout_s, event.set)
        try:
            await event.wait()
        finally:
            timer.cancel()
    event.clear()


class Tasks:
    """They end together, as in the asyncio.TaskGroup that Python 3.10 lacks."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()
        self._end: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def start(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._forget)
        if self._end.done():
            task.cancel()

    async def wait(self) -> None:
        """Until one fails or this is cancelled. The others are cancelled then."""
        try:
            await self._end
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()) and not self._end.done():
            self._end.set_exception(error)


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
