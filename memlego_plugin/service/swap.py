# SPDX-License-Identifier: Apache-2.0
"""The swap brick's host side: each guest's grants, and the split between them.

Each offer carries a new token, and each report repeats the last token applied.
A report with the latest token has therefore seen every grant, and a chunk that
it leaves out is free for certain. Any other report proves nothing and frees nothing.
"""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.host.channel import Channel
from memlego_plugin.host.protocol import Offer, ProtocolError, Report, SwapStatus
from memlego_plugin.policy import pool as policy
from memlego_plugin.pool.pool import Pool
from memlego_plugin.service.bundles import Bundles
from memlego_plugin.service.guest import Guest
from memlego_plugin.service.link import FETCH_GAP_S, QUARANTINE_S, SILENCE_S, Link

__all__ = ["FETCH_GAP_S", "QUARANTINE_S", "SILENCE_S", "SwapBroker", "SwapLink"]

_ANSWER_S = 2.0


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

    def split(self) -> None:
        wishes = {key: wish for key, link in self.links.items() if (wish := link.wish())}
        # What the others hold, saved or silent as they are, cannot be had.
        movable = sum(self.links[key].guest.account.charged_chunks() for key in wishes)
        movable += sum(guest.account.burst_mb // CHUNK_MB for guest in self._bursting)
        chunks = self._pool.size_chunks - self._pool.charged_chunks() + movable
        chunks -= min(self._pool.awaited_chunks, max(chunks, 0))
        if self._split_of == (chunks, wishes, self._bursts):
            return
        self._split_of = chunks, wishes, self._bursts
        limits = policy.divide(chunks, wishes, self._bursts)
        self._burst_limits = limits.burst
        for key, limit in limits.swap.items():
            self.links[key].set_limit(limit)


class SwapLink(Link):
    def __init__(self, broker: SwapBroker, guest: Guest, path: Path, has_window: bool) -> None:
        super().__init__(guest, path, broker.bundles, broker.on_pressure)
        self.has_window = has_window
        """Without one, no chunks are offered."""
        self._broker = broker
        self._limit = 0
        self._offer: Offer | None = None
        self._offered: Offer | None = None
        """Its terms alone."""
        self._offered_at = 0.0
        self._answered: Report | None = None
        self._wished: policy.SwapWish | None = None
        self._short = False

    def wish(self) -> policy.SwapWish | None:
        report, spec = self.report(), self.guest.spec
        if not report or not self.has_window or self.guest.account.frozen:
            return None
        want = self._want(report) if report.status is SwapStatus.ON else 0
        return policy.SwapWish(want, self._ceiling(), spec.shares if spec else 1)

    def owed_chunks(self) -> int:
        """What it holds beyond the last limit that it was offered."""
        held = self.guest.account.entry.held.bit_count()
        return max(0, held - self._offer.limit) if self._offer else 0

    def set_limit(self, limit: int) -> None:
        if limit != self._limit:
            self._limit = limit
            self._news.set()

    def _want(self, report: Report) -> int:
        """A flagged guest gets nothing more."""
        if self.guest.run and self.guest.run.flagged:
            return min(report.want, self.guest.account.entry.held.bit_count())
        return report.want

    def _ceiling(self) -> int:
        spec = self.guest.spec
        return min(spec.swap_chunks, self.guest.account.entry.window_chunks) if spec else 0

    def _greet(self, channel: Channel) -> None:
        if self.has_window:
            self._send(channel, self._terms())

    async def _attend(self, channel: Channel) -> bool:
        report, guest = channel.report, self.guest
        if not self.has_window or not report or guest.account.frozen or guest.awaits_admission:
            return False
        is_new = report is not self._answered
        self._short = await self._answer(channel, report, is_new)
        self._answered = report
        return self._short

    async def _answer(self, channel: Channel, report: Report, is_new: bool) -> bool:
        """Returns whether the guest is still short of what it may have."""
        # Each decision splits the pool too, and that takes a look at every guest.
        if (wish := self.wish()) != self._wished or self._short:
            self._wished = wish
            self._broker.split()
        if not self._offer or report.token != self._offer.token:
            # No token is a new daemon. An old one, for long, is a lost offer.
            if is_new and (not report.token or time.monotonic() - self._offered_at > _ANSWER_S):
                self._send(channel, self._terms())
            return False
        if report.status is SwapStatus.UNKNOWN:
            return False

        account = self.guest.account
        if report.held & ~account.entry.held:
            raise ProtocolError("claiming chunks that it was not granted")
        if report.want > account.entry.window_chunks:
            raise ProtocolError(f"wanting {report.want} chunks, more than its window has")
        if report.held != account.entry.held:
            await self.guest.change(account.keep, report.held)

        missing = min(self._want(report), self._limit) - account.entry.held.bit_count()
        grant = await self.guest.change(account.grant, missing) if missing > 0 else 0
        terms = self._terms()
        if grant or terms != self._offered:
            self._send(channel, replace(terms, grant=grant))
        return grant.bit_count() < missing

    def _terms(self) -> Offer:
        entry = self.guest.account.entry
        ceiling = self._ceiling()
        # Before a first report there is no split, and a low limit would evict for nothing.
        limit = self._limit if self.report() else ceiling
        return Offer(0, entry.window_mb, entry.window_chunks if ceiling else 0, limit)

    def _send(self, channel: Channel, offer: Offer) -> None:
        self._offer = replace(offer, token=secrets.randbits(63) + 1)
        self._offered, self._offered_at = replace(offer, grant=0), time.monotonic()
        channel.send(self._offer)
