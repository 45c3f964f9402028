# SPDX-License-Identifier: Apache-2.0
"""The grant protocol, by which a guest gets and gives back the chunks of its window.

Each offer carries a new token, and each report repeats the last token applied.
A report with the latest token has therefore seen every grant, and a chunk that
it leaves out is free for certain. Any other report proves nothing and frees nothing.
After an image has been loaded, which may bring any chunks, the first such report is believed.
"""

import secrets
import time
from dataclasses import replace

from memlego_plugin.core.guest import Guest
from memlego_plugin.core.guest_brick import WindowUser
from memlego_plugin.core.link import Link
from memlego_plugin.core.run import Run
from memlego_plugin.core.state import HostState
from memlego_plugin.host import procfs
from memlego_plugin.host.channel.connection import Channel
from memlego_plugin.host.channel.protocol import Offer, ProtocolError, Report

_ANSWER_S = 2.0


class Grants:
    """The host's end, for one link."""

    def __init__(self, host: HostState, guest: Guest, run: Run, link: Link) -> None:
        self._host = host
        self._guest = guest
        self._run = run
        self._link = link
        self._users = [brick for brick in guest.bricks.values() if isinstance(brick, WindowUser)]
        self._offered_at = 0.0
        self._answered: Report | None = None
        self._requested: object = None
        self._address: int | None = None
        """Of the window, in QEMU."""

    def offer(self, channel: Channel, grant: int = 0) -> None:
        offer = replace(self._terms(), token=secrets.randbits(63) + 1, grant=grant)
        self._link.offer, self._link.confirmed, self._offered_at = offer, None, time.monotonic()
        channel.send(offer)

    async def answer(self, channel: Channel) -> bool:
        """Returns whether the guest is still short of what it may have."""
        report, guest, offer = channel.report, self._guest, self._link.offer
        # A report can outlast a window that was unplugged.
        if not (report and offer and guest.account.entry.window_mb):
            return False
        if guest.frozen or guest.awaits_admission or not self._split():
            return False
        is_new, self._answered = report is not self._answered, report
        if report.token != offer.token:
            # No token is a new daemon. An old one, for long, is a lost offer.
            if is_new and (not report.token or time.monotonic() - self._offered_at > _ANSWER_S):
                self.offer(channel)
            return False
        if not report.knows_chunks or not (self._run.chunks_known or await self._adopt(report)):
            return False
        self._link.confirmed = report
        await self._release(report)

        grant, held = 0, guest.account.entry.held
        for user in self._users:
            # A guest that waits for one user's chunks does not wait for the next one's too.
            grant = grant or await user.grow(report)
        if grant or self._terms() != replace(offer, token=0, grant=0):
            self.offer(channel, grant)
        if (new := guest.account.entry.held & ~held) and self._run.pid:
            await guest.call_pool(self._map_ahead, self._run.pid, new)
        return any(user.is_short for user in self._users)

    def _map_ahead(self, qemu: int, granted: int) -> None:
        account = self._guest.account
        self._address = self._address or procfs.address_of(qemu, account.window.path)
        if self._address:
            account.map_ahead(qemu, self._address, granted)

    def _split(self) -> bool:
        """Returns whether its users have limits. If not, the next split wakes the link."""
        requests = [(user, user.pool_request(time.monotonic())) for user in self._users]
        # Each decision splits the pool too, and that takes a look at every guest.
        is_due = requests != self._requested or any(user.is_short for user in self._users)
        if is_due and self._host.allocator.split_unless_resting():
            self._requested = requests
        for user in self._users:
            user.is_short = False
        return all(user.limit is not None for user, request in requests if request)

    async def _adopt(self, report: Report) -> bool:
        account = self._guest.account
        if report.held >> account.entry.window_chunks:
            raise ProtocolError("claiming chunks that it was not granted")

        def adopt() -> bool:
            if report.held & ~account.entry.held:
                account.forget_revocable()
            account.adopt(report.held)
            return True

        self._run.chunks_known = bool(await self._guest.punch(self._run, adopt))
        return self._run.chunks_known

    async def _release(self, report: Report) -> None:
        account = self._guest.account
        if report.held & ~account.entry.held and not any(user.revokes() for user in self._users):
            raise ProtocolError("claiming chunks that it was not granted")
        if report.want > account.entry.window_chunks:
            raise ProtocolError(f"wanting {report.want} chunks, more than its window has")
        if account.entry.held & ~report.held:
            before = {user: user.held_chunks() for user in self._users}
            await self._guest.punch(self._run, account.keep, report.held)
            for user, chunks in before.items():
                user.on_release(chunks)

    def _terms(self) -> Offer:
        offer = Offer(0, self._guest.account.entry.window_mb, 0, 0)
        for user in self._users:
            offer = user.amend(offer)
        return offer
