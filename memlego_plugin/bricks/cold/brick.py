# SPDX-License-Identifier: Apache-2.0
"""Keeping the headroom by paging guests out."""

import asyncio
import math
import os
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from memlego_plugin.bricks.cold import overhead
from memlego_plugin.bricks.cold.ages import Ages, Oldest, keep_aging
from memlego_plugin.bricks.cold.growth import GrowthWatch
from memlego_plugin.bricks.cold.guest import GuestCold
from memlego_plugin.bricks.cold.limits import Limits
from memlego_plugin.bricks.cold.prefetch import Prefetcher
from memlego_plugin.bricks.cold.survey import Survey
from memlego_plugin.core import accounting, rest
from memlego_plugin.core.brick import Brick, Metric, Plan
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.state import HostState, Paging
from memlego_plugin.core.tasks import Loop, Worker
from memlego_plugin.host import cgroups, lru_gen
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.policy import cold
from memlego_plugin.spec import Spec

_SURVEY_S = 2.0
# A change of this part of the headroom is worth a look at every guest.
_NEWS_PART = 1 / 4
_RECLAIMERS = 4
# For guests that thrash. Beyond that they reclaim for themselves, in their own share of the CPU.
_MOST_CORES = (os.cpu_count() or 1) / 8
# The journal gets one entry for all that was taken from a guest in this long.
_JOURNAL_S = 60.0


