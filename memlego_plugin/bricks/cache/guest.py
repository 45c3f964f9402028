# SPDX-License-Identifier: Apache-2.0
"""The last chunks of one guest's window.

They count among the chunks that the guest holds, so the rule of tokens frees them. On
memlegofs they are also taken unasked: what the guest then reads fails its checksum.
"""

import asyncio
import errno
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import async_timeout

from memlego_plugin.bricks.cache.borrower import Borrower
from memlego_plugin.bricks.cache.disks import Disks
from memlego_plugin.bricks.cache.messages import CacheOffer, CacheStatus, Caching
from memlego_plugin.chunks import CHUNK_MB, PAGES_PER_MB, last
from memlego_plugin.core import inactive
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.guest_brick import SpecEdit, WindowUser
from memlego_plugin.core.link import Latest
from memlego_plugin.core.run import Run
from memlego_plugin.core.state import HostState
from memlego_plugin.errors import InvalidError
from memlego_plugin.host.channel.connection import Channel
from memlego_plugin.host.channel.protocol import Offer, Report
from memlego_plugin.policy.cache import CacheRequest, Record

LOG = logging.getLogger(__name__)

REVOKED = "cache_revoked_mb"
# The guest waits for no grant, and swap's should not wait behind one.
_MOST_AT_ONCE = 32
_DROP_S = 5.0
_DROPPED_PER_S = 512
_POLL_S = 0.02
_FIGURES = ("disks", "disks_aside", "hits", "misses", "bypassed", "lost_blocks")
_REASONS = {
    CacheStatus.OFF: inactive.LOADING,
    CacheStatus.OLD_MODULE: inactive.OLD_MODULE,
    CacheStatus.NO_WINDOW: "the guest's module has no room for it in the window: stop and start it",
    CacheStatus.NO_DISK: "the guest could not cache a disk that was named",
}


