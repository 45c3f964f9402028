# SPDX-License-Identifier: Apache-2.0
"""Polling many settled guests from one thread, while their watchers sleep.

To wake a watcher and its thread costs several times as much as the call that they make.
The sweeper mends nothing: it wakes the watcher of a guest that has changed, or was not read.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import async_timeout

from memlego_plugin.core.guest import Guest
from memlego_plugin.core.loops import polling, readings
from memlego_plugin.core.run import Run
from memlego_plugin.core.state import HostState
from memlego_plugin.core.tasks import Worker
from memlego_plugin.errors import MemLegoError
from memlego_plugin.host import procfs
from memlego_plugin.host.libvirt.connections import Connections
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import Figures, figures_of

LOG = logging.getLogger(__name__)

# In each poll interval. A batch has until the next one is due, and that is the longest that a
# hung QEMU can delay the guests behind it.
BATCHES = 5


@dataclass(eq=False)
class _Member:
    guest: Guest
    run: Run
    domain: Domain
    measured_at: float
    """When its QEMU's resident size was last read."""
    has_left: bool = False


class _Sweep:
    """One batch's poll. Its thread only adds to the results, which can be taken at any time."""

    def __init__(self, members: Sequence[_Member], measured_since: float) -> None:
        self._members = members
        self._processes = [
            (member, member.run.pid, readings.pooled_mb(member.guest))
            for member in members
            if member.run.pid and member.measured_at < measured_since
        ]
        self.resident_mb: dict[_Member, int] = {}
        self.figures: dict[_Member, Figures] = {}
        self.is_given_up = False

    def read(self, connections: Connections) -> None:
        for member, pid, pooled_mb in self._processes:
            self.resident_mb[member] = procfs.resident_mb(pid, pooled_mb)
        handles = (member.guest.handle for member in self._members if not self.is_given_up)
        for index, figures in enumerate(figures_of(handles, connections)):
            self.figures[self._members[index]] = figures


class Sweeper:
    def __init__(self, host: HostState, connections: Connections) -> None:
        self._host = host
        self._connections = connections
        self._batches: list[set[_Member]] = [set() for _ in range(BATCHES)]
        self._joined = asyncio.Event()
        self._worker = Worker("sweeper")

    @contextmanager
    def polls(self, guest: Guest, run: Run, domain: Domain) -> Iterator[None]:
        """For a guest that has just been polled. What is read after the block is dropped."""
        member, batch = _Member(guest, run, domain, run.seen_at), min(self._batches, key=len)
        batch.add(member)
        self._joined.set()
        try:
            yield
        finally:
            batch.remove(member)
            member.has_left = True

    async def run(self) -> None:
        turns, due_at = itertools.cycle(self._batches), time.monotonic()
        while True:
            if not any(self._batches):
                self._joined.clear()
                await self._joined.wait()
            now, gap_s = time.monotonic(), polling.routine_s(self._host) / BATCHES
            # All that are due go together, or the delays of a busy loop would add up.
            count = min(1 + int(max(0, now - due_at) / gap_s), BATCHES)
            members = [member for batch in itertools.islice(turns, count) for member in batch]
            due_at = now + gap_s
            try:
                if members:
                    await self._poll(members, due_at)
            except Exception:
                LOG.exception("The sweeper failed")
                for member in members:
                    member.guest.wake.set()
            await asyncio.sleep(due_at - time.monotonic())

    async def _poll(self, members: Sequence[_Member], deadline: float) -> None:
        host, began = self._host, time.monotonic()
        sweep = _Sweep(members, measured_since=began - polling.quiet_s(host))
        try:
            async with async_timeout.timeout(deadline - began):
                await self._worker(sweep.read, self._connections)
        except asyncio.TimeoutError:
            # The thread stays with the call that it is in, and ends when that does.
            sweep.is_given_up = True
            self._worker.close()
            self._worker = Worker("sweeper")
        except MemLegoError as error:
            LOG.debug("A sweep has ended early: %s", error)
        for member in members:
            if member.has_left:
                continue
            guest, run = member.guest, member.run
            if member in sweep.resident_mb:
                run.resident_mb, member.measured_at = sweep.resident_mb[member], began
            if figures := sweep.figures.get(member):
                readings.take_figures(guest, run, member.domain, figures)
                readings.note_change(host, guest, run)
            if not figures or not polling.is_swept(host, guest, began):
                guest.wake.set()
