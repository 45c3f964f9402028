# SPDX-License-Identifier: Apache-2.0
"""The agent's parts, joined up on one event loop."""

import asyncio
import logging
import queue
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from memlego_plugin.api import rpc, server
from memlego_plugin.api.notifier import Notifier
from memlego_plugin.api.peers import Peers
from memlego_plugin.conf import Settings
from memlego_plugin.errors import MemLegoError
from memlego_plugin.host.huge_pages import HugePages
from memlego_plugin.host.libvirt import hypervisor
from memlego_plugin.host.libvirt.connections import Connections
from memlego_plugin.host.libvirt.events import Event, EventFeed
from memlego_plugin.policy import admission
from memlego_plugin.pool.ledger import Entry
from memlego_plugin.pool.pool import Pool
from memlego_plugin.service import metrics, reloader, status
from memlego_plugin.service.alerts import Alerts, Notify
from memlego_plugin.service.balancer import Balancer
from memlego_plugin.service.books import Books
from memlego_plugin.service.bundles import Bundles
from memlego_plugin.service.complaints import Complaint
from memlego_plugin.service.groups import Groups
from memlego_plugin.service.guest import Guest, wait_for
from memlego_plugin.service.handlers import Handlers
from memlego_plugin.service.recorder import Recorder
from memlego_plugin.service.sampler import Sampler
from memlego_plugin.service.swap import SwapBroker
from memlego_plugin.service.trimmer import Trimmer
from memlego_plugin.service.warden import Warden
from memlego_plugin.service.watcher import Watcher
from memlego_plugin.service.windows import Windows

LOG = logging.getLogger(__name__)

# How long a domain that libvirt has locked may hold up the first decisions.
_INVENTORY_S = 5.0
_HUGE_PAGES_CHECK_S = 1.0
_RESTART_S = 1.0
_RESERVE_CHECK_S = 1.0
_METRICS_RETRY_S = 5.0
_SCRAPE_S = 10.0


async def _keep_running(loop: Callable[[], Awaitable[None]]) -> None:
    """A fault in one of the agent's loops does not take the others down."""
    while True:
        try:
            await loop()
        except Exception:
            LOG.exception("%s failed, and starts again", loop.__qualname__)
        await asyncio.sleep(_RESTART_S)


