# SPDX-License-Identifier: Apache-2.0
"""What comes before a guest is started, saved or moved."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from memlego_plugin.errors import InvalidError, NoRoomError, UnavailableError
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.service.books import Books
from memlego_plugin.service.groups import Groups
from memlego_plugin.service.guest import Guest
from memlego_plugin.service.room import Room
from memlego_plugin.service.swap import SwapBroker
from memlego_plugin.service.windows import Windows

LOG = logging.getLogger(__name__)

# Longer than the agent waits for a locked domain, once it has the listing.
_INVENTORY_S = 8.0


@contextmanager
def at_work_on(guest: Guest) -> Iterator[None]:
    guest.operations += 1
    guest.generation += 1
    try:
        yield
    finally:
        guest.operations -= 1
        guest.generation += 1
        guest.look_again()


class Operations:
    """libvirt has the domain locked while it waits for these, so none asks it about that domain."""

    def __init__(
        self, books: Books, broker: SwapBroker, windows: Windows, groups: Groups | None = None
    ) -> None:
        self._groups = groups
        self._books = books
        self._broker = broker
        self._windows = windows
        self.room = Room(books)
        self._expecting_image: set[str] = set()

    def expect_image(self, uuid: str) -> None:
        """The domain's next start is a restore. It may not be defined yet."""
        self._expecting_image.add(uuid)

    async def prepare_start(self, guest: Guest, domain: Domain) -> None:
        """A guest that has been admitted is never refused."""
        loads = guest.uuid in self._expecting_image
        self._expecting_image.discard(guest.uuid)
        with at_work_on(guest):
            size_mb = await self._take_in(guest, domain, loads)
            if self._books.complete.is_set():
                await self.room.make_for_start(guest, size_mb)
            else:
                LOG.warning(
                    "%r starts with no room made, as the agent has just started", guest.name
                )

    async def prepare_arrival(self, guest: Guest, domain: Domain) -> None:
        await self.room.make_for_arrival(guest, await self._take_in(guest, domain, loads=True))

    async def _take_in(self, guest: Guest, domain: Domain, loads: bool) -> int:
        """Admit the guest and ready its window. Returns the RAM that it will begin with."""
        if await self._windows.in_use(guest):
            raise InvalidError(f"a QEMU of {domain.name!r} is still running: stop it first")
        if self._groups and guest.run:
            self._groups.note_end(guest, guest.run)
        guest.end_run()
        guest.domain = domain
        self._broker.disconnect(guest)
        self._books.pool.promise_burst(guest.account, 0)
        if domain.problem:
            raise InvalidError(domain.problem)
        if await self._has_inventory():
            await self._books.admit(guest)
        elif domain.terms and not guest.spec:
            raise UnavailableError("the agent is still starting: try again in a moment")
        if guest.refusal:
            raise NoRoomError(guest.refusal)
        await self._windows.prepare(guest, domain)
        loads = loads or self._windows.is_saved(guest) or guest.account.entry.moving
        # What it had plugged comes back with it, even if that overfills the pool for a while.
        burst_mb = max(guest.account.entry.burst_mb, domain.burst_mb) if loads else 0
        await guest.change(guest.account.note_burst, burst_mb)
        return domain.current_mb if loads else domain.ram_mb

    async def _has_inventory(self) -> bool:
        """A new agent's first listing may be waiting for the very start that asks this."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_INVENTORY_S):
                await self._books.complete.wait()
        return self._books.complete.is_set()

    async def prepare_reboot(self, guest: Guest) -> None:
        """Its QEMU is to be replaced with no pause between, so make room while it still runs."""
        with at_work_on(guest):
            if guest.domain and await self._has_inventory():
                await self.room.make_for_start(guest, guest.domain.ram_mb)

    @asynccontextmanager
    async def frozen(self, guest: Guest) -> AsyncIterator[None]:
        """Hold its size still, with no region and no cache. Only this one asks libvirt."""
        with at_work_on(guest):
            if self._groups:
                await self._groups.vacate(guest)
            guest.freezes += 1
            try:
                await self._broker.drop_cache(guest)
                yield
            finally:
                guest.freezes -= 1

    def chunks_in_use(self, guest: Guest) -> int:
        """All that the guest may touch, whatever host it comes to."""
        return guest.account.entry.held | self._broker.unsure_chunks(guest)
