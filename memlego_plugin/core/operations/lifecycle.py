# SPDX-License-Identifier: Apache-2.0
"""What comes before a guest is started, saved or moved.

libvirt has the domain locked while it waits for a start to be prepared, so nothing on that path
asks it about that domain.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress

import async_timeout

from memlego_plugin.core import commitments, windows
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.guest_brick import WindowUser
from memlego_plugin.core.operations.start_queue import StartQueue
from memlego_plugin.core.state import HostState
from memlego_plugin.errors import InvalidError, NoRoomError, UnavailableError
from memlego_plugin.host.libvirt.domain_xml import Domain

LOG = logging.getLogger(__name__)

# Longer than the agent waits for a locked domain, once it has the listing.
_INVENTORY_S = 8.0


@contextmanager
def operation(guest: Guest) -> Iterator[None]:
    guest.operations += 1
    guest.generation += 1
    try:
        yield
    finally:
        guest.operations -= 1
        guest.generation += 1
        guest.invalidate()


@asynccontextmanager
async def quiesced(guest: Guest) -> AsyncIterator[None]:
    """Hold its size still, with nothing that could not be saved or moved."""
    with operation(guest):
        async with AsyncExitStack() as stack:
            for brick in reversed(guest.bricks.values()):
                await stack.enter_async_context(brick.quiesced())
            yield


async def chunks_in_use(guest: Guest) -> int:
    """All that the guest may touch, whatever host it comes to."""
    chunks, run = guest.account.entry.held, guest.run
    if run and not run.chunks_known and guest.account.entry.window_mb:
        # Its image may have brought chunks that it has yet to report.
        chunks |= await guest.call_pool(guest.account.window.backed)
    for brick in guest.bricks.values():
        chunks |= brick.unsure_chunks() if isinstance(brick, WindowUser) else 0
    return chunks


class Lifecycle:
    def __init__(self, host: HostState) -> None:
        self._host = host
        self.starts = StartQueue(host)
        self._expecting_image: set[str] = set()

    def expect_image(self, uuid: str) -> None:
        """The domain's next start is a restore. It may not be defined yet."""
        self._expecting_image.add(uuid)

    async def prepare_start(self, guest: Guest, domain: Domain) -> None:
        """A guest that has been admitted is never refused."""
        loads = guest.uuid in self._expecting_image
        self._expecting_image.discard(guest.uuid)
        with operation(guest):
            size_mb = await self._take_in(guest, domain, loads)
            if self._host.complete.is_set():
                await self.starts.make_for_start(guest, size_mb)
            else:
                LOG.warning(
                    "%r starts with no room made, as the agent has just started", guest.name
                )

    async def prepare_arrival(self, guest: Guest, domain: Domain) -> None:
        await self.starts.make_for_arrival(guest, await self._take_in(guest, domain, loads=True))

    async def prepare_reboot(self, guest: Guest) -> None:
        """Its QEMU is to be replaced with no pause between, so make room while it still runs."""
        with operation(guest):
            if guest.domain and await self._has_inventory():
                await self.starts.make_for_start(
                    guest, self.starts.boot_mb(guest, guest.domain.budgeted_mb)
                )

    async def _take_in(self, guest: Guest, domain: Domain, loads: bool) -> int:
        """Admit the guest and ready its window. Returns the room that its RAM needs at first."""
        host, account = self._host, guest.account
        if await windows.in_use(guest):
            raise InvalidError(f"a QEMU of {domain.name!r} is still running: stop it first")
        host.end_run(guest)
        guest.domain = domain
        if domain.problem:
            raise InvalidError(domain.problem)
        if await self._has_inventory():
            await commitments.admit(host, guest)
        elif domain.terms and not guest.spec:
            raise UnavailableError("the agent is still starting: try again in a moment")
        if guest.refusal:
            raise NoRoomError(guest.refusal)
        owner, saved = windows.owner(host, domain), windows.is_saved(host, guest)
        await guest.call_pool(windows.prepare, host.pool, account, domain.window_mb, owner, saved)
        loads = loads or saved or account.entry.moving
        # What it had plugged comes back with it, even if that overfills the pool for a while.
        hotplug_mb = max(account.hotplug_mb, domain.hotplug_mb) if loads else 0
        await guest.call_pool(account.note_hotplug, hotplug_mb)
        if loads:
            size_mb = min(domain.current_mb, domain.budgeted_mb)
            return self.starts.load_mb(guest, size_mb, guest.spec)
        return self.starts.boot_mb(guest, domain.budgeted_mb)

    async def _has_inventory(self) -> bool:
        """A new agent's first listing may be waiting for the very start that asks this."""
        with suppress(asyncio.TimeoutError):
            async with async_timeout.timeout(_INVENTORY_S):
                await self._host.complete.wait()
        return self._host.complete.is_set()
