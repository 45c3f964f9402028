# SPDX-License-Identifier: Apache-2.0
"""What an operator should hear of: a host out of donors, and a guest that stops cooperating."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping

from memlego_plugin.core import accounting
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.state import HostState

LOG = logging.getLogger(__name__)

OUT_OF_DONORS = "memlego.host.out_of_donors"
UNCOOPERATIVE = "memlego.guest.uncooperative"
REPEAT_S = 600.0
_POLL_S = 1.0

Notify = Callable[[str, Mapping[str, object]], None]


class Alerts:
    def __init__(self, host: HostState, notify: Notify | None) -> None:
        self._host = host
        self._notify = notify
        self._sent_at: dict[tuple[str, str], float] = {}

    async def run(self) -> None:
        while True:
            await self._host.rest.sleep(_POLL_S * self._host.poll_factor)
            self._check(time.monotonic())

    def _check(self, now: float) -> None:
        host = self._host
        self._sent_at = {key: at for key, at in self._sent_at.items() if now - at < REPEAT_S}
        starved = [host.guests[key] for key in host.starved if key in host.guests]
        newly_starved = [guest for guest in starved if self._is_news(guest, OUT_OF_DONORS, now)]
        if newly_starved:
            LOG.warning("Out of donors for %r", [guest.name for guest in starved])
            self._send(
                OUT_OF_DONORS,
                budget_mb=host.settings.budget_mb,
                used_mb=accounting.used_mb(host),
                guests=[{"uuid": guest.uuid, "name": guest.name} for guest in starved],
            )
        for guest in () if host.settings.observes else host.guests.values():
            for reason, detail in _misbehaviour(guest, now):
                if self._is_news(guest, reason, now):
                    LOG.warning("%r does not cooperate: %s", guest.name, detail)
                    host.events.add(guest, "alert", f"does not cooperate: {detail}")
                    self._send(
                        UNCOOPERATIVE,
                        uuid=guest.uuid,
                        name=guest.name,
                        reason=reason,
                        detail=detail,
                    )

    def _is_news(self, guest: Guest, what: str, now: float) -> bool:
        return self._sent_at.setdefault((guest.uuid, what), now) == now

    def _send(self, event: str, **payload: object) -> None:
        if self._notify:
            self._notify(event, payload)


def _misbehaviour(guest: Guest, now: float) -> Iterator[tuple[str, str]]:
    if guest.link and guest.link.fault:
        yield "protocol", f"its channel is closed for {guest.link.fault}"
    if guest.run and guest.run.flagged:
        yield "confined", f"it is held to its share of {guest.run.standing.share_mb} MiB"
    for brick in guest.bricks.values():
        yield from brick.misbehaviour(now)
