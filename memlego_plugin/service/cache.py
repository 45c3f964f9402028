# SPDX-License-Identifier: Apache-2.0
"""The cache brick's host side: the last chunks of one guest's window.

They count among the chunks that the guest holds, so the rule of tokens frees them. On
memlegofs they are also taken unasked: what the guest then reads fails its checksum.
"""

import asyncio
import math
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.errors import MemLegoError
from memlego_plugin.host.channel.protocol import (
    MAX_DISKS,
    NO_DISK_SEQ,
    CacheOffer,
    Caching,
    OfferedDisk,
)
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.disk_xml import Disk
from memlego_plugin.policy.cache import CacheWish, Record
from memlego_plugin.service.demand import QUIET_S
from memlego_plugin.service.guest import Guest, Run
from memlego_plugin.spec.model import DISK_KINDS

# The guest waits for no grant, and swap's should not wait behind one.
_MOST_AT_ONCE = 32
# A guest can claim new disks as often as it likes.
_CHECK_GAP_S = 0.5
_NEEDS_ADDRESSES = (
    "it has no serial of its own, and the guest's daemon is too old to find it without: "
    "run 'memlego-guest upgrade' in the guest"
)


class Cache:
    """Lasts as long as one QEMU."""

    def __init__(self, guest: Guest) -> None:
        self._guest = guest
        self.limit: int | None = None
        """None until the pool has been split."""
        self.is_in_play = False
        """The guest has had a cache, or may have one."""
        self._said: Caching | None = None
        self._heard_at = -math.inf
        self._record = Record()
        self._domains: Collection[Guest] = ()
        self._checked_seq = NO_DISK_SEQ
        self._checking: asyncio.Task[None] | None = None

    @property
    def most_chunks(self) -> int:
        """Swap has the rest of the window, and no less than its ceiling."""
        spec, window_chunks = self._guest.spec, self._guest.account.entry.window_chunks
        return max(0, min(spec.cache_chunks, window_chunks - spec.swap_chunks)) if spec else 0

    @property
    def can_be_taken(self) -> bool:
        run = self._guest.run
        return bool(run and run.chunks_known) and not self._guest.account.window.fills_when_read

    def said(self, now: float) -> Caching | None:
        return self._said if now - self._heard_at < QUIET_S else None

    def hear(self, caching: Caching, now: float) -> None:
        if before := self._said:
            reads = max(0, caching.hits - before.hits), max(0, caching.misses - before.misses)
            self._record = self._record.after(now - self._heard_at, *reads)
        self._said, self._heard_at, self.is_in_play = caching, now, True
        is_idle = not self._checking or self._checking.done()
        if self._unchecked_seq() and is_idle and self._guest.run:
            self._checking = asyncio.create_task(self._check_disks(self._guest.run))

    def _unchecked_seq(self) -> int:
        return self._said.disk_seq if self._said and self._said.disk_seq != self._checked_seq else 0

    async def _check_disks(self, run: Run) -> None:
        """The guest has found a disk. It may be where another was, and libvirt's event be late."""
        guest = self._guest
        while guest.run is run and self.said(time.monotonic()) and (seq := self._unchecked_seq()):
            with suppress(MemLegoError):
                disks = domain_xml.parse(await guest.ask(guest.handle.xml)).disks
                if disks == self._disks():
                    self._checked_seq = seq
                    run.daemon.wake_link()
                else:
                    guest.look_again()
            await asyncio.sleep(_CHECK_GAP_S)

    def reconsider(self, domains: Collection[Guest]) -> None:
        """One of the host's `domains` may have gained a disk."""
        self._domains = domains
        if self._guest.run and self._has_doubts():
            self._guest.run.daemon.wake_link()

    def wish(self, now: float) -> CacheWish | None:
        guest, said = self._guest, self.said(now)
        held = guest.account.entry.cache_chunks
        if not held and not self.most_chunks:
            return None
        want = said.want if said and not (guest.run and guest.run.flagged) else held
        # One that is to be saved or moved leaves its cache behind.
        want = 0 if guest.freezes else min(want, self.most_chunks)
        return CacheWish(want, self._record.weight(guest.spec.shares if guest.spec else 1))

    def excess_chunks(self) -> int:
        held = self._guest.account.entry.cache_chunks
        return 0 if self.limit is None else max(0, held - self.limit)

    async def grow(self) -> bool:
        """Returns whether it is still short of its limit."""
        account = self._guest.account
        if (missing := (self.limit or 0) - account.entry.cache_chunks) <= 0:
            return False
        return await self._guest.change(account.grow_cache, min(missing, _MOST_AT_ONCE)) < missing

    async def take_back(self) -> int:
        """Returns how many chunks that has freed."""
        guest, count = self._guest, 0
        if guest.run:
            count = await guest.punch(guest.run, guest.account.revoke_cache, self.limit or 0) or 0
        guest.totals.cache_revoked_mb += count * CHUNK_MB
        return count

    def offer(self) -> CacheOffer | None:
        """None for a guest that has nothing to do with the brick."""
        entry = self._guest.account.entry
        self.is_in_play = self.is_in_play or bool(self.most_chunks or entry.cache_chunks)
        if not self.is_in_play:
            return None
        disks = tuple(
            OfferedDisk(
                d.serial, d.is_among(self._chosen()), d.label, d.address, d.is_known_by_serial
            )
            for d, obstacle in self._judged()
            if self.most_chunks and not obstacle
        )
        chunks = min(entry.cache_chunks - self.excess_chunks(), self.most_chunks)
        return CacheOffer(entry.window_mb, self.most_chunks, chunks, disks, self._checked_seq)

    def uncached(self, now: float) -> dict[str, str]:
        """Each disk that the spec asks for in vain, with the reason."""
        chosen, said = self._chosen(), self.said(now)
        known = {*DISK_KINDS, *(name for disk in self._disks() for name in disk.names)}
        found = {name: "the domain has no such disk" for name in chosen if name not in known}
        for disk, obstacle in self._judged():
            is_hidden = said and not said.disk_seq and not disk.is_known_by_serial
            if disk.is_among(chosen) and (obstacle or is_hidden):
                found[disk.target] = obstacle or _NEEDS_ADDRESSES
        return found

    def _judged(self) -> Iterator[tuple[Disk, str | None]]:
        """Each disk, the chosen ones first, and why it may not be cached."""
        chosen, room = self._chosen(), MAX_DISKS
        writers = self._other_writers() if self._has_doubts() else {}
        for disk in sorted(self._disks(), key=lambda disk: not disk.is_among(chosen)):
            obstacle = disk.obstacle(chosen, writers)
            room -= not obstacle
            yield disk, obstacle or (f"only {MAX_DISKS} disks can be cached" if room < 0 else None)

    def _other_writers(self) -> dict[str, str]:
        """Stopped domains count too, as nothing keeps them from starting."""
        others = (each.domain for each in self._domains if each.domain and each is not self._guest)
        return {key: d.name for d in others for disk in d.disks for key in disk.writes}

    def _has_doubts(self) -> bool:
        return any(disk.doubt and disk.is_among(self._chosen()) for disk in self._disks())

    def _disks(self) -> tuple[Disk, ...]:
        return self._guest.domain.disks if self._guest.domain else ()

    def _chosen(self) -> tuple[str, ...]:
        return self._guest.spec.cache_disks if self._guest.spec else ()
