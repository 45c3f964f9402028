# SPDX-License-Identifier: Apache-2.0
"""Trust groups: whose QEMU has which region, and who is told of whom.

The domains' XML and the doorbell server know all of it, so the agent stores nothing.
"""

import asyncio
import logging
import time
from collections import defaultdict
from contextlib import suppress

from memlego_plugin.bricks.pipe.doorbell_client import Seat, Seats
from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.errors import MemLegoError, NoRoomError, UnavailableError
from memlego_plugin.host.channel.protocol import MAX_LINKS, Link, PipeStatus, Roster
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.host.libvirt.region_xml import Device
from memlego_plugin.service.books import Books
from memlego_plugin.service.complaints import Complaint
from memlego_plugin.service.guest import Guest, Run, Worker, wait_for
from memlego_plugin.service.membership import Membership
from memlego_plugin.spec.group import Group

LOG = logging.getLogger(__name__)
AUDIT = logging.getLogger("memlego.audit")

RELEASE_S = 20.0
# QEMU takes no second request to unplug a device for five seconds.
_ASK_AGAIN_S = 5.5
_FULL_RETRY_S = 1.0
_FAILED_RETRY_S = 10.0
_CHECK_S = 2.0
_POLL_S = 0.1


class Groups:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._server = Seats(books.settings.doorbell_dir)
        self._call = Worker("doorbell")
        self._seats: dict[str, Seat] = {}
        """As the server has them, taken or only offered."""
        self._offers = asyncio.Lock()
        self._awaited: dict[str, Group] = {}
        self._changed = asyncio.Event()

    async def run(self) -> None:
        complaint = Complaint(LOG, "Trust groups stay as they are: %s", logging.WARNING)
        while True:
            with complaint.trying():
                await self._check_server()
            self._update()
            await asyncio.sleep(_POLL_S * (self._books.stretch - 1))
            await wait_for(self._changed, _CHECK_S * self._books.stretch)

    async def follow(self, guest: Guest, news: bool) -> None:
        """Take one step towards what the guest's spec asks for. For its watcher."""
        run, domain = guest.run, guest.domain
        if news:
            self._changed.set()
        if not run or not domain or guest.stale or guest.plugging.locked():
            return
        async with guest.plugging:
            if domain.region:
                await self._keep_or_unplug(guest, run, domain.region)
            else:
                await self._note_leaving(guest, run)
                await self._plug_if_ready(guest, run)

    async def vacate(self, guest: Guest) -> None:
        """Take the region out of a guest that is held busy, so that it can be saved or moved."""
        deadline = time.monotonic() + RELEASE_S
        async with guest.plugging:
            while device := domain_xml.parse(await guest.ask(guest.handle.xml)).region:
                is_paused = (await guest.ask(guest.handle.presence)).state is State.PAUSED
                if is_paused or time.monotonic() > deadline:
                    why = (
                        "it is paused: let it run first"
                        if is_paused
                        else f"it has ignored that for {RELEASE_S:.0f} s: see whether it hangs"
                    )
                    _audit(guest, f"does not give up region {device.region}, as {why}")
                    raise UnavailableError(
                        f"{guest.name!r} must give up its trust group's region for this, but {why}"
                    )
                if guest.run:
                    await self._ask_to_unplug(guest, guest.run, device)
                await asyncio.sleep(_POLL_S)
            if guest.run:
                await self._note_leaving(guest, guest.run)

    def note_end(self, guest: Guest, run: Run) -> None:
        """Its QEMU has gone."""
        if seat := run.membership.seat:
            _audit(guest, f"leaves trust group {seat.group}, as it has stopped")
            run.membership.seat = None
            self._changed.set()

    async def _check_server(self) -> None:
        async with self._offers:
            taken = await self._call(self._server.taken)
            for uuid in self._seats.keys() - taken:
                del self._seats[uuid]
                if guest := self._books.guests.get(uuid):
                    guest.look_again()
            for uuid in taken - self._seats.keys():
                if seat := await self._call(self._server.find, uuid):
                    self._seats[uuid] = seat
            # An earlier agent may have died between its offer and the plugging.
            for uuid in taken if self._books.up_to_date else ():
                guest = self._books.guests.get(uuid)
                if not guest or (guest.state and not guest.run and not guest.busy):
                    await self._withdraw(uuid)

    async def _withdraw(self, uuid: str) -> None:
        await self._call(self._server.withdraw, uuid)
        self._seats.pop(uuid, None)
        self._changed.set()

    async def _keep_or_unplug(self, guest: Guest, run: Run, device: Device) -> None:
        membership = run.membership
        membership.has_stale_watches = True
        if guest.uuid not in self._seats:
            await self._check_server()
        seat = self._seats.get(guest.uuid)
        if seat and seat.device == device and not membership.seat:
            membership.seat = seat
            self._changed.set()
        if guest.awaits_admission:
            return
        # Nobody could join a region whose server has died, so its members move to a new one.
        if seat and seat.device == device and seat.group == _wanted(guest):
            membership.owed_since = None
        elif guest.state is State.RUNNING and not run.in_job:
            await self._ask_to_unplug(guest, run, device)

    async def _ask_to_unplug(self, guest: Guest, run: Run, device: Device) -> None:
        membership, now = run.membership, time.monotonic()
        if membership.owed_since is None or now >= membership.not_before:
            membership.owed_since = membership.owed_since or now
            membership.not_before = now + _ASK_AGAIN_S
            # It may have gone just now, or have been asked for already.
            with suppress(MemLegoError):
                await guest.ask(guest.handle.ask_to_unplug, device.alias)

    async def _note_leaving(self, guest: Guest, run: Run) -> None:
        """Its QEMU has no region."""
        membership = run.membership
        if seat := membership.seat:
            _audit(guest, f"leaves trust group {seat.group}")
            membership.seat, membership.not_before = None, 0.0
            self._changed.set()
        membership.owed_since = None
        if guest.uuid in self._seats:
            async with self._offers:
                await self._withdraw(guest.uuid)
        if membership.has_stale_watches and not run.in_job:
            # The next plugging tries again, and says why it cannot.
            membership.has_stale_watches = None
            with suppress(MemLegoError):
                await _clear_stale_watches(guest, membership)

    async def _plug_if_ready(self, guest: Guest, run: Run) -> None:
        membership, group, now = run.membership, _wanted(guest), time.monotonic()
        said = membership.pipes(now)
        # A guest that cannot use the region might not know how to give it up either.
        is_ready = said and said.status is PipeStatus.READY and guest.state is State.RUNNING
        if not group or not is_ready or "pipe" in self._books.missing_bricks():
            self._awaited.pop(guest.uuid, None)
            membership.refusal = None
            return
        if guest.busy or run.in_job or now < membership.not_before or not run.pid:
            return
        if not self._books.complete.is_set():
            return
        try:
            await _clear_stale_watches(guest, membership)
            seat = await self._plug(guest, group, run.pid)
        except (MemLegoError, OSError) as error:
            if str(error) != membership.refusal:
                _audit(guest, f"is refused trust group {group}: {error}")
            membership.refusal = str(error)
            is_full = isinstance(error, NoRoomError)
            membership.not_before = now + (_FULL_RETRY_S if is_full else _FAILED_RETRY_S)
        else:
            _audit(guest, f"joins trust group {group} in region {seat.device.region}")
            membership.seat, membership.refusal = seat, None
            membership.has_stale_watches = True
        finally:
            guest.look_again()
            self._changed.set()

    async def _plug(self, guest: Guest, group: Group, qemu_pid: int) -> Seat:
        books, size_mb = self._books, self._books.settings.group_mb
        assert guest.domain
        owner = guest.domain.owner or books.qemu.owner
        await self._check_server()
        async with self._offers:
            self._charge()
            is_first = all(seat.group != group for seat in self._seats.values())
            if is_first and not books.pool.promise_region(size_mb):
                self._awaited[guest.uuid] = group
                raise NoRoomError(
                    f"the pool has no room for a region of {size_mb} MiB: "
                    "if that lasts, raise [pool] size_mb"
                )
            self._awaited.pop(guest.uuid, None)
            seat = await self._call(self._server.offer, guest.uuid, group, size_mb, qemu_pid, owner)
            self._seats[guest.uuid] = seat
        await guest.ask(guest.handle.plug, seat.device.xml(seat.path, guest.domain.region_bus))
        return seat

    def _update(self) -> None:
        if not self._offers.locked():
            self._charge()
        guests = [guest for guest in self._books.guests.values() if guest.run and guest.domain]
        members: defaultdict[Device, list[Guest]] = defaultdict(list)
        for guest in guests:
            if seat := _honoured_seat(guest):
                members[seat.device].append(guest)
        # Until each member has been looked at, a roster would leave some out.
        if any(g.region_mb and g.settled < 0 and not _honoured_seat(g) for g in guests):
            return
        for guest in guests if self._books.complete.is_set() else ():
            assert guest.run
            seat = _honoured_seat(guest)
            guest.run.membership.set_roster(_roster(guest, members[seat.device] if seat else []))

    def _charge(self) -> None:
        guests, pool = self._books.guests, self._books.pool
        regions = {seat.device for seat in self._seats.values()}
        regions |= {g.domain.region for g in guests.values() if g.domain and g.domain.region}
        pool.region_chunks = sum(region.size_mb for region in regions) // CHUNK_MB
        self._awaited = {k: v for k, v in self._awaited.items() if k in guests and guests[k].run}
        # Swap and burst make way for one at a time, and only if that can be enough.
        wanted = self._books.settings.group_mb // CHUNK_MB * bool(self._awaited)
        pool.awaited_chunks = wanted * (pool.region_chunks + wanted <= pool.size_chunks)


