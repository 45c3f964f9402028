# SPDX-License-Identifier: Apache-2.0
"""What one guest's daemon says of its memory, within the bounds of what the host knows."""

import math

from memlego_plugin.bricks.demand.messages import Pressure, PressureFlag
from memlego_plugin.core.link import Latest
from memlego_plugin.host.token_bucket import TokenBucket
from memlego_plugin.policy.model import Sample, Tuning

ASKS_PER_SECOND = 4
ASK_BURST = 100
_ASKING_S = 1.5
_OVERRULED_S = 2.5


class Daemon:
    def __init__(self) -> None:
        self.said: Latest[Pressure] = Latest()
        self.asked_at: float | None = None
        """When it began to ask, if the policy has yet to hear of that."""
        self.throttled = 0
        self._asks = TokenBucket(ASKS_PER_SECOND, ASK_BURST)

    def hear(self, pressure: Pressure, now: float) -> bool:
        """Returns whether it is an ask that is to be answered at once."""
        self.said.set(pressure, now)
        if PressureFlag.ASKS not in pressure.flags:
            return False
        if not self._asks.take(now):
            self.throttled += 1
            return False
        self.asked_at = self.asked_at or now
        return True

    def sample(
        self, now: float, ram_mb: int, burst_mb: int, balloon: Sample, tuning: Tuning
    ) -> Sample:
        """Its figures, or else the `balloon` driver's. Silence means that they still hold."""
        said, age_s = self.said.get(now), now - self.said.heard_at
        if not said or PressureFlag.HAS_TERMS not in said.flags or said.ballooned_mb >= ram_mb:
            return balloon
        # Its own size goes with its other figures, which the host's would not in mid-move.
        size_mb = ram_mb - said.ballooned_mb + min(said.burst_mb, burst_mb)
        available_mb = min(said.available_mb, size_mb)
        # A live daemon would have told of such a change.
        change_mb = abs(balloon.available_mb - available_mb)
        overruled = change_mb > max(2 * tuning.dead_band_mb, size_mb // 16)
        if overruled and balloon.taken_at - self.said.heard_at > _OVERRULED_S:
            return balloon

        asks = PressureFlag.ASKS in said.flags and age_s < _ASKING_S
        swap_room_mb = max(0, said.swap_free_mb - round(tuning.cushion_free * size_mb))
        scanned = PressureFlag.SCANNED in said.flags
        return Sample(
            taken_at=self.said.heard_at + math.floor(age_s),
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
