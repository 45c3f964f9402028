# SPDX-License-Identifier: Apache-2.0
"""One guest's grants, for swap and for cache.

Each offer carries a new token, and each report repeats the last token applied.
A report with the latest token has therefore seen every grant, and a chunk that
it leaves out is free for certain. Any other report proves nothing and frees nothing.
After an image has been loaded, which may bring any chunks, the first such report is believed.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.host.channel.connection import Channel
from memlego_plugin.host.channel.protocol import (
    CacheOffer,
    Caching,
    Offer,
    ProtocolError,
    Report,
    SwapStatus,
)
from memlego_plugin.policy import cache as cache_policy
from memlego_plugin.policy import pool as policy
from memlego_plugin.service.bundles import Bundles
from memlego_plugin.service.cache import Cache
from memlego_plugin.service.guest import Guest, Run
from memlego_plugin.service.link import Link

LOG = logging.getLogger(__name__)

_ANSWER_S = 2.0


class Broker(Protocol):
    bundles: Bundles
    on_pressure: Callable[[bool], None] | None

    def split_unless_resting(self) -> bool: ...

    def note_freed(self) -> None: ...


class SwapLink(Link):
    def __init__(self, broker: Broker, guest: Guest, path: Path, has_window: bool) -> None:
        super().__init__(guest, path, broker.bundles, broker.on_pressure)
        self.has_window = has_window
        """Without one, no chunks are offered."""
        self._broker = broker
        self._limit = 0
        self._has_limit = False
        self._offer: Offer | None = None
        self._offered: Offer | None = None
        """Its terms alone."""
        self._offered_at = 0.0
        self._answered: Report | None = None
        self._wished: policy.SwapWish | None = None
        self.is_short = False
        """Of what it may have as swap."""
        self.cache = Cache(guest)
        self._offered_cache: CacheOffer | None = None
        self._cache_wished: cache_policy.CacheWish | None = None
        self._confirmed: Report | None = None
        """The last report, if it has seen the last offer."""
        self._taking_back: asyncio.Task[None] | None = None

    def wish(self) -> policy.SwapWish | None:
        report, spec = self.report(), self.guest.spec
        if not report or not self.has_window or self.guest.frozen:
            return None
        want = self._want(report) if report.status is SwapStatus.ON else 0
        return policy.SwapWish(want, self._ceiling(), spec.shares if spec else 1)

    def cache_wish(self) -> cache_policy.CacheWish | None:
        """None for a cache that can be neither asked for nor taken."""
        can_be_asked = self.report() and not self.guest.frozen
        if not self.has_window or not (can_be_asked or self.cache.can_be_taken):
            return None
        return self.cache.wish(time.monotonic())

    def owed_chunks(self) -> int:
        """What it holds beyond the last limits that it was offered."""
        entry, cached = self.guest.account.entry, self._offered_cache
        owed = max(0, entry.swap_chunks - self._offer.limit) if self._offer else 0
        return owed + (max(0, entry.cache_chunks - cached.chunks) if cached else 0)

    def may_use_cache(self) -> bool:
        entry, report = self.guest.account.entry, self._confirmed
        return self.cache.is_in_play and (
            bool(entry.cache_chunks) or not report or bool(report.held & ~entry.held)
        )

    def can_drop_cache(self) -> bool:
        if self._taking_back and not self._taking_back.done():
            return True
        return bool(self.report()) and not self.guest.frozen

    def set_cache_limit(self, limit: int) -> None:
        if limit != self.cache.limit:
            self.cache.limit = limit
            self._news.set()
        is_idle = not self._taking_back or self._taking_back.done()
        if self.cache.can_be_taken and self.cache.excess_chunks() and is_idle:
            self._taking_back = asyncio.create_task(self._take_back())

    async def _take_back(self) -> None:
        """Needs nothing of the guest, nor even its channel."""
        try:
            while self.cache.excess_chunks() and await self.cache.take_back():
                pass
        except OSError as error:
            LOG.warning("Taking back the cache of %r: %s", self.guest.name, error)
        self._broker.note_freed()

    def _hear_caching(self, caching: Caching) -> None:
        self.cache.hear(caching, time.monotonic())

    def set_limit(self, limit: int) -> None:
        if limit != self._limit or not self._has_limit:
            self._limit, self._has_limit = limit, True
            self._news.set()

    def _want(self, report: Report) -> int:
        """A flagged guest gets nothing more."""
        if self.guest.run and self.guest.run.flagged:
            return min(report.want, self.guest.account.entry.swap_chunks)
        return report.want

    def _ceiling(self) -> int:
        spec = self.guest.spec
        return min(spec.swap_chunks, self.guest.account.entry.window_chunks) if spec else 0

    def _greet(self, channel: Channel) -> None:
        if self.has_window:
            self._send(channel, self._terms())

    async def _attend(self, channel: Channel) -> bool:
        report, guest = channel.report, self.guest
        if not self.has_window or not report or guest.frozen or guest.awaits_admission:
            return False
        is_new = report is not self._answered
        soon = await self._answer(channel, report, is_new)
        self._answered = report
        return soon

    async def _answer(self, channel: Channel, report: Report, is_new: bool) -> bool:
        """Returns whether the guest is still short of what it may have."""
        # Each decision splits the pool too, and that takes a look at every guest.
        wishes = self.wish(), self.cache_wish()
        if wishes != (self._wished, self._cache_wished) or self.is_short:
            if self._broker.split_unless_resting():
                self._wished, self._cache_wished = wishes
            elif not self._has_limit:
                # The next split gives it one, and wakes it.
                return False
        self.is_short = False
        if not self._offer or report.token != self._offer.token:
            # No token is a new daemon. An old one, for long, is a lost offer.
            if is_new and (not report.token or time.monotonic() - self._offered_at > _ANSWER_S):
                self._send(channel, self._terms())
            return False
        if report.status is SwapStatus.UNKNOWN:
            return False

        account, run = self.guest.account, self.guest.run
        if not run or not (run.chunks_known or await self._adopt(run, report)):
            return False
        self._confirmed = report
        may_have_lost = self.cache.can_be_taken and self.cache.is_in_play
        if report.held & ~account.entry.held and not may_have_lost:
            raise ProtocolError("claiming chunks that it was not granted")
        if report.want > account.entry.window_chunks:
            raise ProtocolError(f"wanting {report.want} chunks, more than its window has")
        if account.entry.held & ~report.held:
            asked = self.cache.excess_chunks()
            await self.guest.punch(run, account.keep, report.held)
            if given := asked - self.cache.excess_chunks():
                self.guest.totals.cache_revoked_mb += max(0, given) * CHUNK_MB
                self._broker.note_freed()

        missing = min(self._want(report), self._limit) - account.entry.swap_chunks
        grant = 0
        if missing > 0:
            grant = await self.guest.change(account.grant, missing, self._swap_range())
        self.is_short = grant.bit_count() < missing
        cache_is_short = not grant and await self.cache.grow()
        terms = self._terms()
        if grant or terms != self._offered or self.cache.offer() != self._offered_cache:
            self._send(channel, replace(terms, grant=grant))
        return self.is_short or cache_is_short

    async def _adopt(self, run: Run, report: Report) -> bool:
        account = self.guest.account
        if report.held >> account.entry.window_chunks:
            raise ProtocolError("claiming chunks that it was not granted")

        def adopt() -> bool:
            if report.held & ~account.entry.held:
                account.forget_cache()
            account.adopt(report.held)
            return True

        run.chunks_known = bool(await self.guest.punch(run, adopt))
        return run.chunks_known

    def _swap_range(self) -> int:
        return self.guest.account.entry.window_chunks - self.cache.most_chunks

    def _terms(self) -> Offer:
        entry = self.guest.account.entry
        ceiling = self._ceiling()
        # Before a first report there is no split, and a low limit would evict for nothing.
        limit = self._limit if self.report() else ceiling
        return Offer(0, entry.window_mb, self._swap_range() if ceiling else 0, limit)

    def _send(self, channel: Channel, offer: Offer) -> None:
        self._offer = replace(offer, token=secrets.randbits(63) + 1)
        self._offered, self._offered_at = replace(offer, grant=0), time.monotonic()
        self._offered_cache, self._confirmed = self.cache.offer(), None
        if self._offered_cache:
            channel.send(self._offered_cache)
        channel.send(self._offer)
