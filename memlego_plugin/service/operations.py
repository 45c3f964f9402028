# SPDX-License-Identifier: Apache-2.0
"""Starts and saves, for which memory must be found before they go ahead."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.errors import InvalidError, NoRoomError, UnavailableError
from memlego_plugin.host.domain_xml import Domain
from memlego_plugin.service import windows
from memlego_plugin.service.books import Books
from memlego_plugin.service.groups import Groups
from memlego_plugin.service.guest import Guest
from memlego_plugin.service.swap import SwapBroker
from memlego_plugin.service.windows import Windows

LOG = logging.getLogger(__name__)

_POLL_S = 0.05
# Longer than the agent waits for a locked domain, once it has the listing.
_INVENTORY_S = 8.0
_RESTARTS = ("start", "reboot")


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
        self._turn = asyncio.Lock()
        self._expecting_image: set[str] = set()

    def expect_image(self, uuid: str) -> None:
        """The domain's next start is a restore. It may not be defined yet."""
        self._expecting_image.add(uuid)

    async def prepare_start(self, guest: Guest, domain: Domain) -> None:
        """Admit the guest, ready its window, and wait until there is room for it to boot."""
        # A start under 'freeze' loads a snapshot.
        foreign = guest.uuid in self._expecting_image or guest.freezes > 0
        self._expecting_image.discard(guest.uuid)
        with at_work_on(guest):
            if await self._windows.in_use(guest):
                raise InvalidError(f"a QEMU of {domain.name!r} is still running: stop it first")
            if self._groups and guest.run:
                self._groups.note_end(guest, guest.run)
            guest.domain, guest.run = domain, None
            self._broker.disconnect(guest)
            self._books.pool.promise_burst(guest.account, 0)
            if domain.problem:
                raise InvalidError(domain.problem)
            if is_counted := await self._has_inventory():
                await self._books.admit(guest)
            elif domain.terms and not guest.spec:
                raise UnavailableError("the agent is still starting: try again in a moment")
            if guest.refusal:
                raise NoRoomError(guest.refusal)

            saved, owner = self._windows.is_saved(guest), self._windows.owner(domain)
            await guest.change(
                windows.prepare, guest.account, domain.window_mb, owner, saved, foreign
            )
            loads = saved or foreign or guest.account.entry.moving
            # What it had plugged comes back with it, even if that overfills the pool for a while.
            burst_mb = max(guest.account.entry.burst_mb, domain.burst_mb) if loads else 0
            await guest.change(guest.account.record_burst, burst_mb)
            if is_counted:
                await self.make_room(guest, "start", domain.current_mb if loads else domain.ram_mb)
            else:
                LOG.warning(
                    "%r starts with no room made, as the agent has just started", guest.name
                )

    async def _has_inventory(self) -> bool:
        """A new agent's first listing may be waiting for the very start that asks this."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_INVENTORY_S):
                await self._books.complete.wait()
        return self._books.complete.is_set()

    async def prepare_reboot(self, guest: Guest) -> None:
        """Its QEMU is to be replaced with no pause between, so make room while it still runs."""
        with at_work_on(guest):
            await self.make_room(guest, "reboot", guest.domain.ram_mb if guest.domain else 0)

    async def prepare_save(self, guest: Guest) -> None:
        """The guest is paused already, and stays frozen until it runs again or is gone."""
        async with self.frozen(guest):
            pass

    @asynccontextmanager
    async def portable(self, guest: Guest) -> AsyncIterator[None]:
        """Frozen, and with no trust group's region. Unlike the others, this asks libvirt."""
        with at_work_on(guest):
            if self._groups:
                await self._groups.vacate(guest)
            async with self.frozen(guest):
                yield

    def chunks_in_use(self, guest: Guest) -> int:
        """All that the guest may touch, whatever host it comes to."""
        return guest.account.entry.held | self._broker.unsure_chunks(guest)

    @asynccontextmanager
    async def frozen(self, guest: Guest) -> AsyncIterator[None]:
        """Hold the guest's size and grants still, with its whole window paid for."""
        with at_work_on(guest):
            guest.freezes += 1
            try:
                await self._broker.drop_cache(guest)
                await guest.change(guest.account.freeze)
                if guest.account.frozen:
                    await self.make_room(guest, "be saved", 0)
                yield
            finally:
                guest.freezes -= 1

    async def make_room(self, guest: Guest, purpose: str, start_mb: int) -> None:
        """Wait until the budget has `start_mb` for the guest, and all of a frozen window."""
        books, timeout_s = self._books, self._books.settings.make_room_timeout_s
        began = time.monotonic()
        if books.settings.observes:
            return
        try:
            async with asyncio.timeout(timeout_s), self._turn:
                await books.complete.wait()
                guest.starting_mb = start_mb
                guest.account.charged_whole = guest.account.frozen
                books.note_change(urgent=True)
                while books.free_mb() < 0:
                    if guest.holds and purpose in _RESTARTS and self._is_held_up(guest):
                        # nova has stopped it already, and a refusal would leave it in ERROR.
                        LOG.warning("%r starts with no room made, for the pause", guest.name)
                        break
                    pooled_mb = guest.account.charged_chunks() * CHUNK_MB + guest.account.burst_mb
                    self.check_possible(guest, purpose, books.charge_mb(guest), pooled_mb)
                    await asyncio.sleep(_POLL_S)
        except BaseException as error:
            short_mb = -books.free_mb()
            guest.starting_mb, guest.account.charged_whole = 0, False
            if isinstance(error, TimeoutError):
                raise NoRoomError(
                    f"{guest.name!r} cannot {purpose}: other guests had not given up the last "
                    f"{max(short_mb, 0)} MiB after {timeout_s} s; see 'memlego status'"
                ) from None
            raise
        LOG.info("Room for %r to %s took %.1f s", guest.name, purpose, time.monotonic() - began)

    def check_possible(self, guest: Guest, purpose: str, charge_mb: int, window_mb: int) -> None:
        """Refuse at once what no amount of waiting for donors would make room for."""
        if (missing_mb := self._missing_mb(guest, charge_mb, window_mb, paused_too=True)) > 0:
            raise NoRoomError(
                f"{guest.name!r} cannot {purpose}: {missing_mb} MiB are missing "
                "even with every other guest at its floor; stop one, or raise budget_mb"
            )
        self.check_pause(guest, purpose, charge_mb, window_mb)

    def check_pause(self, guest: Guest, purpose: str, charge_mb: int, window_mb: int = 0) -> None:
        """Refuse what only the operator's pause stands in the way of."""
        if missing_mb := self._paused_mb(guest, charge_mb, window_mb):
            raise NoRoomError(
                f"{guest.name!r} cannot {purpose}: {missing_mb} MiB are missing while resizing is "
                "paused; run 'memlego resume'"
            )

    def _is_held_up(self, guest: Guest) -> bool:
        return self._paused_mb(guest, self._books.charge_mb(guest), 0) > 0

    def _paused_mb(self, guest: Guest, charge_mb: int, window_mb: int) -> int:
        now_mb, resumed_mb = (
            self._missing_mb(guest, charge_mb, window_mb, b) for b in (False, True)
        )
        return max(0, now_mb) if resumed_mb <= 0 else 0

    def _missing_mb(self, guest: Guest, charge_mb: int, window_mb: int, paused_too: bool) -> int:
        """Once every other guest is at its floor."""
        books = self._books
        least_mb = charge_mb + max(books.pool_mb, window_mb)
        for other in books.guests.values():
            if other is not guest:
                spec = other.spec if paused_too or not books.holds_still(other) else None
                floor_mb = spec.min_mb + books.settings.overhead_mb if spec else math.inf
                least_mb += int(min(books.charge_mb(other), floor_mb))
        return least_mb - books.settings.budget_mb
