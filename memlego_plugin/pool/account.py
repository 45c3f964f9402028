# SPDX-License-Identifier: Apache-2.0
"""One guest's part of the pool: its ledger entry and its window, kept in step.

Whatever step a crash interrupts, every chunk that the guest was told of is in the ledger: a grant
is backed, then written, and only then told. Grants are accounting, and limit no touch.

A QEMU may load an image whose guest holds other chunks. So whoever calls a method that punches
must know that no QEMU has the window, or that its guest has said what it holds.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from memlego_plugin import chunks
from memlego_plugin.pool.ledger import Entry, Ledger
from memlego_plugin.pool.window import Window

LOG = logging.getLogger(__name__)


class Account:
    """Methods that change it may block, and are safe to call from any thread.

    What is promised to somebody fails if the ledger cannot be written. What has happened already
    is taken in all the same, since a new agent finds that out again.
    """

    def __init__(
        self,
        entry: Entry,
        window: Window,
        ledger: Ledger,
        reserve: Callable[["Account", int], None],
    ) -> None:
        self.entry = entry
        self.window = window
        self.promised = 0
        """How many chunks it may come to have backed. The pool sets it for a grant."""
        self.hotplug_promised_mb = 0
        """The pool sets it ahead of the ledger."""
        self._ledger = ledger
        self._reserve = reserve
        self._lock = threading.RLock()
        self._is_written = True

    def charged_chunks(self) -> int:
        """Of its window. Never blocks."""
        return max(self.promised, self.entry.held.bit_count())

    def excess_chunks(self) -> int:
        """What its window takes beyond that. Never blocks."""
        try:
            return max(0, self.window.backed_count() - self.charged_chunks())
        except OSError:
            return 0

    @property
    def hotplug_mb(self) -> int:
        return max(self.hotplug_promised_mb, self.entry.burst_mb)

    def record_hotplug(self, size_mb: int) -> None:
        """Before the guest is offered it."""
        with self._lock:
            self._write(replace(self.entry, burst_mb=size_mb))

    def note_hotplug(self, size_mb: int) -> None:
        """What it has already."""
        with self._lock:
            self._note(replace(self.entry, burst_mb=size_mb))

    def recover(self) -> None:
        """Make the window again if it is gone, and the entry if that was."""
        with self._lock:
            if self.entry.window_mb:
                self.window.create(self.entry.window_mb, self.entry.owner)
                self._is_written = False
                self._note(self.entry)

    def describe(self, name: str, admitted: tuple[int, int] | None) -> None:
        """Writes even what is unchanged, so that a new spec fails before anything else is done."""
        with self._lock:
            entry = replace(self.entry, name=name, admitted=admitted)
            self._ledger.write(entry)
            self.entry, self._is_written = entry, True

    def note_admission(self, name: str, admitted: tuple[int, int] | None) -> None:
        """Of a spec that the domain has already."""
        with self._lock:
            self._note(replace(self.entry, name=name, admitted=admitted))

    def provide_window(self, size_mb: int, owner: tuple[int, int]) -> None:
        """No QEMU may be using a window of another size: its chunks are dropped."""
        with self._lock:
            held = self.entry.held
            if size_mb != self.entry.window_mb:
                self.window.remove()
                held = 0
            self._note(replace(self.entry, window_mb=size_mb, owner=owner).holding(held))
            if size_mb:
                self.window.create(size_mb, owner)

    def relocate(self, window: Window) -> None:
        """Use another file from now on. No QEMU may have the old one."""
        with self._lock:
            if window.path != self.window.path:
                self.window.remove()
                self.window = window

    def grant(self, count: int, below: int | None = None) -> int:
        """Back up to `count` more chunks for swap, and return the set."""
        limit = self.entry.window_chunks if below is None else below
        return self._grant(count, lambda unheld, n: chunks.lowest(unheld & chunks.first(limit), n))

    def grant_revocable(self, count: int) -> int:
        """Returns by how many chunks. They come right before those that it has."""

        def choose(unheld: int, most: int) -> int:
            end = self.entry.window_chunks - self.entry.cache_chunks
            return chunks.last(min(most, chunks.count_last(unheld, end)), end)

        return self._grant(count, choose, for_cache=True).bit_count()

    def map_ahead(self, qemu: int, address: int, granted: int) -> None:
        """Take the faults of those chunks that it still holds, so that no vCPU has to."""
        with self._lock, suppress(OSError):
            self.window.map_into(qemu, address, granted & self.entry.held)

    def revoke(self, kept: int) -> int:
        """Unasked, so only on memlegofs. Returns how many chunks that has freed."""
        with self._lock:
            entry = self.entry
            if (count := entry.cache_chunks - kept) <= 0 or self.window.fills_when_read:
                return 0
            self.keep(~chunks.last(count, entry.window_chunks - kept))
            return count

    def forget_revocable(self) -> None:
        """Another QEMU's guest may have swap in those chunks, so none is to be taken unasked."""
        with self._lock:
            self._note(replace(self.entry, cache_chunks=0))

    def _grant(self, count: int, choose: Callable[[int, int], int], for_cache: bool = False) -> int:
        with self._lock:
            held = self.entry.held
            self._reserve(self, min(held.bit_count() + count, self.entry.window_chunks))
            try:
                unheld = chunks.first(self.entry.window_chunks) & ~held
                new = choose(unheld, max(0, self.promised - held.bit_count()))
                if new:
                    self._back_and_record(new, for_cache)
                return new
            finally:
                self._reserve(self, 0)

    def keep(self, claimed: int) -> None:
        """Take back every chunk that is not in `claimed`."""
        with self._lock:
            self.adopt(self.entry.held & claimed)

    def adopt(self, claimed: int) -> None:
        """Make `claimed` its grants, and punch out all else."""
        with self._lock:
            if self.entry.window_mb:
                self.window.punch_all_but(claimed)
                self._note(self.entry.holding(claimed))

    def trim(self) -> None:
        """Punch out whatever has been touched outside its grants."""
        self.keep(~0)

    def begin_move(self, until: int, held: int | None = None) -> None:
        """For a migration. Its destination is told the grants in `held`."""
        with self._lock:
            held = self.entry.held if held is None else held
            self._write(replace(self.entry, moving_until=until).holding(held))

    def end_move(self, at: int = 0) -> None:
        """With a time, only the wait for the migration ends, as that has begun."""
        with self._lock:
            self._note(replace(self.entry, moving_until=at))

    def remove(self) -> None:
        with self._lock:
            self.window.remove()
            self.entry, self.hotplug_promised_mb = Entry(self.entry.uuid), 0
            try:
                self._ledger.remove(self.entry.uuid)
            except OSError as error:
                LOG.warning("The ledger entry of %s stays: %s", self.entry.uuid, error)

    def _back_and_record(self, new: int, for_cache: bool) -> None:
        held, cached = self.entry.held, self.entry.cache_chunks + new.bit_count() * for_cache
        try:
            self.window.back(new)
            self.window.mark(new)
            self._write(replace(self.entry, held=held | new, cache_chunks=cached), is_grant=True)
        except OSError:
            self.window.punch_all_but(held)
            raise

    def _write(self, entry: Entry, is_grant: bool = False) -> None:
        if entry != self.entry:
            self._ledger.write(entry, is_grant)
            self.entry, self._is_written = entry, True

    def _note(self, entry: Entry) -> None:
        if entry == self.entry and self._is_written:
            return
        self.entry = entry
        try:
            self._ledger.write(entry)
        except OSError as error:
            if self._is_written:
                LOG.warning("The ledger entry of %s is out of date: %s", entry.uuid, error)
            self._is_written = False
        else:
            self._is_written = True
