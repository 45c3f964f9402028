# SPDX-License-Identifier: Apache-2.0
"""Finding out whether the host can page its guests out, and what each of them holds."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from memlego_plugin.bricks.cold.guest import GuestCold
from memlego_plugin.core.state import HostState, Paging
from memlego_plugin.core.tasks import Worker
from memlego_plugin.host import cgroups, lru_gen, procfs
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.policy import cold

_PROBE_S = 5.0


class Survey:
    """The only writer of `HostState.paging`."""

    def __init__(self, host: HostState, in_thread: Worker) -> None:
        self.obstacle: str | None = None
        self._host = host
        self._in_thread = in_thread
        self._probed_at = -math.inf
        self._swap_mb = 0
        self._host_obstacle: str | None = None
        self._probe_host()
        self._choose_accounting(None)

    async def take(self, guests: Sequence[GuestCold]) -> list[GuestCold]:
        """Returns those whose usage is known."""
        runs = {own: run for own in guests if (run := own.guest.run) and run.pid}
        # Until a guest runs, libvirt may not have moved its QEMU into the group.
        settled = [own for own in runs if own.guest.state is State.RUNNING]
        strays = []
        self._probe_host()
        if not self._host_obstacle:
            asked = [(own.group, run.pid or 0) for own, run in runs.items()]
            for own, (group, usage) in zip(runs, await self._in_thread(_read, asked), strict=True):
                own.group, own.usage = group, usage
            strays = [own.guest.name for own in settled if not own.group and _lives(runs[own].pid)]
        self._choose_accounting(min(strays, default=None))
        for own, run in runs.items():
            if self._host.paging and own.usage:
                run.held_mb, run.paged_mb = own.usage.held_mb, own.usage.paged_mb
            else:
                own.usage = run.held_mb = run.fair_mb = None
                run.paged_mb, run.paging_stall, run.is_squeezed = 0, 0.0, False
        known = [own for own in runs if own.usage]
        await self._read_ages({own.group: own for own in known if own.group})
        return known

    async def _read_ages(self, guests: Mapping[Path, GuestCold]) -> None:
        lrus: Mapping[Path, Sequence[lru_gen.Lru]] = {}
        # The policy can do without them, and the doctor says why they are missing.
        with suppress(OSError):
            lrus = await self._in_thread(lru_gen.read, guests) if guests else {}
        for group, own in guests.items():
            own.ages.lrus = lrus.get(group, ())

    def _probe_host(self) -> None:
        if (now := time.monotonic()) < self._probed_at + _PROBE_S:
            return
        settings, self._probed_at, self._swap_mb = self._host.settings, now, procfs.swap_mb()
        if settings.observes or not settings.pages_out:
            self._host_obstacle = "it is off: set [cold] enabled = true, and restart the agent"
        elif not self._swap_mb:
            self._host_obstacle = "the host has no swap: add some with swapon"
        else:
            self._host_obstacle = cgroups.lack()

    def _choose_accounting(self, stray: str | None) -> None:
        host, before = self._host, self.obstacle
        self.obstacle = self._host_obstacle or (
            stray
            and f"{stray!r} has no memory cgroup of its own below machine.slice: "
            "leave cgroup_controllers in qemu.conf at its default, and restart that guest"
        )
        if self.obstacle:
            if host.paging:
                host.events.tell(None, "cold", f"sizes must fit the budget, as {self.obstacle}")
            host.paging = None
        else:
            if before:
                host.events.tell(None, "cold", "the budget is spent on resident memory again")
            host.paging = host.paging or Paging(cold.headroom_mb(host.settings.budget_mb))
            host.paging.overflow_mb = self._swap_mb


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
