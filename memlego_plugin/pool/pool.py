# SPDX-License-Identifier: Apache-2.0
"""The pool: every guest's account, and the sum that they must stay within."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.pool.account import Account
from memlego_plugin.pool.ledger import Entry, Ledger
from memlego_plugin.pool.window import Window

LOG = logging.getLogger(__name__)


class Pool:
    def __init__(
        self, size_mb: int, directory: Path, ledger: Ledger, link_for: Callable[[str], Path]
    ) -> None:
        """`link_for` gives the path at which a guest's QEMU looks for its window."""
        self.size_chunks = size_mb // CHUNK_MB
        self.region_chunks = 0
        """What trust groups hold."""
        self.awaited_chunks = 0
        """What more they are waiting for."""
        self._directory = directory
        self._ledger = ledger
        self._link_for = link_for
        self._accounts: dict[str, Account] = {}
        self._lock = threading.RLock()

    def load(self) -> dict[str, Account]:
        """Take up what an earlier agent left, and return its accounts by UUID."""
        self._directory.mkdir(mode=0o711, parents=True, exist_ok=True)
        entries = self._ledger.read()
        for mount in self._directory.iterdir():
            window = self._window(mount.name)
            if mount.name not in entries and window.exists():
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

    def charged_chunks(self) -> int:
        with self._lock:
            return self.region_chunks + sum(
                account.charged_chunks() - (-account.burst_mb // CHUNK_MB)
                for account in self._accounts.values()
            )

    def promise_burst(self, account: Account, size_mb: int) -> int:
        """Returns how much of `size_mb` the account may come to have plugged."""
        with self._lock:
            if size_mb > account.burst_mb:
                free_mb = max(0, self.size_chunks - self.charged_chunks()) * CHUNK_MB
                size_mb = min(size_mb, account.burst_mb + free_mb)
            account.burst_promised_mb = size_mb
            return size_mb

    def promise_region(self, size_mb: int) -> bool:
        with self._lock:
            fits = self.charged_chunks() + size_mb // CHUNK_MB <= self.size_chunks
            self.region_chunks += fits * size_mb // CHUNK_MB
            return fits

    def _reserve(self, account: Account, count: int) -> None:
        """Promise the account `count` chunks in all, or as many as there are."""
        with self._lock:
            account.promised = 0
            if count:
                others = self.charged_chunks() - account.charged_chunks()
                account.promised = max(0, min(count, self.size_chunks - others))

    def _window(self, uuid: str) -> Window:
        return Window(self._directory / uuid, self._link_for(uuid))
