# SPDX-License-Identifier: Apache-2.0
"""What has happened to guests and to the host, on its way to the journal."""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from memlego_plugin.core.event import Event
from memlego_plugin.core.guest import Guest

LOG = logging.getLogger(__name__)

# For each guest, between two writes.
_MOST_MOVES = 5
_MOST_EVENTS = 50


class EventLog:
    def __init__(self) -> None:
        self._waiting: defaultdict[Guest | None, list[Event]] = defaultdict(list)

    def add(self, guest: Guest | None, kind: str, text: str, **inputs: object) -> None:
        """With no guest, it is the host's."""
        if len(waiting := self._waiting[guest]) < _MOST_EVENTS:
            waiting.append(Event(time.time(), kind, text, inputs))

    def tell(self, guest: Guest | None, kind: str, text: str) -> None:
        """For the log as well."""
        LOG.info("%s: %s", repr(guest.name) if guest else "This host", text)
        self.add(guest, kind, text)

    def move(
        self,
        guest: Guest,
        kind: str,
        why: str,
        sizes: tuple[int, int],
        inputs: Mapping[str, object],
    ) -> None:
        """Memory is handed over in many small steps, which count as one with the first's inputs."""
        waiting, (from_mb, to_mb) = self._waiting[guest], sizes
        last = waiting[-1] if waiting else None
        if last and last.kind == kind and (last.text == why or len(waiting) >= _MOST_MOVES):
            waiting[-1] = replace(last, inputs={**last.inputs, "to_mb": to_mb})
        else:
            guest.totals["resizes"] += 1
            self.add(guest, kind, why, from_mb=from_mb, to_mb=to_mb, **inputs)

    def take(self) -> list[tuple[Guest | None, Event]]:
        waiting, self._waiting = self._waiting, defaultdict(list)
        return [(guest, event) for guest, events in waiting.items() for event in events]
