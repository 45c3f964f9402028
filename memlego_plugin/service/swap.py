# SPDX-License-Identifier: Apache-2.0
"""The pool's split between guests, and the links that carry it to them."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from memlego_plugin.chunks import CHUNK_MB, last
from memlego_plugin.policy import cache as cache_policy
from memlego_plugin.policy import pool as policy
from memlego_plugin.pool.pool import Pool
from memlego_plugin.service.bundles import Bundles
from memlego_plugin.service.grants import SwapLink
from memlego_plugin.service.guest import Guest
from memlego_plugin.service.link import FETCH_GAP_S, QUARANTINE_S, SILENCE_S

__all__ = ["FETCH_GAP_S", "QUARANTINE_S", "SILENCE_S", "SwapBroker", "SwapLink"]

_DROP_S = 5.0
_POLL_S = 0.02
_FEW_LINKS = 30
_REST_FACTOR = 10


class SwapBroker:
    def __init__(
        self, pool: Pool, bundles: Bundles, on_pressure: Callable[[bool], None] | None = None
    ) -> None:
        """`on_pressure` hears of each change in a guest's memory, and whether it is urgent."""
        self.on_pressure = on_pressure
        self._pool = pool
        self.bundles = bundles
        self.links: dict[str, SwapLink] = {}
        self._bursts: Mapping[str, policy.BurstWish] = {}
        self._bursting: list[Guest] = []
        self._burst_limits: Mapping[str, int] = {}
        self._split_of: object = None
        self._rest_until = 0.0

    def connect(self, guest: Guest, path: Path, has_window: bool) -> None:
        self.links[guest.uuid] = SwapLink(self, guest, path, has_window)

    def disconnect(self, guest: Guest) -> None:
        if link := self.links.pop(guest.uuid, None):
            link.task.cancel()

    def split_with(self, bursts: Mapping[Guest, policy.BurstWish]) -> Mapping[str, int]:
        """Count these wishes in from now on. Returns the chunks that each may have as burst."""
        self._bursts = {guest.uuid: wish for guest, wish in bursts.items()}
        self._bursting = list(bursts)
        self.split()
        return self._burst_limits

    def split_unless_resting(self) -> bool:
        """A split looks at every guest, so when all of them have news, most wait for the next."""
        if (began := time.monotonic()) < self._rest_until:
            return False
        self.split()
        if len(self.links) > _FEW_LINKS:
            self._rest_until = began + (time.monotonic() - began) * _REST_FACTOR
        return True

    def split(self) -> None:
        wishes = {key: wish for key, link in self.links.items() if (wish := link.wish())}
        caches = {key: cache for key, link in self.links.items() if (cache := link.cache_wish())}
        # What the others hold, saved or silent as they are, cannot be had.
        movable = sum(self.links[key].guest.account.charged_chunks() for key in wishes)
        for key in caches.keys() - wishes:
            movable += self.links[key].guest.account.entry.cache_chunks
        movable += sum(guest.account.burst_mb // CHUNK_MB for guest in self._bursting)
        chunks = self._pool.size_chunks - self._pool.charged_chunks() + movable
        chunks -= min(self._pool.awaited_chunks, max(chunks, 0))
        if self._split_of == (chunks, wishes, self._bursts, caches):
            return
        self._split_of = chunks, wishes, self._bursts, caches
        limits = policy.divide(chunks, wishes, self._bursts)
        self._burst_limits = limits.burst
        for key, limit in limits.swap.items():
            self.links[key].set_limit(limit)
        spare = chunks - sum(limits.swap.values()) - sum(limits.burst.values())
        for key, limit in cache_policy.divide(spare, caches).items():
            self.links[key].set_cache_limit(limit)

    def note_freed(self) -> None:
        """Cache has made way, and whoever it was for need not wait to find that out."""
        for link in self.links.values():
            if link.is_short:
                link.wake()
        if self.on_pressure and any(wish.whole_chunks for wish in self._bursts.values()):
            self.on_pressure(True)

    async def drop_cache(self, guest: Guest) -> None:
        """For a guest that is about to be frozen. A cache that it does not give up goes with it."""
        link = self.links.get(guest.uuid)
        if not link or not link.cache.is_in_play:
            return
        self.split()
        with suppress(TimeoutError):
            async with asyncio.timeout(_DROP_S):
                while link.may_use_cache() and link.can_drop_cache():  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)

    def unsure_chunks(self, guest: Guest) -> int:
        """Those that were taken unasked, if the guest may not know."""
        link, entry, spec = self.links.get(guest.uuid), guest.account.entry, guest.spec
        if guest.account.window.fills_when_read or (link and not link.may_use_cache()):
            return 0
        return last(spec.cache_chunks if spec else 0, entry.window_chunks)
