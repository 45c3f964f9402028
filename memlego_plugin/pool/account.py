# SPDX-License-Identifier: Apache-2.0
"""One guest's part of the pool: its ledger entry and its window, kept in step.

Whatever step a crash interrupts, every chunk that the guest believes it holds is
backed and in the ledger: a grant is backed, then written, and only then told.

QEMU reads or writes the whole window when it saves or loads a guest, and dies if
tmpfs refuses it a page. For that time an account is frozen: its grants stand
still and its quota is the whole window. That quota is the durable record.
On memlegofs a read costs nothing, but a write outside the grants is lost.
"""

import threading
from collections.abc import Callable
from dataclasses import replace

from memlego_plugin import chunks
from memlego_plugin.pool.ledger import Entry, Ledger
from memlego_plugin.pool.window import Window


class Account:
    """Methods that change it may block, and are safe to call from any thread."""

    def __init__(
        self,
        entry: Entry,
        window: Window,
        ledger: Ledger,
        reserve: Callable[["Account", int], None],
    ) -> None:
        self.entry = entry
        self.window = window
        self.frozen = False
        self.epoch = 0
        """Counts freezes, so that a thaw decided before the last one is ignored."""
        self.promised = 0
        """How many chunks it may come to have backed. The pool sets it for a grant."""
        self.charged_whole = False
        self.burst_promised_mb = 0
        """The pool sets it ahead of the ledger."""
        self._ledger = ledger
        self._reserve = reserve
        self._lock = threading.RLock()

    def charged_chunks(self) -> int:
        """Of its window. Never blocks. An entry never holds more than was promised to it before."""
        if self.charged_whole and self.window.fills_when_touched:
            return self.entry.window_chunks
        count = max(self.promised, self.entry.held.bit_count())
        try:
            return max(count, self.window.backed_count()) if self.frozen else count
        except OSError:
            return count

    @property
    def burst_mb(self) -> int:
        return max(self.burst_promised_mb, self.entry.burst_mb)

    def record_burst(self, size_mb: int) -> None:
        with self._lock:
            self._write(replace(self.entry, burst_mb=size_mb))

    def recover(self) -> None:
        """Square the entry with the window, which may be older, newer or gone."""
        with self._lock:
            if not self.entry.window_mb:
                return
            self.window.create(self.entry.window_mb, self.entry.owner)
            self.frozen = self.window.quota() >= self.entry.window_chunks
            if not self.frozen:
                self.entry = replace(self.entry, held=self.entry.held | self.window.backed())
                self._shrink_to(self.entry.held)
            self.window.back(self.entry.held)
            self._ledger.write(self.entry)

    def describe(self, name: str, admitted: tuple[int, int] | None) -> None:
        with self._lock:
            self._write(replace(self.entry, name=name, admitted=admitted))

    def provide_window(self, size_mb: int, owner: tuple[int, int]) -> None:
        """No QEMU may be using a window of another size: its chunks are dropped."""
        with self._lock:
            held = self.entry.held
            if size_mb != self.entry.window_mb:
                self.frozen = self.charged_whole = False
                self.window.remove()
                held = 0
            self._write(replace(self.entry, window_mb=size_mb, owner=owner).holding(held))
            if size_mb:
                self.window.create(size_mb, owner)

    def grant(self, count: int, below: int | None = None) -> int:
        """Back up to `count` more chunks for swap, and return the set."""
        limit = self.entry.window_chunks if below is None else below
        return self._grant(count, lambda unheld, n: chunks.lowest(unheld & chunks.first(limit), n))

    def grow_cache(self, count: int) -> int:
        """Returns by how many chunks. They come right before those that it has."""

        def choose(unheld: int, most: int) -> int:
            end = self.entry.window_chunks - self.entry.cache_chunks
            return chunks.last(min(most, chunks.count_last(unheld, end)), end)

        return self._grant(count, choose, for_cache=True).bit_count()

    def revoke_cache(self, kept: int) -> int:
        """Unasked, so only on memlegofs. Returns how many chunks that has freed."""
        with self._lock:
            entry = self.entry
            if (count := entry.cache_chunks - kept) <= 0 or self.window.fills_when_touched:
                return 0
            held = entry.held & ~chunks.last(count, entry.window_chunks - kept)
            if self.frozen:
                self.window.punch_all_but(held)
            else:
                self._shrink_to(held)
            self.entry = entry.holding(held)
            self._ledger.write(self.entry)
            return count

    def _grant(self, count: int, choose: Callable[[int, int], int], for_cache: bool = False) -> int:
        with self._lock:
            if self.frozen:
                return 0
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
            held = self.entry.held & claimed
            if self.frozen or held == self.entry.held:
                return
            self._shrink_to(held)
            # Memory first: if the write fails, a ledger that says too much is safe.
            self.entry = self.entry.holding(held)
            self._ledger.write(self.entry)

    def freeze(self) -> None:
        with self._lock:
            self.epoch += 1
            if self.entry.window_mb:
                self.window.set_quota(self.entry.window_chunks)
                self.frozen = True

    def adopt_all(self) -> None:
        """An image that the ledger knows nothing of is coming. The guest's claims will tell."""
        with self._lock:
            self.freeze()
            whole = chunks.first(self.entry.window_chunks)
            self._write(replace(self.entry, held=whole, cache_chunks=0))
            if not self.window.fills_when_touched:
                self.back_grants()

    def begin_move(self, until: int, held: int | None = None) -> int:
        """Freeze for a migration, and return the grants. The destination is told them in `held`."""
        with self._lock:
            held = self.entry.held if held is None else held
            self._write(replace(self.entry, moving_until=until).holding(held))
            self.freeze()
            return held

    def end_move(self) -> None:
        """It stays frozen until its guest is seen to run, or to be gone."""
        with self._lock:
            self._write(replace(self.entry, moving_until=0))

    def back_grants(self) -> None:
        with self._lock:
            if self.entry.window_mb:
                self.window.back(self.entry.held)

    def deflate(self, epoch: int) -> None:
        """Punch out what a save filled in, but stay ready for the restore."""
        with self._lock:
            if self.frozen and epoch == self.epoch:
                self.window.punch_all_but(self.entry.held)
                self.charged_whole = False

    def thaw(self, epoch: int) -> None:
        with self._lock:
            if self.frozen and epoch == self.epoch and not self.entry.moving:
                self._shrink_to(self.entry.held)
                self.frozen = self.charged_whole = False

    def remove(self) -> None:
        with self._lock:
            self.window.remove()
            self.frozen = self.charged_whole = False
            self.entry, self.burst_promised_mb = Entry(self.entry.uuid), 0
            self._ledger.remove(self.entry.uuid)

    def _back_and_record(self, new: int, for_cache: bool) -> None:
        held, cached = self.entry.held, self.entry.cache_chunks + new.bit_count() * for_cache
        try:
            self.window.set_quota((held | new).bit_count())
            self.window.back(new)
            self.window.mark(new)
            self._write(replace(self.entry, held=held | new, cache_chunks=cached))
        except OSError:
            try:
                self._shrink_to(held)
            except OSError:
                # The guest is filling the quota as we go, so it pays for all of it.
                self.entry = replace(self.entry, held=held | new)
            raise

    def _shrink_to(self, held: int) -> None:
        self.window.punch_all_but(held)
        self.window.set_quota(held.bit_count())

    def _write(self, entry: Entry) -> None:
        if entry != self.entry:
            self._ledger.write(entry)
            self.entry = entry
