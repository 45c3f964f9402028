# SPDX-License-Identifier: Apache-2.0
"""Keeping the headroom by paging guests out, and having the kernel hold floors and the budget."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from memlego_plugin.bricks.cold.guest import GuestCold
from memlego_plugin.core import accounting
from memlego_plugin.core.brick import Brick, Metric, Plan
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.log_once import LogOnce
from memlego_plugin.core.state import HostState, Paging
from memlego_plugin.core.tasks import Loop, Worker
from memlego_plugin.host import cgroups, procfs
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.policy import cold
from memlego_plugin.spec import Spec

LOG = logging.getLogger(__name__)

_TICK_S = 0.25
_SURVEY_S = 2.0
# For what others may change: the host's swap, and the cgroups' settings.
_RECHECK_S = 5.0
# A change of this part of the headroom is worth a look at every guest.
_NEWS_PART = 1 / 4
_RECLAIMERS = 4
# The kernel charges in batches, and so lets a group pass its limit by a little.
_SLACK_MB = 8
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
        self._journaled_at = self._probed_at = -math.inf
        self._swap_mb = 0
        self._host_obstacle: str | None = None
        self._obstacle: str | None = None
        self._probe_host()
        self._choose_accounting()

    def wanted(self, spec: Spec) -> bool:
        return self.host.paging is not None

    def unavailable(self) -> str | None:
        return self._obstacle

    def loops(self) -> Sequence[Loop]:
        return [self._run]

    def decide(self, plan: Plan) -> None:
        """A guest that thrashes in the host's swap is as starved as one behind a balloon."""
        host, thrash = self.host, self.host.settings.tuning.thrash_stalled
        if host.paging and plan.now < self._state.contended_until:
            thrashing = [key for key, part in self._state.pressures.items() if part >= thrash]
            host.starved = tuple(dict.fromkeys([*host.starved, *thrashing]))

    def add_status(self, status: dict[str, Any]) -> None:
        paging = self.host.paging
        status["host"] |= {
            "cold_mb": sum(guest["cold_mb"] for guest in status["guests"]),
            "headroom_mb": paging.headroom_mb if paging else 0,
            "contended": bool(paging) and time.monotonic() < self._state.contended_until,
        }

    async def _run(self) -> None:
        host = self.host
        overrides = cgroups.Overrides(host.settings.pool_dir / "cgroups.json")
        log_once = LogOnce(LOG, "Cannot set the guests' cgroups: %s")
        applied, applied_at = None, -math.inf
        await host.complete.wait()
        while True:
            running = await self._survey()
            is_needed = host.paging and any(guest.in_ledger for guest in host.guests.values())
            terms = self._terms(running) if is_needed else None
            if terms != applied or time.monotonic() > applied_at + _RECHECK_S:
                applied, applied_at = terms, time.monotonic()
                work = partial(_enforce, overrides, *terms) if terms else overrides.lift
                with log_once.trying():
                    await self._in_thread(work)
            if not host.paging or not await self._reclaim(host.paging, running):
                await self._await_news(running)

    async def _survey(self) -> list[GuestCold]:
        """Returns the guests whose usage is known."""
        host = self.host
        owns = {self.of(g): g.run for g in host.guests.values() if g.run and g.run.pid}
        # Until a guest runs, libvirt may not have moved its QEMU into the group.
        settled = {own for own in owns if own.guest.state is State.RUNNING}
        strays = []
        self._probe_host()
        if not self._host_obstacle:
            asked = [(own.group, run.pid or 0) for own, run in owns.items()]
            for own, (group, usage) in zip(owns, await self._in_thread(_read, asked), strict=True):
                own.group, own.usage = group, usage
            strays = [own for own in settled if not own.group and _lives(owns[own].pid)]
        self._choose_accounting(strays[0].guest.name if strays else None)
        for own, run in owns.items():
            if host.paging and own.usage:
                run.held_mb, run.paged_mb = own.usage.held_mb, own.usage.paged_mb
            else:
                own.usage = run.held_mb = run.fair_mb = None
                run.paged_mb, run.paging_stall = 0, 0.0
        return [own for own in owns if own.usage]

    def _probe_host(self) -> None:
        if (now := time.monotonic()) < self._probed_at + _RECHECK_S:
            return
        settings, self._probed_at, self._swap_mb = self.host.settings, now, procfs.swap_mb()
        if settings.observes or not settings.pages_out:
            self._host_obstacle = (
                "it is turned off: set [cold] enabled = true, and restart the agent"
            )
        elif not self._swap_mb:
            self._host_obstacle = "the host has no swap: add some with swapon"
        else:
            self._host_obstacle = cgroups.lack()

    def _choose_accounting(self, stray: str | None = None) -> None:
        host, before = self.host, self._obstacle
        self._obstacle = self._host_obstacle or (
            stray
            and f"{stray!r} has no memory cgroup of its own below machine.slice: "
            "leave cgroup_controllers in qemu.conf at its default, and restart that guest"
        )
        if self._obstacle:
            if host.paging:
                host.events.tell(None, self.name, f"sizes must fit the budget, as {self._obstacle}")
            host.paging = None
        else:
            if before:
                host.events.tell(None, self.name, "the budget is spent on resident memory again")
            host.paging = host.paging or Paging(cold.headroom_mb(host.settings.budget_mb))
            host.paging.overflow_mb = self._swap_mb

    def _terms(self, running: Sequence[GuestCold]) -> tuple[dict[Path, int], int]:
        """Each group's protection, and what all may hold. Only burst is in them and in the pool."""
        host = self.host
        outside_mb = accounting.pool_charge_mb(host)
        outside_mb -= sum(own.guest.account.hotplug_mb for own in running)
        protections = {own.group: own.protected_mb() for own in running if own.group}
        return protections, host.settings.budget_mb - outside_mb - _SLACK_MB

    async def _reclaim(self, paging: Paging, running: Sequence[GuestCold]) -> bool:
        """Returns whether more is needed at once."""
        host, now, free_mb = self.host, time.monotonic(), accounting.free_mb(self.host)
        holders = [own.holder(own.usage, now) for own in running if own.usage]
        decision = cold.decide(
            now, host.settings.budget_mb, free_mb, holders, self._state, host.settings.tuning
        )
        self._state, paging.headroom_mb = decision.state, decision.headroom_mb
        for own in running:
            self._publish(own.guest, decision)
        takes = ((own, decision.takes_mb.get(own.guest.uuid, 0)) for own in running)
        await asyncio.gather(*(self._take(own, size_mb) for own, size_mb in takes if size_mb))
        self._journal(running, now, free_mb, paging.headroom_mb)
        return bool(decision.takes_mb) and free_mb < paging.headroom_mb // 2

    def _publish(self, guest: Guest, decision: cold.Decision) -> None:
        if not (run := guest.run):
            return
        before, share_mb = run.fair_mb, decision.shares_mb.get(guest.uuid)
        run.fair_mb = share_mb and share_mb - self.host.settings.overhead_mb
        run.paging_stall = decision.state.pressures[guest.uuid]
        if (before is None) != (run.fair_mb is None):
            guest.wake.set()
            self.host.note_change()

    async def _take(self, own: GuestCold, size_mb: int) -> None:
        assert own.group
        loop, has_found = asyncio.get_running_loop(), False
        # The group goes with its QEMU.
        with suppress(OSError):
            work = loop.run_in_executor(self._reclaimers, cgroups.reclaim, own.group, size_mb)
            has_found = await work
        if has_found:
            own.taken_mb += size_mb
            self._unjournaled[own.guest.uuid] += size_mb
        else:
            own.rests_until = time.monotonic() + self.host.settings.tuning.stuck_window_s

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

    async def _await_news(self, running: Sequence[GuestCold]) -> None:
        """Between surveys, only the sum of all guests is watched."""
        host, paging = self.host, self.host.paging
        until = time.monotonic() + _SURVEY_S * host.poll_factor
        if not paging:
            await asyncio.sleep(until - time.monotonic())
            return
        tops = {cgroups.top_of(own.group) for own in running if own.group}
        before_mb = sum(map(cgroups.charged_mb, tops))
        if accounting.free_mb(host) < paging.headroom_mb:
            until = time.monotonic() + _SURVEY_S / 2
        while time.monotonic() < until:
            await asyncio.sleep(_TICK_S)
            grown_mb = sum(map(cgroups.charged_mb, tops)) - before_mb
            if (
                any(map(self._is_new, host.guests.values()))
                or grown_mb > paging.headroom_mb * _NEWS_PART
            ):
                return

    def _is_new(self, guest: Guest) -> bool:
        """It waits for room, or for its protection."""
        if guest.starting_since == math.inf:
            return True
        is_running = guest.state is State.RUNNING and guest.run and guest.run.pid
        return bool(is_running and not self.of(guest).usage)


