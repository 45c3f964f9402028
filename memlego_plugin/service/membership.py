# SPDX-License-Identifier: Apache-2.0
"""The pipe brick's host side: what one guest's daemon is told of its group, and says back."""

import math
import time
from collections.abc import Callable

from memlego_plugin.bricks.pipe.doorbell_client import Seat
from memlego_plugin.host.channel.connection import Channel
from memlego_plugin.host.channel.protocol import Pipes, Roster
from memlego_plugin.service.demand import QUIET_S

_REPEAT_S = 1.0


class Membership:
    """Lasts as long as one QEMU."""

    def __init__(self) -> None:
        self.seat: Seat | None = None
        """Once its QEMU has the region, and while the doorbell server knows of that."""
        self.roster: Roster | None = None
        """None until the agent knows, so that a new one does not part the members."""
        self.refusal: str | None = None
        self.not_before = 0.0
        """For the next try at plugging or unplugging."""
        self.owed_since: float | None = None
        """Since when it has been asked to give the region up."""
        self.has_stale_watches: bool | None = None
        """None until the agent knows."""
        self.wake_link: Callable[[], None] = lambda: None
        self._said: Pipes | None = None
        self._heard_at = self._sent_at = -math.inf
        self._sent: Roster | None = None

    def forget(self) -> None:
        """The channel has closed, or the guest has rebooted."""
        self._said = self._sent = None

    def pipes(self, now: float) -> Pipes | None:
        return self._said if now - self._heard_at < QUIET_S else None

    def hear(self, pipes: Pipes, now: float) -> bool:
        """Returns whether its module has come or gone."""
        before = self.pipes(now)
        self._said, self._heard_at = pipes, now
        return not before or before.status is not pipes.status

    def set_roster(self, roster: Roster) -> None:
        if roster != self.roster:
            self.roster = roster
            self.wake_link()

    def answer(self, channel: Channel) -> None:
        now = time.monotonic()
        said = self.pipes(now)
        if not said or not self.roster or said.token == self.roster.token:
            return
        if self.roster != self._sent or self._heard_at > self._sent_at + _REPEAT_S:
            self._sent, self._sent_at = self.roster, now
            channel.send(self.roster)
