# SPDX-License-Identifier: Apache-2.0
"""The swap brick's host side: a link to each guest's daemon, and the split between them.

Each offer carries a new token, and each report repeats the last token applied.
A report with the latest token has therefore seen every grant, and a chunk that
it leaves out is free for certain. Any other report proves nothing and frees nothing.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.host.channel import Channel
from memlego_plugin.host.protocol import Offer, Pressure, ProtocolError, Report, SwapStatus
from memlego_plugin.policy import pool as policy
from memlego_plugin.pool.pool import Pool
from memlego_plugin.service.bundles import Bundles
from memlego_plugin.service.demand import QUIET_S, Daemon
from memlego_plugin.service.guest import Guest, wait_for

LOG = logging.getLogger(__name__)

QUARANTINE_S = 30.0
SILENCE_S = 10.0
FETCH_GAP_S = 5.0
_RECONNECT_S = 1.0
_ANSWER_S = 2.0
_SHORT_POLL_S = 0.1
_IDLE_POLL_S = 1.0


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
        if self._split_of == (chunks, wishes, self._bursts):
            return
        self._split_of = chunks, wishes, self._bursts
        limits = policy.divide(chunks, wishes, self._bursts)
        self._burst_limits = limits.burst
        for key, limit in limits.swap.items():
            self.links[key].set_limit(limit)


class SwapLink:
    """Lasts as long as one QEMU."""

    def __init__(self, broker: SwapBroker, guest: Guest, path: Path, has_window: bool) -> None:
        self.guest = guest
        self.has_window = has_window
        """Without one, no chunks are offered."""
        self.no_bundle: str | None = None
        """Why the guest's last fetch got none."""
        self._fetched_at = -FETCH_GAP_S
        self.fault: str | None = None
        """What the guest is in quarantine for."""
        self._broker = broker
        self._channel: Channel | None = None
        self._limit = 0
        self._offer: Offer | None = None
        self._offered_at = 0.0
        self._news = asyncio.Event()
        self._daemon = guest.run.daemon if guest.run else Daemon()
        self._daemon.wake_link = self._news.set
        self.task = asyncio.create_task(self._stay_connected(path))

    def report(self) -> Report | None:
        """The daemon's last word, unless it has fallen silent."""
        channel, now = self._channel, time.monotonic()
        silence_s = QUIET_S if self._daemon.pressure(now) else SILENCE_S
        heard = channel and now - channel.heard_at < silence_s
        return channel.report if channel and heard else None

    def wish(self) -> policy.SwapWish | None:
        report, spec = self.report(), self.guest.spec
        if not report or not self.has_window or self.guest.account.frozen:
            return None
        want = report.want if report.status is SwapStatus.ON else 0
        return policy.SwapWish(want, self._ceiling(), spec.shares if spec else 1)

    def set_limit(self, limit: int) -> None:
        if limit != self._limit:
            self._limit = limit
            self._news.set()

    def _ceiling(self) -> int:
        spec = self.guest.spec
        return min(spec.swap_chunks, self.guest.account.entry.window_chunks) if spec else 0

    async def _stay_connected(self, path: Path) -> None:
        while True:
            try:
                with suppress(ConnectionError, FileNotFoundError):
                    await self._serve(path)
            except ProtocolError as error:
                LOG.warning("%r is ignored for %d s, for %s", self.guest.name, QUARANTINE_S, error)
                self.fault = str(error)
                await asyncio.sleep(QUARANTINE_S)
                self.fault = None
            except OSError as error:
                LOG.warning("Cannot serve the window of %r: %s", self.guest.name, error)
            except Exception:
                LOG.exception("The link to %r failed", self.guest.name)
            await asyncio.sleep(_RECONNECT_S)

    async def _serve(self, path: Path) -> None:
        channel = Channel(self._news.set, self._hear)
        await channel.connect(path)
        try:
            with closing(channel):
                self._channel = channel
                if self.has_window:
                    self._send(channel, self._terms())
                answered = None
                while True:
                    channel.check()
                    short = False
                    self._daemon.answer(channel)
                    await self._answer_fetch(channel)
                    report = channel.report if self.has_window else None
                    if report and not self.guest.account.frozen and not self.guest.awaits_admission:
                        short = await self._answer(channel, report, is_new=report is not answered)
                        answered = report
                    await wait_for(self._news, _SHORT_POLL_S if short else _IDLE_POLL_S)
        finally:
            self._channel = None
            self._daemon.forget()

    def _hear(self, pressure: Pressure) -> None:
        urgent = self._daemon.hear(pressure, time.monotonic()) and self.guest.has_demand
        if self._broker.on_pressure:
            self._broker.on_pressure(urgent)

    async def _answer_fetch(self, channel: Channel) -> None:
        fetch, spec, now = channel.fetch, self.guest.spec, time.monotonic()
        if fetch:
            self._daemon.forget()
        if fetch and spec and now - self._fetched_at >= FETCH_GAP_S:
            self._fetched_at = now
            answer = await self.guest.change(self._broker.bundles.answer, fetch, spec.agent)
            LOG.info("%r asks for the bundle: %s", self.guest.name, answer.refusal or "sent")
            self.no_bundle = answer.refusal
            if channel.fetch is fetch:
                channel.fetch = None
                channel.stream(answer.text)

    async def _answer(self, channel: Channel, report: Report, is_new: bool) -> bool:
        """Returns whether the guest is still short of what it may have."""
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

        missing = min(report.want, self._limit) - account.entry.held.bit_count()
        grant = await self.guest.change(account.grant, missing) if missing > 0 else 0
        terms = self._terms()
        if grant or terms != replace(self._offer, token=0, grant=0):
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
        self._offered_at = time.monotonic()
        channel.send(self._offer)
