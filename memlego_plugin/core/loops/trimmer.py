# SPDX-License-Identifier: Apache-2.0
"""Taking back what a window holds outside its grants.

QEMU reads all of a window to save, load, dump or sample it, and on tmpfs a read allocates.
Once it is known what a guest holds, the rest is punched out. Until then any page may have
its data, so pages are only reclaimed: the kernel drops those that were never written.
"""

import asyncio
import logging
import math
import os
import time
from dataclasses import dataclass

from memlego_plugin import chunks, linux
from memlego_plugin.chunks import CHUNK_BYTES, CHUNK_MB
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.state import HostState
from memlego_plugin.errors import NotFoundError
from memlego_plugin.host import procfs
from memlego_plugin.pool.account import Account

LOG = logging.getLogger(__name__)

_POLL_S = 0.2
_FILLING_POLL_S = 0.02
_RETRY_S = 5.0
# A guest that fills its window without end costs the agent no more than a third of a CPU.
_REST_FACTOR = 2


@dataclass
class _Attempt:
    task: asyncio.Task[None] | None = None
    ended_at: float = -math.inf
    stuck_chunks: int = 0
    """What it could not take back."""


class Trimmer:
    def __init__(self, host: HostState) -> None:
        self._host = host
        self._attempts: dict[Guest, _Attempt] = {}

    async def run(self) -> None:
        while True:
            now, guests = time.monotonic(), self._host.guests.values()
            self._attempts = {
                guest: self._attempts.get(guest) or _Attempt()
                for guest in guests
                if guest.account.entry.window_mb or guest.excess_mb
            }
            is_filling = [self._check(*pair, now) for pair in self._attempts.items()]
            pause_s = _FILLING_POLL_S if any(is_filling) else _POLL_S * self._host.poll_factor
            await self._host.rest.sleep(pause_s)

    def _check(self, guest: Guest, last: _Attempt, now: float) -> bool:
        """Returns whether the window may be filling."""
        if last.task and not last.task.done():
            return True
        excess = guest.account.excess_chunks()
        last.stuck_chunks = min(last.stuck_chunks, excess)
        self._charge(guest, last.stuck_chunks)
        if excess > last.stuck_chunks or (excess and now > last.ended_at + _RETRY_S):
            last.task = asyncio.create_task(self._trim(guest, last))
        return now < last.ended_at + _POLL_S

    def _charge(self, guest: Guest, count: int) -> None:
        if guest.excess_mb != count * CHUNK_MB:
            guest.excess_mb = count * CHUNK_MB
            self._host.note_change()

    async def _trim(self, guest: Guest, attempt: _Attempt) -> None:
        began, run, account = time.monotonic(), guest.run, guest.account
        try:
            written = None
            if run and run.chunks_known:
                written = await guest.punch(run, _punch_strays, account)
                if written:
                    run.overdrawn_mb, run.overdrawn_at = written * CHUNK_MB, began
            attempt.stuck_chunks = 0
            if written is None:
                attempt.stuck_chunks = await guest.call_pool(_reclaim_strays, account)
        except (OSError, NotFoundError) as error:
            LOG.debug("Cannot trim the window of %r: %s", guest.name, error)
            attempt.stuck_chunks = account.excess_chunks()
        await asyncio.sleep(min((time.monotonic() - began) * _REST_FACTOR, _POLL_S))
        attempt.ended_at = time.monotonic()


def _punch_strays(account: Account) -> int:
    """Returns how many of the chunks were written, and not only read."""
    window = account.window
    strays = window.backed() & ~account.entry.held
    read = window.looks_blank(strays) if window.fills_when_read else 0
    account.trim()
    return (strays & ~read).bit_count()


def _reclaim_strays(account: Account) -> int:
    """Returns how many chunks' worth have stayed. No byte is lost, whatever QEMU is doing."""
    window, before = account.window, account.excess_chunks()
    pid = procfs.find_qemu(account.entry.uuid) if window.fills_when_read else None
    if not pid or not (start := procfs.address_of(pid, window.path)):
        return before
    # Pages with data would only go to the host's swap and back.
    blank = window.looks_blank(window.backed() & ~account.entry.held)
    process = os.pidfd_open(pid)
    try:
        for first, end in chunks.to_runs(blank):
            linux.page_out(process, start + first * CHUNK_BYTES, (end - first) * CHUNK_BYTES)
    finally:
        os.close(process)
    return min(before, account.excess_chunks())
