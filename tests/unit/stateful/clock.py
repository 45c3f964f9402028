# SPDX-License-Identifier: Apache-2.0
"""An event loop that skips its waits, and a process on it that can be killed."""

import asyncio
import contextvars
import selectors

_PROCESS = contextvars.ContextVar("process", default=None)


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its sockets are real. Time passes only when none of them has anything to say."""

    def __init__(self):
        self.now = 1000.0
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                ready = super().select(0)
                loop.now += 0 if ready else timeout
                return ready

        super().__init__(Selector())
        self._clock_resolution = 1e-6
        self.set_task_factory(_task)

    def time(self):
        return self.now


def _task(loop, coroutine, context=None):
    task = asyncio.Task(coroutine, loop=loop, context=context)
    if process := (context.get(_PROCESS) if context else _PROCESS.get()):
        process.tasks.add(task)
        task.add_done_callback(process.tasks.discard)
        if not process.is_alive:
            task.cancel()
    return task


class Killed(BaseException):
    """Ends a blocking call halfway."""


class Process:
    """All the tasks that `main` starts. Once it is killed, none of its blocking calls is made."""

    def __init__(self, main):
        self.tasks = set()
        self.is_alive = True
        self.context = contextvars.Context()
        self.context.run(_PROCESS.set, self)
        self.main = self.context.run(asyncio.create_task, main)

    def kill(self):
        self.is_alive = False
        for task in list(self.tasks):
            task.cancel()


def current_process():
    return _PROCESS.get()


def worker_with(delay_s, gate):
    """In place of a thread. `gate` gives what a call must first wait for."""

    class Worker:
        def __init__(self, _name):
            self._turn = asyncio.Lock()

        async def __call__(self, function, *args):
            if not current_process().is_alive:
                raise asyncio.CancelledError
            # As in a thread, a call is made even if its caller has given up.
            call = asyncio.create_task(self._call(function, args))
            call.add_done_callback(lambda done: done.cancelled() or done.exception())
            return await asyncio.shield(call)

        async def _call(self, function, args):
            async with self._turn:
                await asyncio.sleep(delay_s())
                await gate(function)
                try:
                    result = function(*args)
                except Killed:
                    raise asyncio.CancelledError from None
                await asyncio.sleep(delay_s())
                return result

        def close(self):
            pass

    return Worker


class Delayed:
    """Calls that are each held up for a while, and keep their order."""

    def __init__(self, delay_s):
        self._delay_s = delay_s
        self._due_at = 0.0

    def later(self, function, *args, context=None):
        loop = asyncio.get_running_loop()
        self._due_at = max(self._due_at + 1e-5, loop.time() + self._delay_s())
        loop.call_at(self._due_at, function, *args, context=context or contextvars.Context())
