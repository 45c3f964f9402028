# SPDX-License-Identifier: Apache-2.0
"""Keeping a guest's commitment, for callers that define, undefine and move domains.

A domain's XML holds its commitment only while it is defined here. Before that, and
between an undefine and the next define, a hold or a reservation does.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from memlego_plugin import chunks
from memlego_plugin.core import commitments, windows
from memlego_plugin.core.guest import Guest, Reservation
from memlego_plugin.core.operations.lifecycle import Lifecycle, chunks_in_use, operation, quiesced
from memlego_plugin.core.state import HostState
from memlego_plugin.errors import InvalidError, NoRoomError
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.policy.admission import Commitment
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
    def commitment(self) -> Commitment:
        return Commitment(self.ram_mb, self.spec.min_mb if self.spec else None)


class Reservations:
    def __init__(self, host: HostState, lifecycle: Lifecycle) -> None:
        self._host = host
        self._lifecycle = lifecycle

    @asynccontextmanager
    async def held(self, guest: Guest, claim: Claim, resident: bool) -> AsyncIterator[None]:
        """A `resident` has been admitted already, and is never refused."""
        with operation(guest):
            await self._host.complete.wait()
            async with self._host.admissions:
                if not resident:
                    self._check(guest, claim)
                guest.holds.append(claim.commitment)
            try:
                yield
            finally:
                guest.holds.remove(claim.commitment)
                guest.reservation = None

    async def check_arrival(self, guest: Guest, claim: Claim) -> None:
        """Refuse a live migration that could not succeed. Nothing is set aside."""
        with operation(guest):
            await self._host.complete.wait()
            self._check(guest, claim)
            if spec := claim.spec:
                charge_mb = spec.min_mb + self._host.settings.overhead_mb
                self._lifecycle.starts.check_possible(guest, charge_mb)

    async def reserve(
        self, guest: Guest, claim: Claim, for_s: int, *, arriving: bool, resident: bool
    ) -> None:
        """Keep its commitment for a while. One that is `arriving` alive gets its RAM as well."""
        with operation(guest):
            await self._host.complete.wait()
            async with self._host.admissions:
                if not resident:
                    self._check(guest, claim)
                for_s += self._host.settings.room_timeout_s(claim.ram_mb) * arriving
                guest.reservation = Reservation(claim.commitment, time.monotonic() + for_s)
            if arriving:
                try:
                    starts = self._lifecycle.starts
                    size_mb = starts.load_mb(guest, claim.ram_mb, claim.spec)
                    await starts.make_for_arrival(guest, size_mb)
                except BaseException:
                    guest.reservation = None
                    raise

    async def send(self, guest: Guest) -> tuple[str, int]:
        """Freeze a guest that is to leave. Returns its XML and its grants."""
        async with quiesced(guest):
            xml = await guest.call_libvirt(guest.handle.xml)
            await guest.call_pool(guest.account.begin_move, self._move_deadline(guest.domain))
            return xml, await chunks_in_use(guest)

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
        async with self.held(guest, Claim(domain.budgeted_mb, domain.spec), resident=False):
            try:
                await windows.provide(self._host, guest, domain)
                await guest.call_pool(guest.account.begin_move, self._move_deadline(domain), held)
                await self._lifecycle.prepare_arrival(guest, domain)
            except BaseException:
                await guest.call_pool(guest.account.end_move)
                raise
        LOG.info("%r is to arrive with %d chunks", domain.name, held.bit_count())

    async def release(self, guest: Guest) -> None:
        """End its reservation or its move. Returns once the accounts show what became of it."""
        with operation(guest):
            guest.reservation = None
            await guest.call_pool(guest.account.end_move)
        deadline = time.monotonic() + _SETTLE_S
        while self._host.guests.get(guest.uuid) is guest and time.monotonic() < deadline:
            if guest.busy or guest.settled == guest.generation:
                return
            await asyncio.sleep(_POLL_S)

    def _check(self, guest: Guest, claim: Claim) -> None:
        if self._host.settings.observes and not claim.spec:
            return
        try:
            self._host.check_open()
            for brick, reason in self._host.missing_bricks().items():
                if claim.spec and brick in claim.spec.bricks:
                    raise NoRoomError(f"there is no {brick} brick here, as {reason}")
            commitments.check(self._host, guest, claim.commitment)
            charge_mb = claim.ram_mb + self._host.settings.overhead_mb
            self._lifecycle.starts.check_pause(guest, charge_mb)
        except NoRoomError as error:
            commitments.note_refusal(self._host, guest, error)
            raise

    def _move_deadline(self, domain: Domain | None) -> int:
        """A large guest may wait longer for its room than `MOVE_S` allows for."""
        timeout_s = self._host.settings.room_timeout_s
        return int(time.time()) + MOVE_S + timeout_s(domain.ram_mb if domain else 0) - timeout_s(0)