async def _clear_stale_watches(guest: Guest, membership: Membership) -> None:
    if membership.has_stale_watches is not False and guest.domain and guest.domain.is_emulated:
        await guest.ask(guest.handle.clear_stale_watches)
    membership.has_stale_watches = False


def _wanted(guest: Guest) -> Group | None:
    return guest.spec.member_of if guest.spec else None


def _honoured_seat(guest: Guest) -> Seat | None:
    seat = guest.run.membership.seat if guest.run else None
    return seat if seat and seat.group == _wanted(guest) else None


def _roster(guest: Guest, members: list[Guest]) -> Roster:
    domain, own = guest.domain, _honoured_seat(guest)
    if not domain or not _wanted(guest):
        return Roster()
    links = [
        Link(_address(theirs), _address(ours), seat.slot, seat.id)
        for other in sorted(members, key=lambda member: member.uuid)
        if other is not guest and other.domain and (seat := _honoured_seat(other))
        for theirs, their_network in other.domain.networks.items()
        for ours, our_network in domain.networks.items()
        if their_network == our_network
    ]
    return Roster(True, domain.window_mb, own.id if own else 0, tuple(links[:MAX_LINKS]))


def _address(mac: str) -> bytes:
    return bytes.fromhex(mac.replace(":", ""))


def _audit(guest: Guest, what: str) -> None:
    AUDIT.info("%r (%s) %s", guest.name, guest.uuid, what)