class Agent:
    def __init__(self, settings: Settings, pool: Pool, config_files: Sequence[Path]) -> None:
        self._settings = settings
        self._pool = pool
        self._connections = Connections(settings.libvirt_uri)
        self._feed = EventFeed(
            settings.libvirt_uri, self._on_event, self._on_listing, self._on_boot
        )
        self._books = Books(settings, pool, self._feed)
        self._broker = SwapBroker(pool, Bundles(settings.bundle_dir), self._books.note_change)
        self._windows = Windows(self._books)
        self._groups = Groups(self._books)
        self._listed = asyncio.Event()
        self._reloads: queue.SimpleQueue[Callable[[], Settings]] = queue.SimpleQueue()
        self._tasks = asyncio.TaskGroup()
        self._peers: Peers | None = None
        self._notify: Notify | None = None
        if settings.transport_url:
            messaging = rpc.configuration(config_files)
            self._peers = Peers(messaging, settings.host_name)
            self._notify = Notifier(messaging, settings.host_name).warn

    async def run(self, listener: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        books, balancer = self._books, Balancer(self._books, self._broker)
        handlers = Handlers(
            books, self._broker, self._windows, self._peers, self._guest, self._groups
        )
        async with self._tasks as tasks:
            books.events.add(
                None, "settings", f"the agent starts: {reloader.summary(books.settings)}"
            )
            for uuid in self._pool.load(reserving=not self._settings.observes):
                self._guest(uuid)
            if self._pool.reserve:
                threading.Thread(target=self._keep_reserve, name="reserve", daemon=True).start()
            self._feed.start()
            if self._peers:
                self._peers.start(handlers.remote())
            tasks.create_task(self._take_inventory())
            recorder = Recorder(books)
            loops = [balancer.run, Warden(books, self._broker).run, handlers.drain.run]
            loops += [Alerts(books, self._broker, balancer, self._notify).run, Trimmer(books).run]
            loops += [recorder.keep_looking, recorder.keep_writing, self._keep_huge_pages]
            for loop in loops + [self._groups.run] * (not self._settings.observes):
                tasks.create_task(_keep_running(loop))
            tasks.create_task(self._serve_metrics())
            threading.Thread(target=self._keep_reloading, name="reload", daemon=True).start()
            tasks.create_task(server.serve(listener, handlers.local()))

    def reload(self, read: Callable[[], Settings]) -> None:
        """Returns at once, and is safe in a signal's handler."""
        self._reloads.put(read)

    def _guest(self, uuid: str) -> Guest:
        """The guest, watched from now on if it is new."""
        if uuid not in self._books.guests:
            handle = hypervisor.DomainHandle(self._settings.libvirt_uri, uuid, self._connections)
            self._books.guests[uuid] = Guest(uuid, handle, self._pool.open(Entry(uuid)))
            self._tasks.create_task(self._watch(self._books.guests[uuid]))
        return self._books.guests[uuid]

    async def _watch(self, guest: Guest) -> None:
        await Watcher(guest, self._books, self._broker, self._windows, self._groups).run()
        LOG.info("%r is gone", guest.name)
        del self._books.guests[guest.uuid]
        self._pool.forget(guest.uuid)
        self._books.changed.set()
        await self._drop_orders(guest.uuid)
        await guest.ask(guest.handle.close)
        guest.ask.close()
        guest.change.close()

    async def _drop_orders(self, uuid: str) -> None:
        orders = self._books.orders
        if orders.released.pop(uuid, None) or uuid in orders.paused_guests:
            orders.paused_guests = [key for key in orders.paused_guests if key != uuid]
            with suppress(MemLegoError):
                await self._books.save_orders()

    async def _serve_metrics(self) -> None:
        async def describe() -> dict[str, Any]:
            return status.describe(self._books, self._broker)

        def fetch() -> dict[str, Any]:
            return asyncio.run_coroutine_threadsafe(describe(), self._loop).result(_SCRAPE_S)

        address, port = self._settings.metrics_address, self._settings.metrics_port
        complaint = Complaint(LOG, f"No metrics on port {port} (%s): change [metrics] port")
        while port:
            with complaint.trying():
                metrics.serve(address, port, fetch)
            self._books.health.metrics_error = complaint.error
            if not complaint.error:
                return
            await asyncio.sleep(_METRICS_RETRY_S)

    def _keep_reloading(self) -> None:
        while True:
            work = reloader.reload(self._books, self._reloads.get())
            if error := asyncio.run_coroutine_threadsafe(work, self._loop).exception():
                LOG.error("Reading the configuration failed", exc_info=error)

    async def _take_inventory(self) -> None:
        await self._listed.wait()
        deadline = time.monotonic() + _INVENTORY_S
        guests = self._books.guests.values()
        while not all(guest.state for guest in guests) and time.monotonic() < deadline:
            await wait_for(self._books.changed, deadline - time.monotonic())
        self._books.complete.set()
        if not self._settings.observes:
            with Complaint(LOG, "No new guest will be admitted, as %s").trying():
                admission.check_budget(self._books.capacity(), [*self._books.promises().values()])

    async def _keep_huge_pages(self) -> None:
        settings, huge_pages = self._settings, HugePages(self._settings.pool_dir)
        complaint = Complaint(LOG, "Cannot set khugepaged's max_ptes_none: %s", logging.WARNING)
        may_tune = settings.tunes_huge_pages and not settings.observes
        while True:
            with complaint.trying():
                if may_tune and any(guest.in_ledger for guest in self._books.guests.values()):
                    huge_pages.tune()
                else:
                    huge_pages.restore()
            await asyncio.sleep(_HUGE_PAGES_CHECK_S * self._books.stretch)

    def _keep_reserve(self) -> None:
        complaint = Complaint(LOG, "Cannot reserve the pool (%s): lower [pool] size_mb")
        while True:
            self._pool.promised_elsewhere.clear()
            with complaint.trying():
                self._pool.fit_reserve()
            self._pool.promised_elsewhere.wait(_RESERVE_CHECK_S)

    def _on_event(self, uuid: str, event: Event) -> None:
        """Runs in libvirt's thread."""
        self._loop.call_soon_threadsafe(self._take_event, uuid, event)

    def _on_boot(self, uuid: str, run_id: int) -> None:
        """Runs in libvirt's thread."""

        def note() -> None:
            self._guest(uuid).booted_id = run_id

        self._loop.call_soon_threadsafe(note)

    def _take_event(self, uuid: str, event: Event) -> None:
        guest = self._guest(uuid)
        if event is Event.RESIZED:
            guest.wake.set()
            return
        if event is Event.REBOOTED and guest.run:
            self._books.events.add(guest, "state", "reboots")
            guest.run.sampler, guest.run.history = Sampler(time.monotonic()), None
            guest.run.daemon.forget()
            guest.run.membership.forget()
            if guest.run.plug.target_mb:
                # QEMU has unplugged it all, and the new kernel might not take it as movable.
                guest.run.plug.target_mb = self._pool.promise_burst(guest.account, 0)
        guest.look_again()

    def _on_listing(self, uuids: list[str], qemu: hypervisor.Qemu) -> None:
        """Runs in the feed's thread."""
        self._books.qemu = qemu
        for uuid in uuids:
            self._loop.call_soon_threadsafe(self._take_event, uuid, Event.CHANGED)
        self._loop.call_soon_threadsafe(self._listed.set)
