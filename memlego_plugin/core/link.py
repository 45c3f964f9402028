# SPDX-License-Identifier: Apache-2.0
"""The state of the connection to one guest's daemon. `loops.session` serves it."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from memlego_plugin.host.channel.connection import Channel
from memlego_plugin.host.channel.protocol import Offer, Report
from memlego_plugin.policy.model import Sample, Tuning

# An idle daemon speaks every 8 s.
QUIET_S = 20.0

T = TypeVar("T")


@dataclass
class Latest(Generic[T]):
    """The last message of one type. Each says everything, and holds until the daemon is silent."""

    message: T | None = None
    heard_at: float = -math.inf

    def set(self, message: T, now: float) -> None:
        self.message, self.heard_at = message, now

    def get(self, now: float) -> T | None:
        return self.message if now - self.heard_at < QUIET_S else None


@dataclass(frozen=True)
class Hints:
    """What a daemon says of its guest's memory. One brick publishes these for all the others."""

    is_configured: bool
    is_prompt: bool
    """It speaks up as soon as anything changes."""
    can_hotplug: bool
    spill_mb: int
    """What the guest can still move to its own swap."""
    stalled: float
    """The part of the time in which some task waits for memory."""
    refine: Callable[[float, int, int, Sample, Tuning], Sample]
    """Improves on a sample, given the time, the guest's RAM and its hot-plugged RAM."""


@dataclass
class Link:
    has_window: bool
    """Without one, no chunks are offered."""
    task: asyncio.Task[None] = field(init=False)
    channel: Channel | None = None
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    offer: Offer | None = None
    """The last one that was sent."""
    confirmed: Report | None = None
    """The last report, if it has seen that offer."""
    no_bundle: str | None = None
    """Why the guest's last fetch got none."""
    fault: str | None = None
    """What the guest is in quarantine for."""
