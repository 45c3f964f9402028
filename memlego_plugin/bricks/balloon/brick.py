# SPDX-License-Identifier: Apache-2.0
"""Showing the host to the balloon policy, and handing its answers to the watchers."""

import logging
import math
from collections.abc import Iterator, Sequence

from memlego_plugin.bricks.balloon.guest import GuestBalloon
from memlego_plugin.core import accounting
from memlego_plugin.core.brick import Brick, Metric, Plan
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.log_once import LogOnce
from memlego_plugin.core.run import Run
from memlego_plugin.core.sampler import FRESH_S
from memlego_plugin.core.tasks import Loop
from memlego_plugin.host.huge_pages import HugePages
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.policy import balloon, history, model
from memlego_plugin.spec.model import DEFAULT_SHARES, Spec

LOG = logging.getLogger(__name__)

# Memory is handed over in many small steps, of which the log shows one in this long.
_LOG_GAP_S = 1.0
# Their statistics come at whatever period the domain has, which under nova is 10 s.
_UNMANAGED_FRESH_S = 90.0
# A guest's first sample takes two of its reports, which are a second apart.
_FIRST_REPORTS_S = 3.0
_HUGE_PAGES_CHECK_S = 1.0
_PRESSURES = ("normal", "warn", "critical")


class Balloon(Brick[GuestBalloon]):
    name = "balloon"
    per_guest = GuestBalloon
    is_required = True
    metrics = (
        Metric.of_size("guest_target", "target_mb", "The size that it is moving to."),
        Metric("guest_starved", "Whether donors cannot cover it.", lambda g: g["starved"]),
        Metric(
            "guest_pressure",
            "One for the level that it is at.",
            lambda g: {level: g["pressure"] == level for level in _PRESSURES if g["pressure"]},
            label="level",
        ),
    )
    _reports_due_at: float | None = None

    def wanted(self, spec: Spec) -> bool:
        return True

    def loops(self) -> Sequence[Loop]:
        return [self._tune_huge_pages]

    def decide(self, plan: Plan) -> None:
        host, views = self.host, tuple(self._movable(plan.now))
        if self._awaits_reports(plan.now):
            views = ()
        runs = {view.id: run for view in views if (run := host.guests[view.id].run)}
        # Guests that cannot be moved just now stay charged, and so out of the room.
        room_mb = accounting.unassigned_mb(host) + sum(view.charged_mb for view in views)
        decision = balloon.decide(
            model.Host(plan.now, room_mb, views),
            {key: run.history for key, run in runs.items() if run.history},
            host.settings.tuning,
        )
        for key, run in runs.items():
            run.history, run.grade = decision.histories[key], decision.grades[key]
        for resize in decision.resizes:
            self._resize(host.guests[resize.id], runs[resize.id], resize, plan.now)
        host.starved, plan.views, plan.sizes_mb = decision.starved, views, dict(decision.plan)

    def _resize(self, guest: Guest, run: Run, resize: model.Resize, now: float) -> None:
        level, own = logging.DEBUG, self.of(guest)
        if now - own.logged_at > _LOG_GAP_S:
            level, own.logged_at = logging.INFO, now
        move = f"{run.target_mb} -> {resize.target_mb}"
        LOG.log(level, "%r: %s MiB, %s", guest.name, move, resize.reason)
        sizes = run.target_mb or run.current_mb, resize.target_mb
        self.host.events.move(guest, self.name, resize.why, sizes, resize.inputs)
        run.aim(resize.target_mb)
        guest.wake.set()

    def _awaits_reports(self, now: float) -> bool:
        """A new agent does, or the first guest to report would pay the host's whole debt."""
        self._reports_due_at = self._reports_due_at or now + _FIRST_REPORTS_S
        if now < self._reports_due_at and any(
            guest.in_ledger and guest.run and not guest.run.sampler.fresh(now)
            for guest in self.host.guests.values()
            if guest.state is State.RUNNING
        ):
            return True
        self._reports_due_at = -math.inf
        return False

    def _movable(self, now: float) -> Iterator[model.Guest]:
        """The use of the others is followed too, for the journal."""
        tuning = self.host.settings.tuning
        for guest in self.host.guests.values():
            if not (run := guest.run) or not guest.domain or guest.state is not State.RUNNING:
                continue
            if run.target_mb is None or run.flagged or self.host.holds_still(guest):
                _stand_still(guest, run, guest.domain.ram_mb, now, tuning)
            elif _is_movable(guest, run, now):
                yield _view(guest, run, guest.domain.ram_mb, now, tuning)

    async def _tune_huge_pages(self) -> None:
        settings, huge_pages = self.host.settings, HugePages(self.host.settings.pool_dir)
        log_once = LogOnce(LOG, "Cannot set khugepaged's max_ptes_none: %s", logging.WARNING)
        may_tune = settings.tunes_huge_pages and not settings.observes
        while True:
            with log_once.trying():
                if may_tune and any(guest.in_ledger for guest in self.host.guests.values()):
                    huge_pages.tune()
                else:
                    huge_pages.restore()
            await self.host.rest.sleep(_HUGE_PAGES_CHECK_S * self.host.poll_factor)


