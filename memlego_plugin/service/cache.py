# SPDX-License-Identifier: Apache-2.0
"""The cache brick's host side: the last chunks of one guest's window.

They count among the chunks that the guest holds, so the rule of tokens frees them. On
memlegofs they are also taken unasked: what the guest then reads fails its checksum.
"""

import math

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.host.protocol import CacheOffer, Caching, OfferedDisk
from memlego_plugin.policy.cache import CacheWish, Record
from memlego_plugin.service.demand import QUIET_S
from memlego_plugin.service.guest import Guest

# The guest waits for no grant, and swap's should not wait behind one.
_MOST_AT_ONCE = 32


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

    @property
    def most_chunks(self) -> int:
        """Swap has the rest of the window, and no less than its ceiling."""
        spec, window_chunks = self._guest.spec, self._guest.account.entry.window_chunks
        return max(0, min(spec.cache_chunks, window_chunks - spec.swap_chunks)) if spec else 0

    @property
    def can_be_taken(self) -> bool:
        run = self._guest.run
        return bool(run and run.has_claimed) and not self._guest.account.window.fills_when_read

    def said(self, now: float) -> Caching | None:
        return self._said if now - self._heard_at < QUIET_S else None

    def hear(self, caching: Caching, now: float) -> None:
        if before := self._said:
            reads = max(0, caching.hits - before.hits), max(0, caching.misses - before.misses)
            self._record = self._record.after(now - self._heard_at, *reads)
        self._said, self._heard_at, self.is_in_play = caching, now, True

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
        guest, entry = self._guest, self._guest.account.entry
        self.is_in_play = self.is_in_play or bool(self.most_chunks or entry.cache_chunks)
        if not self.is_in_play:
            return None
        disks: tuple[OfferedDisk, ...] = ()
        if guest.spec and guest.domain and self.most_chunks:
            chosen = guest.spec.cache_disks
            disks = tuple(OfferedDisk(d.serial, d.is_among(chosen)) for d in guest.domain.cacheable)
        chunks = min(entry.cache_chunks - self.excess_chunks(), self.most_chunks)
        return CacheOffer(entry.window_mb, self.most_chunks, chunks, disks)