class Cold(Brick[GuestCold]):
    name = "cold"
    per_guest = GuestCold
    metrics = (
        Metric.of_size("cold", "cold_mb", "Guests' memory that is in zswap or in the host's swap."),
        Metric.of_size("headroom", "headroom_mb", "What the cold brick keeps free in the budget."),
        Metric.of_size("guest_cold", "cold_mb", "What the host has paged out of it."),
        Metric(
            "guest_cold_refaulted_bytes",
            "What it has read back of that.",
            lambda g: g["cold"]["refaulted_mb"] << 20 if g["cold"] else 0,
            is_counter=True,
        ),
    )

    def __init__(self, host: HostState) -> None:
        super().__init__(host)
        self._in_thread = Worker("cgroups")
        self._reclaimers = ThreadPoolExecutor(_RECLAIMERS, "reclaim")
        self._state = cold.State()
        self._unjournaled: Counter[str] = Counter()
        self._journaled_at = -math.inf
        self._is_behind = False
        self._survey = Survey(host, self._in_thread)
        self._prefetcher = Prefetcher(host)
        self._growth = GrowthWatch(self._prefetcher.begin)

    def wanted(self, spec: Spec) -> bool:
        return self.host.paging is not None

    def unavailable(self) -> str | None:
        return self._survey.obstacle

    def loops(self) -> Sequence[Loop]:
        def all_ages() -> list[Ages]:
            return [self.of(guest).ages for guest in self.host.guests.values()]

        return [self._run, partial(keep_aging, self.host, all_ages), self._growth.run]

    def decide(self, plan: Plan) -> None:
        """A guest that thrashes in the host's swap is as starved as one behind a balloon."""
        host, thrash = self.host, self.host.settings.tuning.thrash_stalled
        if host.paging and plan.now < self._state.contended_until:
            thrashing = [key for key, part in self._state.pressures.items() if part >= thrash]
            host.starved = tuple(dict.fromkeys([*host.starved, *thrashing]))
        if host.paging and any(map(self._is_new, host.guests.values())):
            self._growth.news.set()

    def add_status(self, status: dict[str, Any]) -> None:
        paging = self.host.paging
        status["host"] |= {
            "cold_mb": sum(guest["cold_mb"] for guest in status["guests"]),
            "headroom_mb": paging.headroom_mb if paging else 0,
            "contended": bool(paging) and time.monotonic() < self._state.contended_until,
        }

    async def _run(self) -> None:
        host, limits = self.host, Limits(self.host, self._in_thread)
        await host.complete.wait()
        while True:
            running = await self._survey.take([*map(self.of, host.guests.values())])
            if host.paging:
                overhead.charge(host, host.paging, running)
            await limits.follow(running)
            self._growth.follow({cgroups.top_of(own.group) for own in running if own.group})
            began, cpu_s, is_calm = time.monotonic(), time.process_time(), self._is_calm()
            self._prefetcher.direct(running if is_calm else ())
            if not (paging := host.paging):
                await asyncio.sleep(_SURVEY_S * host.poll_factor)
            elif not await self._reclaim(paging, running):
                await self._await_news(paging, running)
            elif not is_calm:
                least_s = min((time.process_time() - cpu_s) / _MOST_CORES, 2 * _SURVEY_S)
                await asyncio.sleep(began + least_s - time.monotonic())

    async def _reclaim(self, paging: Paging, running: Sequence[GuestCold]) -> bool:
        """Returns whether more is needed at once."""
        host, now, free_mb = self.host, time.monotonic(), accounting.free_mb(self.host)
        holders = [own.holder(own.usage, now) for own in running if own.usage]
        decision = cold.decide(
            now, host.settings.budget_mb, free_mb, holders, self._state, host.settings.tuning
        )
        self._state, paging.headroom_mb = decision.state, decision.headroom_mb
        self._is_behind = decision.is_behind
        for own in running:
            self._publish(own, decision, now)
        takes = ((own, decision.takes_mb.get(own.guest.uuid, 0)) for own in running)
        await asyncio.gather(*(self._take(own, size_mb) for own, size_mb in takes if size_mb))
        self._journal(running, now, free_mb, paging.headroom_mb)
        return bool(decision.takes_mb) and free_mb < paging.headroom_mb // 2

    def _publish(self, own: GuestCold, decision: cold.Decision, now: float) -> None:
        guest = own.guest
        if not (run := guest.run):
            return
        before, share_mb = run.fair_mb, decision.shares_mb.get(guest.uuid)
        run.fair_mb = share_mb and share_mb - self.host.settings.overhead_mb
        run.paging_stall = decision.state.pressures[guest.uuid]
        run.active_mb = own.active_mb(own.usage, run.paging_stall, now) if own.usage else None
        if run.is_squeezed != (guest.uuid in decision.short):
            run.is_squeezed = not run.is_squeezed
            self.host.note_change()
        if (before is None) != (run.fair_mb is None):
            # Figures that did for a guest that was left alone are too old to shrink it by.
            run.sampler.period_s = 0.0
            guest.wake.set()
            self.host.note_change()

    async def _take(self, own: GuestCold, size_mb: int) -> None:
        """From its oldest generation if that is cold. Otherwise the kernel takes what it must."""
        assert own.group
        tuning, oldest, taken_mb = self.host.settings.tuning, own.ages.oldest(), 0
        if oldest and oldest.idle_s < tuning.cold_s:
            oldest = None
        # The group goes with its QEMU.
        with suppress(OSError):
            work = partial(_page_out, own.group, oldest, size_mb)
            taken_mb = await asyncio.get_running_loop().run_in_executor(self._reclaimers, work)
        if taken_mb:
            own.taken_mb += taken_mb
            self._unjournaled[own.guest.uuid] += taken_mb
        elif oldest:
            own.ages.spend(oldest)
        else:
            own.rests_until = time.monotonic() + tuning.stuck_window_s

    def _journal(
        self, running: Sequence[GuestCold], now: float, free_mb: int, headroom_mb: int
    ) -> None:
        if self._unjournaled and now > self._journaled_at + _JOURNAL_S:
            for own in running:
                if taken_mb := self._unjournaled[own.guest.uuid]:
                    inputs = {"free_mb": free_mb, "headroom_mb": headroom_mb}
                    inputs["cold_mb"] = own.usage.paged_mb if own.usage else 0
                    text = f"has had {taken_mb} MiB paged out by the host, to keep the headroom"
                    self.host.events.add(own.guest, self.name, text, **inputs)
            self._unjournaled, self._journaled_at = Counter(), now

    async def _await_news(self, paging: Paging, running: Sequence[GuestCold]) -> None:
        """Between surveys, only the sum of all guests is watched."""
        wait_s = _SURVEY_S * self.host.poll_factor
        is_squeezed = any(own.guest.run and own.guest.run.is_squeezed for own in running)
        if self._is_behind:
            wait_s = _SURVEY_S / 2
        elif self.host.rest.is_on and self._is_calm() and not is_squeezed:
            wait_s = rest.until_next_s()
        await self._growth.wait(paging.headroom_mb * _NEWS_PART, wait_s)

    def _is_calm(self) -> bool:
        state = self._state
        return state.thrashing_since == math.inf and time.monotonic() >= state.contended_until

    def _is_new(self, guest: Guest) -> bool:
        """It waits for room, or for its protection."""
        if guest.starting_since == math.inf:
            return True
        is_running = guest.state is State.RUNNING and guest.run and guest.run.pid
        return bool(is_running and not self.of(guest).usage)


def _page_out(group: Path, oldest: Oldest | None, size_mb: int) -> int:
    """Blocks. Returns how much has gone."""
    if not oldest:
        return size_mb * cgroups.reclaim(group, size_mb)
    before = cgroups.charged_bytes(group)
    lru_gen.evict(oldest.lru, oldest.number, size_mb)
    return max(0, before - cgroups.charged_bytes(group)) >> 20
