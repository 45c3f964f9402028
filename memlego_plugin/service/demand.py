# SPDX-License-Identifier: Apache-2.0
"""The demand brick's host side: what one guest's daemon says of its memory, and is told."""

import math
import time
from collections.abc import Callable

from memlego_plugin.host.channel.connection import Channel
from memlego_plugin.host.channel.protocol import Pressure, PressureFlag, Terms
from memlego_plugin.host.token_bucket import Allowance
from memlego_plugin.policy.model import Sample, Tuning

# An idle daemon speaks every 8 s.
QUIET_S = 20.0
ASKS_PER_SECOND = 4
ASK_BURST = 100
_TERMS_GAP_S = 1.0
_ASKING_S = 1.5
_OVERRULED_S = 2.5


class Daemon:
    """Lasts as long as one QEMU. Only the latest word is kept: each says everything."""

    def __init__(self) -> None:
        self.heard_at = -math.inf
        self.asked_at: float | None = None
        """When it began to ask, if the policy has yet to hear of that."""
        self.throttled = 0
        self.wake_link: Callable[[], None] = lambda: None
        self._pressure: Pressure | None = None
        self._asks = Allowance(ASKS_PER_SECOND, ASK_BURST)
        self._terms: Terms | None = None
        self._sent: Terms | None = None
        self._sent_at = -math.inf

    def forget(self) -> None:
        """The channel has closed, or the guest has rebooted."""
        self._pressure = self._sent = self.asked_at = None

    def pressure(self, now: float) -> Pressure | None:
        return self._pressure if now - self.heard_at < QUIET_S else None

    def says(self, flag: PressureFlag, now: float) -> bool:
        pressure = self.pressure(now)
        return pressure is not None and flag in pressure.flags

    def hear(self, pressure: Pressure, now: float) -> bool:
        """Returns whether it is an ask that is to be answered at once."""
        self._pressure, self.heard_at = pressure, now
        if PressureFlag.ASKS not in pressure.flags:
            return False
        if not self._asks.take(now):
            self.throttled += 1
            return False
        self.asked_at = self.asked_at or now
        return True

    def set_terms(self, terms: Terms) -> None:
        if terms != self._terms:
            self._terms = terms
            self.wake_link()

    def answer(self, channel: Channel) -> None:
        """Whatever else has the port, such as an older daemon, is sent no terms."""
        now = time.monotonic()
        if not self._terms or not self.pressure(now):
            return
        is_new = not self.says(PressureFlag.HAS_TERMS, now)
        if self._terms != self._sent or (is_new and self.heard_at > self._sent_at + _TERMS_GAP_S):
            self._sent, self._sent_at = self._terms, now
            channel.send(self._terms)

    def sample(
        self, now: float, ram_mb: int, burst_mb: int, balloon: Sample, tuning: Tuning
    ) -> Sample:
        """Its figures, or else the `balloon` driver's. Silence means that they still hold."""
        said, age_s = self.pressure(now), now - self.heard_at
        if not said or PressureFlag.HAS_TERMS not in said.flags or said.ballooned_mb >= ram_mb:
            return balloon
        # Its own size goes with its other figures, which the host's would not in mid-move.
        size_mb = ram_mb - said.ballooned_mb + min(said.movable_mb, burst_mb)
        available_mb = min(said.available_mb, size_mb)
        # A live daemon would have told of such a change.
        change_mb = abs(balloon.available_mb - available_mb)
        overruled = change_mb > max(2 * tuning.dead_band_mb, size_mb // 16)
        if overruled and balloon.taken_at - self.heard_at > _OVERRULED_S:
            return balloon

        asks = PressureFlag.ASKS in said.flags and age_s < _ASKING_S
        swap_room_mb = max(0, said.swap_free_mb - round(tuning.cushion_free * size_mb))
        scanned = PressureFlag.SCANNED in said.flags
        return Sample(
            taken_at=self.heard_at + math.floor(age_s),
            size_mb=size_mb,
            available_mb=available_mb,
            free_mb=min(said.free_mb, size_mb),
            # A donor swaps out too, and one that pages in earnest asks.
            fault_mb_s=said.refault_kb_s / 1024 * asks,
            swap_out_mb_s=said.swap_out_kb_s / 1024 * asks,
            prompt=True,
            asks=asks,
            cold_mb=min(said.cold_anon_mb, swap_room_mb) if scanned else None,
            hot_cache_mb=said.hot_file_mb,
            swapped_mb=said.swapped_mb,
            stalled=min(said.stall_percent / 100, 1) * asks,
            growth_mb_s=said.growth_kb_s / 1024 * (age_s < _ASKING_S),
        )
