# SPDX-License-Identifier: Apache-2.0
"""Driving one guest's balloon to its target."""

import math
import time
from collections.abc import Iterator, Mapping

from memlego_plugin.core.guest_brick import GuestBrick
from memlego_plugin.core.run import Run
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import State

# Someone else may have moved the balloon, with 'virsh setmem'.
_REASSERT_S = 5.0
# Three periods of the statistics, which 'virsh dommemstat --period' can stop.
_SILENCE_S = 3.0
# For a guest that has no balloon driver.
_ASK_AGAIN_S = 30.0


class GuestBalloon(GuestBrick):
    logged_at = 0.0
    _applied_mb: int | None = None
    _applied_at = 0.0
    _stats_asked_at = -math.inf

    async def before_poll(self, run: Run) -> None:
        guest, target_mb = self.guest, run.target_mb
        if target_mb is None:
            await self._start_statistics()
            return
        is_overdue = (
            target_mb != run.current_mb and time.monotonic() > self._applied_at + _REASSERT_S
        )
        is_held_up = run.in_job and target_mb < run.current_mb
        if (target_mb != self._applied_mb or is_overdue) and not is_held_up:
            await guest.call_libvirt(guest.handle.set_size, target_mb)
            self._applied_mb, self._applied_at = target_mb, time.monotonic()

    async def after_poll(self, run: Run, domain: Domain) -> None:
        if self.guest.state is not State.RUNNING:
            return
        before_mb, now = run.reach_mb, time.monotonic()
        if run.target_mb is None:
            # QEMU does not tell what an earlier agent asked for, so ask for what is.
            run.aim(min(run.current_mb, run.standing.share_mb or run.current_mb))
            self.guest.wake.set()
        elif self._applied_mb is not None:
            run.reach_mb = max(self._applied_mb, run.target_mb)
        if run.reach_mb != before_mb:
            self.host.note_change(run.urgent)
        silent_s = run.sampler.silent_s(now)
        is_due = now - self._stats_asked_at > min(silent_s, _ASK_AGAIN_S)
        if silent_s > _SILENCE_S and is_due and not run.in_job:
            await self._start_statistics()

    async def _start_statistics(self) -> None:
        self._stats_asked_at = time.monotonic()
        await self.guest.call_libvirt(self.guest.handle.start_stats)

    def is_settled(self) -> bool:
        run = self.guest.run
        return not run or run.current_mb == run.target_mb == self._applied_mb == run.reach_mb

    def leftover(self) -> str | None:
        run, domain = self.guest.run, self.guest.domain
        if run and domain and min(run.current_mb, self._applied_mb or 0) < domain.ram_mb:
            return f"it has {run.current_mb} of its {domain.ram_mb} MiB back"
        return None

    def misbehaviour(self, now: float) -> Iterator[tuple[str, str]]:
        guest = self.guest
        if guest.spec and guest.is_mute:
            yield "silent", "its balloon driver sends no statistics"
        if guest.run and guest.run.history and now < guest.run.history.stuck_until:
            yield "keeps-memory", "it keeps memory that it was asked for, or has taken it back"

    def inactive_reason(self, run: Run, now: float) -> str | None:
        if run.seen_at and not run.answers(now):
            return "libvirt does not answer for it"
        if not run.sampler.fresh(now):
            return "no statistics from its balloon driver, so it is not shrunk"
        return None

    def status(self, is_active: bool, now: float) -> Mapping[str, object]:
        run = self.guest.run
        return {
            "target_mb": run and run.target_mb,
            "starved": self.guest.uuid in self.host.starved,
            "pressure": run.grade if run and is_active else None,
        }
