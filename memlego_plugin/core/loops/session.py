# SPDX-License-Identifier: Apache-2.0
"""Serving one guest's link, which mends itself and carries every brick's messages."""

import asyncio
import logging
import time
from contextlib import closing, suppress
from pathlib import Path

from memlego_plugin.core import rest
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.link import Link
from memlego_plugin.core.loops import bundles
from memlego_plugin.core.loops.grants import Grants
from memlego_plugin.core.run import Run
from memlego_plugin.core.state import HostState
from memlego_plugin.core.tasks import wait_for
from memlego_plugin.host.channel.connection import Channel
from memlego_plugin.host.channel.protocol import Incoming, ProtocolError

LOG = logging.getLogger(__name__)

QUARANTINE_S = 30.0
FETCH_GAP_S = 5.0
_RECONNECT_S = 1.0
_SHORT_POLL_S = 0.1
_WAITING_POLL_S = 1.0


def connect(host: HostState, guest: Guest, run: Run, path: Path, has_window: bool) -> None:
    link = run.link = Link(has_window)
    link.task = asyncio.create_task(_Session(host, guest, run, link).stay_connected(path))


class _Session:
    def __init__(self, host: HostState, guest: Guest, run: Run, link: Link) -> None:
        self._host = host
        self._guest = guest
        self._link = link
        self._bricks = list(guest.bricks.values())
        self._receivers = {b.receives: b.of(guest) for b in host.bricks if b.receives}
        self._grants = Grants(host, guest, run, link) if link.has_window else None
        self._fetched_at = -FETCH_GAP_S

    async def stay_connected(self, path: Path) -> None:
        guest = self._guest
        while True:
            pause_s = _RECONNECT_S
            try:
                with suppress(ConnectionError):
                    await self._serve(path)
            except FileNotFoundError:
                pause_s *= self._host.poll_factor
            except ProtocolError as error:
                LOG.warning("%r is ignored for %d s, for %s", guest.name, QUARANTINE_S, error)
                self._link.fault = str(error)
                await asyncio.sleep(QUARANTINE_S)
                self._link.fault = None
            except OSError as error:
                LOG.warning("Cannot serve the window of %r: %s", guest.name, error)
            except Exception:
                LOG.exception("The link to %r failed", guest.name)
            await asyncio.sleep(pause_s)

    async def _serve(self, path: Path) -> None:
        guest, link, grants = self._guest, self._link, self._grants
        channel = Channel(link.wake.set, self._receivers, self._deliver)
        await channel.connect(path)
        try:
            with closing(channel):
                link.channel = channel
                if grants:
                    grants.offer(channel)
                while True:
                    channel.check()
                    await self._answer_fetch(channel)
                    for brick in self._bricks:
                        brick.send(channel, time.monotonic())
                    soon = grants and await grants.answer(channel)
                    waits = channel.fetch or guest.frozen or guest.awaits_admission
                    pause_s = _WAITING_POLL_S if waits else rest.until_next_s()
                    await wait_for(link.wake, _SHORT_POLL_S if soon else pause_s)
        finally:
            link.channel = None
            self._forget_daemon()

    def _deliver(self, message: Incoming) -> None:
        self._receivers[type(message)].on_message(message, time.monotonic())

    def _forget_daemon(self) -> None:
        for brick in self._bricks:
            brick.on_disconnect()

    async def _answer_fetch(self, channel: Channel) -> None:
        guest, fetch, now = self._guest, channel.fetch, time.monotonic()
        if fetch:
            self._forget_daemon()
        if fetch and (spec := guest.spec) and now - self._fetched_at >= FETCH_GAP_S:
            self._fetched_at, directory = now, self._host.settings.bundle_dir
            answer = await guest.call_pool(bundles.answer, directory, fetch, spec.agent)
            LOG.info("%r asks for the bundle: %s", guest.name, answer.refusal or "sent")
            self._link.no_bundle = answer.refusal
            if channel.fetch is fetch:
                channel.fetch = None
                channel.stream(answer.text)
