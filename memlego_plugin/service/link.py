# SPDX-License-Identifier: Apache-2.0
"""The connection to one guest's daemon, which mends itself and carries every brick's messages."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from memlego_plugin.host.channel.connection import Channel
from memlego_plugin.host.channel.protocol import Caching, Pipes, Pressure, ProtocolError, Report
from memlego_plugin.service.bundles import Bundles
from memlego_plugin.service.demand import QUIET_S, Daemon
from memlego_plugin.service.guest import Guest, wait_for
from memlego_plugin.service.membership import Membership

LOG = logging.getLogger(__name__)

QUARANTINE_S = 30.0
SILENCE_S = 10.0
FETCH_GAP_S = 5.0
_RECONNECT_S = 1.0
_SHORT_POLL_S = 0.1
_WAITING_POLL_S = 1.0
_IDLE_POLL_S = 10.0


class Link:
    """Lasts as long as one QEMU."""

    def __init__(
        self, guest: Guest, path: Path, bundles: Bundles, on_pressure: Callable[[bool], None] | None
    ) -> None:
        self.guest = guest
        self.no_bundle: str | None = None
        """Why the guest's last fetch got none."""
        self.fault: str | None = None
        """What the guest is in quarantine for."""
        self._bundles = bundles
        self._on_pressure = on_pressure
        self._fetched_at = -FETCH_GAP_S
        self._channel: Channel | None = None
        self._news = asyncio.Event()
        self._daemon = guest.run.daemon if guest.run else Daemon()
        self._membership = guest.run.membership if guest.run else Membership()
        self._daemon.wake_link = self._membership.wake_link = self._news.set
        self.task = asyncio.create_task(self._stay_connected(path))

    def report(self) -> Report | None:
        """The daemon's last word, unless it has fallen silent."""
        channel, now = self._channel, time.monotonic()
        silence_s = QUIET_S if self._daemon.pressure(now) else SILENCE_S
        heard = channel and now - channel.heard_at < silence_s
        return channel.report if channel and heard else None

    def wake(self) -> None:
        """The guest's terms may have changed."""
        self._news.set()

    def _greet(self, channel: Channel) -> None:
        """For a subclass: the channel has just opened."""

    def _hear_caching(self, caching: Caching) -> None:
        """For a subclass."""

    async def _attend(self, channel: Channel) -> bool:
        """For a subclass: there may be news. Returns whether to be called again soon."""
        return False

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
        channel = Channel(self._news.set, self._hear, self._hear_pipes, self._hear_caching)
        await channel.connect(path)
        try:
            with closing(channel):
                self._channel = channel
                self._greet(channel)
                while True:
                    channel.check()
                    await self._answer_fetch(channel)
                    self._daemon.answer(channel)
                    self._membership.answer(channel)
                    soon = await self._attend(channel)
                    guest = self.guest
                    waits = channel.fetch or guest.frozen or guest.awaits_admission
                    pause_s = _WAITING_POLL_S if waits else _IDLE_POLL_S
                    await wait_for(self._news, _SHORT_POLL_S if soon else pause_s)
        finally:
            self._channel = None
            self._forget_daemon()

    def _forget_daemon(self) -> None:
        self._daemon.forget()
        self._membership.forget()

    def _hear_pipes(self, pipes: Pipes) -> None:
        if self._membership.hear(pipes, time.monotonic()):
            self.guest.wake.set()

    def _hear(self, pressure: Pressure) -> None:
        urgent = self._daemon.hear(pressure, time.monotonic()) and self.guest.has_demand
        if self._on_pressure:
            self._on_pressure(urgent)

    async def _answer_fetch(self, channel: Channel) -> None:
        fetch, spec, now = channel.fetch, self.guest.spec, time.monotonic()
        if fetch:
            self._forget_daemon()
        if fetch and spec and now - self._fetched_at >= FETCH_GAP_S:
            self._fetched_at = now
            answer = await self.guest.change(self._bundles.answer, fetch, spec.agent)
            LOG.info("%r asks for the bundle: %s", self.guest.name, answer.refusal or "sent")
            self.no_bundle = answer.refusal
            if channel.fetch is fetch:
                channel.fetch = None
                channel.stream(answer.text)
