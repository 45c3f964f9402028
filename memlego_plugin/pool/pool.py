# SPDX-License-Identifier: Apache-2.0
"""The pool: every guest's account, and the sum that they must stay within."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.pool import reserve
from memlego_plugin.pool.account import Account
from memlego_plugin.pool.ledger import Entry, Ledger, is_uuid
from memlego_plugin.pool.reserve import Reserve, ReservedWindow
from memlego_plugin.pool.window import Window

LOG = logging.getLogger(__name__)


class Pool:
    def __init__(
        self, size_mb: int, directory: Path, ledger: Ledger, link_for: Callable[[str], Path]
    ) -> None:
        """`link_for` gives the path at which a guest's QEMU looks for its window."""
        self.size_chunks = size_mb // CHUNK_MB
        self.is_set_aside = True
        """Otherwise it takes memory only for what is granted."""
        self.idle_chunks: int | None = None
        """How many more the budget can then spare for what can be revoked. It may be negative."""
        self.region_chunks = 0
        """What trust groups hold."""
        self.awaited_chunks = 0
        """What more they are waiting for."""
        self.reserve: Reserve | None = None
        """Set by `load`, where the host module is loaded."""
        self.promised_elsewhere = threading.Event()
        """Set when burst or a region is promised memory that the reserve may still hold."""
        self._directory = directory
        self._ledger = ledger
        self._link_for = link_for
        self._accounts: dict[str, Account] = {}
        self._lock = threading.RLock()

    def load(self, reserving: bool = True) -> dict[str, Account]:
        """Take up what an earlier agent left, and return its accounts by UUID."""
        self._directory.mkdir(mode=0o711, parents=True, exist_ok=True)
        entries, homes = self._ledger.read(), list(self._directory.iterdir())
        if reserve.is_loaded() and (reserving or (self._directory / reserve.DIRECTORY).is_mount()):
            self.reserve = Reserve(self._directory / reserve.DIRECTORY)
            homes += self.reserve.mount.iterdir()
        for mount in homes:
            window = self._window(mount.name)
            if is_uuid(mount.name) and mount.name not in entries and window.exists():
                LOG.warning("Rebuilding the ledger entry of %s from its window", mount.name)
                file = window.path.stat()
                entries[mount.name] = Entry(
                    mount.name,
                    window_mb=window.size_mb(),
                    owner=(file.st_uid, file.st_gid),
                    held=window.backed(),
                )
        for entry in entries.values():
            try:
                self.open(entry).recover()
            except OSError as error:
                LOG.error("Cannot recover the window of %s: %s", entry.uuid, error)
        return dict(self._accounts)

    def open(self, entry: Entry) -> Account:
        """The guest's account, begun from `entry` if it has none. Nothing is stored yet."""
        with self._lock:
            if entry.uuid not in self._accounts:
                window = self._window(entry.uuid)
                self._accounts[entry.uuid] = Account(entry, window, self._ledger, self._reserve)
            return self._accounts[entry.uuid]

    def forget(self, uuid: str) -> None:
        with self._lock:
            del self._accounts[uuid]

    @property
    def back_end(self) -> str:
        """That of new windows."""
        return (ReservedWindow if self._usable_reserve else Window).back_end

    def relocate(self, account: Account) -> None:
        """Have its window made where new ones are. No QEMU may be using it."""
        account.relocate(self._new_window(account.entry.uuid))

    def fit_reserve(self) -> None:
        """Make it hold all of the pool but what burst, regions and windows on tmpfs do."""
        while self.reserve and self.reserve.step_towards(self._spare_chunks()):
            pass

    def charged_chunks(self) -> int:
        with self._lock:
            return self.region_chunks + sum(
                account.charged_chunks() - (-account.hotplug_mb // CHUNK_MB)
                for account in self._accounts.values()
            )

    def promise_hotplug(self, account: Account, size_mb: int) -> int:
        """Returns how much of `size_mb` the account may come to have plugged."""
        with self._lock:
            if size_mb > account.hotplug_mb:
                free_mb = max(0, self.size_chunks - self.charged_chunks()) * CHUNK_MB
                size_mb = min(size_mb, account.hotplug_mb + free_mb)
                self.promised_elsewhere.set()
            account.hotplug_promised_mb = size_mb
            return size_mb

    def promise_region(self, size_mb: int) -> bool:
        with self._lock:
            fits = self.charged_chunks() + size_mb // CHUNK_MB <= self.size_chunks
            self.region_chunks += fits * size_mb // CHUNK_MB
            self.promised_elsewhere.set()
            return fits

    @property
    def _usable_reserve(self) -> Reserve | None:
        return self.reserve if self.reserve and reserve.keeps_every_write() else None

    def _spare_chunks(self) -> int:
        """What the reserve is to hold for grants that are under way, and for those to come."""
        with self._lock:
            under_way = sum(
                account.charged_chunks() - account.entry.held.bit_count()
                for account in self._accounts.values()
                if not account.window.fills_when_read
            )
            unused = max(0, self.size_chunks - self.charged_chunks())
            return under_way + unused * bool(self._usable_reserve and self.is_set_aside)

    def _reserve(self, account: Account, count: int) -> None:
        """Promise the account `count` chunks in all, or as many as there are."""
        with self._lock:
            account.promised = 0
            if count:
                others = self.charged_chunks() - account.charged_chunks()
                account.promised = max(0, min(count, self.size_chunks - others))

    def _window(self, uuid: str) -> Window:
        """One that exists stays where its QEMU has it."""
        link = self._link_for(uuid)
        places = [Window(self._directory / uuid, link)]
        places += [ReservedWindow(self.reserve, uuid, link)] if self.reserve else []
        return next((window for window in places if window.exists()), self._new_window(uuid))

    def _new_window(self, uuid: str) -> Window:
        link = self._link_for(uuid)
        if reserve := self._usable_reserve:
            return ReservedWindow(reserve, uuid, link)
        return Window(self._directory / uuid, link)
