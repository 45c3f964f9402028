# SPDX-License-Identifier: Apache-2.0
"""A guest's place on this host, for callers that define, undefine and move domains.

A domain's XML holds its place only while it is defined here. Before that, and
between an undefine and the next define, a hold or a reservation does.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from memlego_plugin import chunks
from memlego_plugin.errors import InvalidError, NoRoomError
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.policy.admission import Promise
from memlego_plugin.service.books import Books
from memlego_plugin.service.guest import Guest, Reservation
from memlego_plugin.service.operations import Operations, at_work_on
from memlego_plugin.service.windows import Windows
from memlego_plugin.spec import Spec

LOG = logging.getLogger(__name__)

# Once libvirt's job has begun, that keeps the grants still for as long as it takes.
MOVE_S = 600
_SETTLE_S = 5.0
_POLL_S = 0.05


@dataclass(frozen=True)
class Claim:
    ram_mb: int
    spec: Spec | None

    @property
    def promise(self) -> Promise:
        return Promise(self.ram_mb, self.spec.min_mb if self.spec else None)


class Places:
    def __init__(self, books: Books, operations: Operations, windows: Windows) -> None:
        self._books = books
        self._operations = operations
        self._windows = windows

    @asynccontextmanager
    async def held(self, guest: Guest, claim: Claim, resident: bool) -> AsyncIterator[None]:
        """A `resident` has been promised its place already, and is never refused."""
        with at_work_on(guest):
            await self._books.complete.wait()
            async with self._books.admissions:
                if not resident:
                    self._check(guest, claim)
                guest.holds.append(claim.promise)
            try:
                yield
            finally:
                guest.holds.remove(claim.promise)
                guest.reservation = None

    async def check_arrival(self, guest: Guest, claim: Claim) -> None:
        """Refuse a live migration that could not succeed. Nothing is set aside."""
        with at_work_on(guest):
            await self._books.complete.wait()
            self._check(guest, claim)
            if spec := claim.spec:
                charge_mb = spec.min_mb + self._books.settings.overhead_mb
                self._operations.room.check_possible(guest, charge_mb)

    async def reserve(
        self, guest: Guest, claim: Claim, for_s: int, *, arriving: bool, resident: bool
    ) -> None:
        """Keep a place for a while. A guest that is `arriving` alive gets its RAM as well."""
        with at_work_on(guest):
            await self._books.complete.wait()
            async with self._books.admissions:
                if not resident:
                    self._check(guest, claim)
                guest.reservation = Reservation(claim.promise, time.monotonic() + for_s)
            if arriving:
                try:
                    await self._operations.room.make_for_arrival(guest, claim.ram_mb)
                except BaseException:
                    guest.reservation = None
                    raise

    async def send(self, guest: Guest) -> tuple[str, int]:
        """Freeze a guest that is to leave. Returns its XML and its grants."""
        async with self._operations.frozen(guest):
            xml = await guest.ask(guest.handle.xml)
            await guest.change(guest.account.begin_move, _move_deadline())
            return xml, self._operations.chunks_in_use(guest)

    async def receive(self, guest: Guest, domain: Domain, held: int) -> None:
        """Admit a guest that is to arrive, and make room for it and its grants.

        One that has lost its spec may still bring a window, or burst.
        """
        if domain.problem:
            raise InvalidError(domain.problem)
        if guest.run:
            raise InvalidError(f"{domain.name!r} runs here already: destroy that copy first")
        if held >> (domain.window_mb // chunks.CHUNK_MB):
            raise InvalidError(f"{domain.name!r} is said to hold chunks outside its window")
        # QEMU's user may have other numbers here.
        domain = replace(domain, owner=None)
        async with self.held(guest, Claim(domain.ram_mb, domain.spec), resident=False):
            try:
                await self._windows.provide(guest, domain)
                await guest.change(guest.account.begin_move, _move_deadline(), held)
                await self._operations.prepare_arrival(guest, domain)
            except BaseException:
                await guest.change(guest.account.end_move)
                raise
        LOG.info("%r is to arrive with %d chunks", domain.name, held.bit_count())

    async def release(self, guest: Guest) -> None:
        """End its reservation or its move. Returns once the books show what became of it."""
        with at_work_on(guest):
            guest.reservation = None
            await guest.change(guest.account.end_move)
        deadline = time.monotonic() + _SETTLE_S
        while self._books.guests.get(guest.uuid) is guest and time.monotonic() < deadline:
            if guest.busy or guest.settled == guest.generation:
                return
            await asyncio.sleep(_POLL_S)

    def _check(self, guest: Guest, claim: Claim) -> None:
        if self._books.settings.observes and not claim.spec:
            return
        try:
            self._books.check_open()
            for brick, reason in self._books.missing_bricks().items():
                if claim.spec and brick in claim.spec.bricks:
                    raise NoRoomError(f"there is no {brick} brick here, as {reason}")
            self._books.check(guest, claim.promise)
            charge_mb = claim.ram_mb + self._books.settings.overhead_mb
            self._operations.room.check_pause(guest, charge_mb)
        except NoRoomError as error:
            LOG.warning("%r is not admitted: %s", guest.name, error)
            self._books.events.add(guest, "spec", f"is not admitted: {error}")
            raise


def _move_deadline() -> int:
    return int(time.time()) + MOVE_S
