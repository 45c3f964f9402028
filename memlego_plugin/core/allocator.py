# SPDX-License-Identifier: Apache-2.0
"""The pool's split between the bricks of all guests."""

import time
from collections.abc import Collection

from memlego_plugin.core.guest import Guest
from memlego_plugin.core.guest_brick import PoolUser
from memlego_plugin.policy import pool as policy
from memlego_plugin.pool.pool import Pool

_FEW_GUESTS = 30
_REST_FACTOR = 10


class PoolAllocator:
    def __init__(self, pool: Pool, guests: Collection[Guest]) -> None:
        self._pool = pool
        self._guests = guests
        self._last_inputs: object = None
        self._rest_until = 0.0

    def split_unless_resting(self) -> bool:
        """A split looks at every guest, so when all of them have news, most wait for the next."""
        if (began := time.monotonic()) < self._rest_until:
            return False
        self.split()
        if len(self._guests) > _FEW_GUESTS:
            self._rest_until = began + (time.monotonic() - began) * _REST_FACTOR
        return True

    def split(self) -> None:
        pool, now = self._pool, time.monotonic()
        requests = {user: asks for user in self._users() if (asks := user.pool_request(now))}
        # What the others hold, saved or silent as they are, cannot be had.
        chunks = pool.size_chunks - pool.charged_chunks() + sum(u.held_chunks() for u in requests)
        chunks -= min(pool.awaited_chunks, max(chunks, 0))
        lent = [user.held_chunks() for user, asks in requests.items() if policy.is_revocable(asks)]
        most = (
            max(0, sum(lent) + pool.idle_chunks) if lent and pool.idle_chunks is not None else None
        )
        if self._last_inputs != (chunks, most, requests):
            self._last_inputs = chunks, most, requests
            limits = policy.allocate(chunks, [(u.guest.uuid, r) for u, r in requests.items()], most)
            for user, limit in zip(requests, limits, strict=True):
                user.set_limit(limit)

    def note_freed(self) -> None:
        """A user has made way, and whoever that was for need not wait to find it out."""
        for user in self._users():
            user.on_pool_freed()

    def _users(self) -> list[PoolUser]:
        return [
            b for g in self._guests if g.run for b in g.bricks.values() if isinstance(b, PoolUser)
        ]