def _is_movable(guest: Guest, run: Run, now: float) -> bool:
    if run.in_job or guest.busy or guest.starting_mb or guest.awaits_admission:
        return False
    return run.answers(now) and not run.sampler.is_awaited(now)


def _sample(
    guest: Guest, run: Run, ram_mb: int, now: float, tuning: model.Tuning
) -> model.Sample | None:
    sample = run.sampler.fresh(now, _UNMANAGED_FRESH_S if run.target_mb is None else FRESH_S)
    if sample and (spec := guest.spec) and spec.has_demand and (hints := run.hints.get(now)):
        return hints.refine(now, ram_mb, guest.account.hotplug_mb, sample, tuning)
    return sample


def _stand_still(guest: Guest, run: Run, ram_mb: int, now: float, tuning: model.Tuning) -> None:
    if run.target_mb is not None and run.target_mb < run.current_mb and not run.flagged:
        run.aim(run.current_mb)
        guest.wake.set()
    sizes, sample = (run.current_mb,) * 3, _sample(guest, run, ram_mb, now, tuning)
    view = model.Guest(guest.uuid, ram_mb, ram_mb, DEFAULT_SHARES, *sizes, sample, guest.plugged_mb)
    run.history = history.update(run.history, view, now, tuning)
    run.grade = history.grade(run.history, view, now, tuning)


def _view(guest: Guest, run: Run, ram_mb: int, now: float, tuning: model.Tuning) -> model.Guest:
    assert run.target_mb is not None
    spec, hints = guest.spec, run.hints.get(now)
    burst_mb, most_mb = run.hotplug_target_mb or 0, guest.most_hotplug_mb
    sample, ceiling_mb = _sample(guest, run, ram_mb, now, tuning), None
    if sample and run.fair_mb is not None:
        spill_mb = hints.spill_mb if hints else 0
        ceiling_mb = balloon.ceiling_mb(ram_mb, run.fair_mb, run.paged_mb, spill_mb, sample, tuning)
    return model.Guest(
        id=guest.uuid,
        ram_mb=ram_mb,
        # A guest that has lost its spec gets all of its RAM back.
        min_mb=spec.min_mb if spec else ram_mb,
        shares=spec.shares if spec else DEFAULT_SHARES,
        current_mb=run.current_mb,
        target_mb=run.target_mb,
        reach_mb=run.reach_mb,
        sample=sample,
        ceiling_mb=ceiling_mb,
        burst_mb=burst_mb,
        plugged_mb=max(burst_mb, guest.plugged_mb),
        # One whose daemon has died keeps what it has.
        most_burst_mb=most_mb if hints and hints.can_hotplug else min(most_mb, burst_mb),
    )
