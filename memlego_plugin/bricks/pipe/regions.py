# SPDX-License-Identifier: Apache-2.0
"""The host's regions, and what they take from the pool.

The domains' XML and the doorbell server know all of it, so the agent stores nothing.
"""

import asyncio

from memlego_plugin.bricks.pipe.doorbell_client import DoorbellClient, Membership
from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.core import inactive, windows
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.state import HostState
from memlego_plugin.core.tasks import Worker
from memlego_plugin.errors import NoRoomError
from memlego_plugin.spec.group import Group


class Regions:
    def __init__(self, host: HostState) -> None:
        self._host = host
        self._server = DoorbellClient(host.settings.doorbell_dir)
        self._call = Worker("doorbell")
        self._offers = asyncio.Lock()
        self.memberships: dict[str, Membership] = {}
        """As the server has them, taken or only offered."""
        self.waiting: set[str] = set()
        """The guests whose groups the pool has no room for."""
        self.changed = asyncio.Event()

    def unavailable(self) -> str | None:
        reason, settings = inactive.no_shared_memory(self._host), self._host.settings
        if not reason and settings.pool_mb < settings.group_mb:
            return "the pool is smaller than [pool] group_mb: raise size_mb"
        return reason

    async def check_server(self) -> None:
        guests = self._host.guests
        async with self._offers:
            taken = await self._call(self._server.taken)
            for uuid in self.memberships.keys() - taken:
                del self.memberships[uuid]
                if guest := guests.get(uuid):
                    guest.invalidate()
            for uuid in taken - self.memberships.keys():
                if membership := await self._call(self._server.find, uuid):
                    self.memberships[uuid] = membership
            # An earlier agent may have died between its offer and the plugging.
            for uuid in taken if self._host.up_to_date else ():
                guest = guests.get(uuid)
                if not guest or (guest.state and not guest.run and not guest.busy):
                    await self._withdraw(uuid)

    async def offer(self, guest: Guest, group: Group, qemu_pid: int) -> Membership:
        assert guest.domain
        size_mb, owner = self._host.settings.group_mb, windows.owner(self._host, guest.domain)
        await self.check_server()
        async with self._offers:
            self._charge()
            is_first = all(each.group != group for each in self.memberships.values())
            if is_first and not self._host.pool.promise_region(size_mb):
                self.waiting.add(guest.uuid)
                raise NoRoomError(
                    f"the pool has no room for a region of {size_mb} MiB: "
                    "if that lasts, raise [pool] size_mb"
                )
            self.waiting.discard(guest.uuid)
            made = await self._call(self._server.offer, guest.uuid, group, size_mb, qemu_pid, owner)
            self.memberships[guest.uuid] = made
            return made

    async def withdraw(self, uuid: str) -> None:
        if uuid in self.memberships:
            async with self._offers:
                await self._withdraw(uuid)

    async def _withdraw(self, uuid: str) -> None:
        await self._call(self._server.withdraw, uuid)
        self.memberships.pop(uuid, None)
        self.changed.set()

    def charge_unless_offering(self) -> None:
        if not self._offers.locked():
            self._charge()

    def _charge(self) -> None:
        guests, pool = self._host.guests, self._host.pool
        regions = {each.device for each in self.memberships.values()}
        regions |= {g.domain.region for g in guests.values() if g.domain and g.domain.region}
        pool.region_chunks = sum(region.size_mb for region in regions) // CHUNK_MB
        self.waiting = {key for key in self.waiting if key in guests and guests[key].run}
        # Swap and burst make way for one at a time, and only if that can be enough.
        wanted = self._host.settings.group_mb // CHUNK_MB * bool(self.waiting)
        pool.awaited_chunks = wanted * (pool.region_chunks + wanted <= pool.size_chunks)
