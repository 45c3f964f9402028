# SPDX-License-Identifier: Apache-2.0
"""Which guests there are: libvirt's events, and a watcher for each guest."""

import asyncio
import logging
import time
from contextlib import suppress

from memlego_plugin.core import commitments
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.log_once import LogOnce
from memlego_plugin.core.loops.sweeper import Sweeper
from memlego_plugin.core.loops.watcher import Watcher
from memlego_plugin.core.sampler import Sampler
from memlego_plugin.core.state import HostState
from memlego_plugin.core.tasks import Tasks, wait_for
from memlego_plugin.errors import MemLegoError
from memlego_plugin.host.libvirt.connections import Connections
from memlego_plugin.host.libvirt.events import Event, EventFeed
from memlego_plugin.host.libvirt.hypervisor import DomainHandle, Qemu
from memlego_plugin.policy import admission

LOG = logging.getLogger(__name__)

# How long a domain that libvirt has locked may hold up the first decisions.
_INVENTORY_S = 5.0


class Inventory:
    def __init__(self, host: HostState, tasks: Tasks) -> None:
        self._host = host
        self._tasks = tasks
        self._connections = Connections(host.settings.libvirt_uri)
        self._listed = asyncio.Event()
        self._sweeper = Sweeper(host, self._connections)

    def start(self) -> None:
        host, from_thread = self._host, asyncio.get_running_loop().call_soon_threadsafe
        for uuid in host.pool.load(reserving=not host.settings.observes):
            self.guest(uuid)
        feed = EventFeed(
            host.settings.libvirt_uri,
            on_event=lambda *what: from_thread(self._on_event, *what),
            on_listing=lambda *what: from_thread(self._on_listing, *what),
            on_boot=lambda *what: from_thread(self._on_boot, *what),
        )
        host.reaches_libvirt = lambda: feed.connected
        feed.start()
        self._tasks.start(self._complete())
        self._tasks.start(self._sweeper.run())

    def guest(self, uuid: str) -> Guest:
        """The guest, watched from now on if it is new."""
        host = self._host
        if uuid not in host.guests:
            handle = DomainHandle(host.settings.libvirt_uri, uuid, self._connections)
            self._tasks.start(self._watch(host.add_guest(uuid, handle)))
        return host.guests[uuid]

    async def _watch(self, guest: Guest) -> None:
        host, admin = self._host, self._host.admin
        await Watcher(host, guest, self._sweeper).run()
        LOG.info("%r is gone", guest.name)
        del host.guests[guest.uuid]
        host.pool.forget(guest.uuid)
        host.note_change()
        if admin.released.pop(guest.uuid, None) or guest.uuid in admin.paused_guests:
            admin.paused_guests = [key for key in admin.paused_guests if key != guest.uuid]
            with suppress(MemLegoError):
                await host.save_admin_state()
        await guest.call_libvirt(guest.handle.close)
        guest.call_libvirt.close()
        guest.call_pool.close()

    async def _complete(self) -> None:
        await self._listed.wait()
        host, deadline = self._host, time.monotonic() + _INVENTORY_S
        while not all(g.state for g in host.guests.values()) and time.monotonic() < deadline:
            await wait_for(host.changed, deadline - time.monotonic())
        host.complete.set()
        if not host.settings.observes:
            with LogOnce(LOG, "No new guest will be admitted, as %s").trying():
                made = commitments.by_guest(host).values()
                admission.check_budget(commitments.capacity(host), [*made])

    def _on_listing(self, uuids: list[str], qemu: Qemu) -> None:
        self._host.qemu = qemu
        for uuid in uuids:
            self.guest(uuid).invalidate()
        self._listed.set()

    def _on_boot(self, uuid: str, run_id: int) -> None:
        self.guest(uuid).booted_id = run_id

    def _on_event(self, uuid: str, event: Event) -> None:
        guest = self.guest(uuid)
        if event is Event.RESIZED:
            guest.wake.set()
            return
        if event is Event.REBOOTED and guest.run:
            self._host.events.add(guest, "state", "reboots")
            guest.run.sampler, guest.run.history = Sampler(time.monotonic()), None
            for brick in guest.bricks.values():
                brick.on_reboot()
        guest.invalidate()