class GuestCache(WindowUser):
    def __init__(self, host: HostState, guest: Guest) -> None:
        super().__init__(host, guest)
        self._said: Latest[Caching] = Latest()
        self.disks = Disks(guest, host.guests.values(), self._said)
        self._borrower = Borrower(host, guest, self._said)
        self._is_in_play = False
        """The guest has had a cache, or may have one."""
        self._record = Record()
        self._freezes = 0
        self._revoking: asyncio.Task[None] | None = None
        guest.totals.setdefault(REVOKED, 0)

    def on_message(self, message: Caching, now: float) -> None:
        if before := self._said.message:
            reads = max(0, message.hits - before.hits), max(0, message.misses - before.misses)
            self._record = self._record.after(now - self._said.heard_at, *reads)
        self._said.set(message, now)
        self._is_in_play = True
        self.disks.check_soon()
        if message.remote:
            self._borrower.on_message(message.remote)

    def send(self, channel: Channel, now: float) -> None:
        self._borrower.send(channel, now)

    async def reconcile(self, has_changed: bool) -> None:
        # It may have gained a disk that another guest caches.
        for other in self.host.guests.values() if has_changed else ():
            caches = (brick for brick in other.bricks.values() if isinstance(brick, GuestCache))
            if other.link and next(caches).disks.depend_on_others():
                other.wake_link()
        await self._borrower.reconcile()

    def is_settled(self) -> bool:
        return self._borrower.is_settled()

    def detach(self) -> None:
        self._borrower.stop()

    def leftover(self) -> str | None:
        has_port = self.guest.run and self.guest.domain and self.guest.domain.remote_port
        return "it is giving up its remote cache" if has_port else None

    def pool_request(self, now: float) -> CacheRequest | None:
        guest, run, held = self.guest, self.guest.run, self.held_chunks()
        if not (run and run.link and run.link.has_window and (held or self._most_chunks())):
            return None
        if not (self._can_be_asked() or self._can_be_taken()):
            return None
        want = said.want if (said := self._said.get(now)) and not run.flagged else held
        # One that is to be saved or moved leaves its cache behind.
        want = 0 if self._freezes else min(want, self._most_chunks())
        return CacheRequest(want, self._record.weight(guest.spec.shares if guest.spec else 1))

    def held_chunks(self) -> int:
        return self.guest.account.entry.cache_chunks

    def owed_mb(self, run: Run) -> int:
        told = run.link.offer.preamble if run.link and run.link.offer else ()
        owed = (self.held_chunks() - each.chunks for each in told if isinstance(each, CacheOffer))
        return max(0, sum(owed)) * CHUNK_MB

    def set_limit(self, limit: int) -> None:
        super().set_limit(limit)
        if self._can_be_taken() and self._excess_chunks() and not self._is_revoking():
            self._revoking = asyncio.create_task(self._revoke())

    def amend(self, offer: Offer) -> Offer:
        held, most = self.held_chunks(), self._most_chunks()
        self._is_in_play = self._is_in_play or bool(most or held)
        if not self._is_in_play:
            return offer
        chunks, disks = (
            min(held - self._excess_chunks(), most),
            self.disks.offered() if most else (),
        )
        own = CacheOffer(offer.window_mb, most, chunks, disks, self.disks.checked_seq)
        return replace(offer, preamble=(*offer.preamble, own))

    async def grow(self, report: Report) -> int:
        """Its chunks are told by their count, so the offer names none."""
        if (missing := (self.limit or 0) - self.held_chunks()) > 0:
            guest, count = self.guest, min(missing, _MOST_AT_ONCE)
            self.is_short = await guest.call_pool(guest.account.grant_revocable, count) < missing
        return 0

    def on_release(self, chunks: int) -> None:
        asked = 0 if self.limit is None else chunks - self.limit
        if (given := asked - self._excess_chunks()) > 0:
            self.guest.totals[REVOKED] += given * CHUNK_MB
            self.host.allocator.note_freed()

    def revokes(self) -> bool:
        return self._is_in_play and self._can_be_taken()

    def unsure_chunks(self) -> int:
        account, spec = self.guest.account, self.guest.spec
        if account.window.fills_when_read or (self.guest.link and not self._may_use_chunks()):
            return 0
        return last(spec.cache_chunks if spec else 0, account.entry.window_chunks)

    @asynccontextmanager
    async def quiesced(self) -> AsyncIterator[None]:
        """A cache that the guest does not give up goes with it."""
        self._freezes += 1
        try:
            if self.guest.link and self._is_in_play:
                self.host.allocator.split()
            with suppress(asyncio.TimeoutError):
                async with async_timeout.timeout(_DROP_S + self.held_chunks() / _DROPPED_PER_S):
                    while self._is_dropping():  # noqa: ASYNC110
                        await asyncio.sleep(_POLL_S)
            yield
        finally:
            self._freezes -= 1

    def _is_dropping(self) -> bool:
        return self._may_use_chunks() and (self._is_revoking() or self._can_be_asked())

    def _may_use_chunks(self) -> bool:
        entry, report = self.guest.account.entry, self.guest.link and self.guest.link.confirmed
        return self._is_in_play and bool(
            entry.cache_chunks or not report or report.held & ~entry.held
        )

    def _most_chunks(self) -> int:
        spec = self.guest.spec
        return spec.cache_chunks_in(self.guest.account.entry.window_chunks) if spec else 0

    def _excess_chunks(self) -> int:
        return 0 if self.limit is None else max(0, self.held_chunks() - self.limit)

    def _can_be_asked(self) -> bool:
        return bool(self.guest.run and self.guest.run.report()) and not self.guest.frozen

    def _can_be_taken(self) -> bool:
        run = self.guest.run
        return bool(run and run.chunks_known) and not self.guest.account.window.fills_when_read

    def _is_revoking(self) -> bool:
        return bool(self._revoking and not self._revoking.done())

    async def _revoke(self) -> None:
        """Needs nothing of the guest, nor even its channel."""
        guest, run = self.guest, self.guest.run
        try:
            while run and self._excess_chunks():
                if not (count := await guest.punch(run, guest.account.revoke, self.limit)):
                    break
                guest.totals[REVOKED] += count * CHUNK_MB
        except OSError as error:
            LOG.warning("Taking back the cache of %r: %s", guest.name, error)
        self.host.allocator.note_freed()

    async def check_spec(self, edit: SpecEdit) -> None:
        is_new = edit.new.cache_mb and not edit.old.cache_mb
        if is_new and (reason := inactive.no_shared_memory(self.host)):
            raise InvalidError(f"cache_mb={edit.new.cache_mb} cannot work here, as {reason}")

    def inactive_reason(self, run: Run, now: float) -> str | None:
        if not (run.link.has_window and self._most_chunks() if run.link else self.guest.busy):
            return "its QEMU started without room for it in a window: stop and start it"
        if (reason := inactive.no_daemon(self.guest, run)) or not (said := self._said.get(now)):
            return reason or inactive.OLD_DAEMON
        if said.status is CacheStatus.NO_MODULE:
            return inactive.no_module(said.error)
        if said.status is CacheStatus.OFF and said.error == errno.EAGAIN:
            return "the guest has found a new disk, and waits for libvirt's word on it"
        reason = _REASONS.get(said.status)
        return reason and inactive.with_error(reason, said.error)

    def status(self, is_active: bool, now: float) -> Mapping[str, object]:
        is_on = self.guest.link and self.guest.spec and self.guest.spec.cache_mb
        figures = (said := self._said.get(now) if is_on else None) and {
            "stored_mb": said.stored_blocks // PAGES_PER_MB,
            **{key: getattr(said, key) for key in _FIGURES},
        }
        uncached = self.disks.uncached(now) if is_on else {}
        return {
            "cache_mb": self.held_chunks() * CHUNK_MB,
            "cache": figures,
            "remote_cache": self._borrower.status(now),
            "uncached_disks": uncached,
        }
