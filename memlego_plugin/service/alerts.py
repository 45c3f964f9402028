# SPDX-License-Identifier: Apache-2.0
"""What an operator should hear of: a host out of donors, and a guest that stops cooperating."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping

from memlego_plugin.service.balancer import Balancer
from memlego_plugin.service.books import Books, is_mute
from memlego_plugin.service.groups import RELEASE_S
from memlego_plugin.service.guest import Guest
from memlego_plugin.service.swap import SwapBroker

LOG = logging.getLogger(__name__)

OUT_OF_DONORS = "memlego.host.out_of_donors"
UNCOOPERATIVE = "memlego.guest.uncooperative"
REPEAT_S = 600.0
_POLL_S = 1.0

Notify = Callable[[str, Mapping[str, object]], None]


class Alerts:
    def __init__(
        self, books: Books, broker: SwapBroker, balancer: Balancer, notify: Notify | None
    ) -> None:
        self._books = books
        self._broker = broker
        self._balancer = balancer
        self._notify = notify
        self._sent_at: dict[tuple[str, str], float] = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_S * self._books.stretch)
            self._look(time.monotonic())

    def _look(self, now: float) -> None:
        books = self._books
        self._sent_at = {key: at for key, at in self._sent_at.items() if now - at < REPEAT_S}
        starved = [books.guests[key] for key in self._balancer.starved if key in books.guests]
        newly_starved = [guest for guest in starved if self._is_news(guest, OUT_OF_DONORS, now)]
        if newly_starved:
            LOG.warning("Out of donors for %r", [guest.name for guest in starved])
            self._send(
                OUT_OF_DONORS,
                budget_mb=books.settings.budget_mb,
                used_mb=books.used_mb(),
                guests=[{"uuid": guest.uuid, "name": guest.name} for guest in starved],
            )
        for guest in () if books.settings.observes else books.guests.values():
            for reason, detail in self._grievances(guest, now):
                if self._is_news(guest, reason, now):
                    LOG.warning("%r does not cooperate: %s", guest.name, detail)
                    books.events.add(guest, "alert", f"does not cooperate: {detail}")
                    self._send(
                        UNCOOPERATIVE,
                        uuid=guest.uuid,
                        name=guest.name,
                        reason=reason,
                        detail=detail,
                    )

    def _grievances(self, guest: Guest, now: float) -> Iterator[tuple[str, str]]:
        link = self._broker.links.get(guest.uuid)
        if link and link.fault:
            yield "protocol", f"its channel is closed for {link.fault}"
        if guest.spec and is_mute(guest):
            yield "silent", "its balloon driver sends no statistics"
        if guest.run and guest.run.history and now < guest.run.history.stuck_until:
            yield "keeps-memory", "it keeps memory that it was asked for, or has taken it back"
        if guest.run and guest.run.flagged:
            yield "confined", f"it is held to its share of {guest.run.standing.share_mb} MiB"
        owed_since = guest.run.membership.owed_since if guest.run else None
        if owed_since and now - owed_since > RELEASE_S:
            yield "keeps-region", "it keeps the region of a trust group that it has left"

    def _is_news(self, guest: Guest, what: str, now: float) -> bool:
        return self._sent_at.setdefault((guest.uuid, what), now) == now

    def _send(self, event: str, **payload: object) -> None:
        if self._notify:
            self._notify(event, payload)