def _lives(pid: int | None) -> bool:
    """A QEMU that is ending has left its group, and holds nothing."""
    return bool(pid and procfs.resident_mb(pid))


def _read(
    asked: Sequence[tuple[Path | None, int]],
) -> list[tuple[Path | None, cgroups.Usage | None]]:
    found: list[tuple[Path | None, cgroups.Usage | None]] = []
    for known, pid in asked:
        group, usage = known or cgroups.of_qemu(pid), None
        with suppress(OSError):
            usage = cgroups.usage(group) if group else None
        found.append((group, usage))
    return found


def _enforce(overrides: cgroups.Overrides, protections: Mapping[Path, int], limit_mb: int) -> None:
    """A protection holds only as far as each group above has it too."""
    sizes_mb: Counter[Path] = Counter()
    for group, size_mb in protections.items():
        for level in cgroups.lineage(group):
            sizes_mb[level / cgroups.PROTECTION] += size_mb
    for top in set(map(cgroups.top_of, protections)):
        # A limit below the protections could be met by nothing but stalling every guest.
        least_mb = sizes_mb[top / cgroups.PROTECTION]
        sizes_mb[top / cgroups.LIMIT] = max(limit_mb, least_mb) + cgroups.foreign_mb(
            top, protections
        )
    overrides.apply(sizes_mb)
