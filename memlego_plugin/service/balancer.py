# SPDX-License-Identifier: Apache-2.0
"""The policy's loop: show it the host, and hand its answers to the watchers."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator, Mapping

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.host.channel.protocol import PressureFlag
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.policy import balloon, burst, history, model
from memlego_plugin.policy.pool import BurstWish
from memlego_plugin.service.books import Books
from memlego_plugin.service.dispatcher import Dispatcher
from memlego_plugin.service.guest import RESPONSIVE_S, Guest, Run, wait_for
from memlego_plugin.service.sampler import FRESH_S
from memlego_plugin.service.swap import SwapBroker
from memlego_plugin.spec.model import DEFAULT_SHARES

__all__ = ["RESPONSIVE_S", "Balancer"]

LOG = logging.getLogger(__name__)

_LEAST_GAP_S = 0.05
_MOST_GAP_S = 1.0
# More, for each step of the books' stretch.
_MOVING_GAP_S = 0.1
_CALM_GAP_S = 1.0
# However urgent the news, a decision is followed by this many times its length for other work.
_REST_FACTOR = 3
# Memory is handed over in many small steps, of which the log shows one in this long.
_LOG_GAP_S = 1.0
# Their statistics come at whatever period the domain has, which under nova is 10 s.
_UNMANAGED_FRESH_S = 90.0
# A guest's first sample takes two of its reports, which are a second apart.
_ROLL_CALL_S = 3.0


class Balancer:
    def __init__(self, books: Books, broker: SwapBroker | None = None) -> None:
        """Without a `broker`, no guest gets burst."""
        self._books = books
        self._broker = broker
        self._dispatcher = Dispatcher(books)
        self._roll_call_until = -math.inf

    @property
    def starved(self) -> tuple[str, ...]:
        """The guests whose demand the donors could not cover, at the last decision."""
        return self._books.starved

    async def run(self) -> None:
        await self._books.complete.wait()
        self._roll_call_until = time.monotonic() + _ROLL_CALL_S
        while True:
            self._books.changed.clear()
            self._books.urgent.clear()
            began, cpu_s = time.monotonic(), time.thread_time()
            self._balance(began)
            self._books.health.decisions += 1
            self._books.health.decision_cpu_s += time.thread_time() - cpu_s
            took_s = time.monotonic() - began
            await asyncio.sleep(min(took_s * _REST_FACTOR, _MOST_GAP_S))
            stretch = self._books.stretch
            calm_s = (stretch - 1) * (_MOVING_GAP_S if self._is_moving() else _CALM_GAP_S)
            await wait_for(self._books.urgent, _LEAST_GAP_S + calm_s)
            await wait_for(self._books.changed, _MOST_GAP_S)

    def _is_moving(self) -> bool:
        """Whether some guest waits for memory that others are giving, or for room to start."""
        return any(
            guest.starting_mb
            or (guest.run and guest.run.current_mb > (guest.run.target_mb or math.inf))
            for guest in self._books.guests.values()
        )

    def _balance(self, now: float) -> None:
        guests, tuning = self._books.guests, self._books.settings.tuning
        self._books.fit_pool()
        views = tuple(self._movable(now))
        if self._awaits_reports(now):
            views = ()
        runs = {view.id: run for view in views if (run := guests[view.id].run)}
        # Guests that cannot be moved just now stay charged, and so out of the room.
        room_mb = self._books.free_mb() + sum(view.charged_mb for view in views)
        decision = balloon.decide(
            model.Host(now, room_mb, views),
            {key: run.history for key, run in runs.items() if run.history},
            tuning,
        )
        for key, run in runs.items():
            run.history, run.grade = decision.histories[key], decision.grades[key]
        for resize in decision.resizes:
            guest, run = guests[resize.id], runs[resize.id]
            worth_telling = now - run.logged_at > _LOG_GAP_S
            run.logged_at = now if worth_telling else run.logged_at
            level = logging.INFO if worth_telling else logging.DEBUG
            move = f"{run.target_mb} -> {resize.target_mb}"
            LOG.log(level, "%r: %s MiB, %s", guest.name, move, resize.reason)
            sizes = run.target_mb or run.current_mb, resize.target_mb
            self._books.events.move(guest, "balloon", resize.why, sizes, resize.inputs)
            run.aim(resize.target_mb)
            guest.wake.set()
        self._books.starved = decision.starved
        bursts = self._aim_bursts(views, decision, now)
        planned = {key: mb + bursts.get(key, 0) for key, mb in decision.plan.items()}
        self._dispatcher.follow(planned, time.monotonic())

    def _awaits_reports(self, now: float) -> bool:
        """A new agent does, or the first guest to report would pay the host's whole debt."""
        if now < self._roll_call_until and any(
            guest.in_ledger and guest.run and not guest.run.sampler.fresh(now)
            for guest in self._books.guests.values()
            if guest.state is State.RUNNING
        ):
            return True
        self._roll_call_until = -math.inf
        return False

    def _movable(self, now: float) -> Iterator[model.Guest]:
        """The demand of the others is followed too, for the journal."""
        tuning = self._books.settings.tuning
        for guest in self._books.guests.values():
            if not (run := guest.run) or not guest.domain or guest.state is not State.RUNNING:
                continue
            if run.target_mb is None or run.flagged or self._books.holds_still(guest):
                _stand_still(guest, run, guest.domain.ram_mb, now, tuning)
            elif view := _view(guest, now, tuning):
                yield view

    def _aim_bursts(
        self, views: tuple[model.Guest, ...], decision: balloon.Decision, now: float
    ) -> Mapping[str, int]:
        """Returns what each may come to have, once the pool has it free."""
        guests, tuning = self._books.guests, self._books.settings.tuning
        wishes = {}
        for view in views:
            guest = guests[view.id]
            if guest.run and guest.run.plug.target_mb is not None:
                past, planned_mb = decision.histories[view.id], decision.plan[view.id]
                wish = burst.wish(view, past, planned_mb, now, tuning)
                stuck = now - (guest.run.plug.owed_since or now) > tuning.unplug_s
                sizes = wish.working_mb, wish.whole_mb, guest.plugged_mb * stuck
                working, whole, kept = (mb // CHUNK_MB for mb in sizes)
                wishes[guest] = BurstWish(working, whole, kept, view.shares)
        chunks = self._broker.split_with(wishes) if self._broker else {}
        limits = {key: count * CHUNK_MB for key, count in chunks.items()}
        for key, limit_mb in limits.items():
            guest = guests[key]
            target_mb = self._books.pool.promise_burst(guest.account, limit_mb)
            if guest.run and target_mb != (plug := guest.run.plug).target_mb:
                LOG.info("%r: burst %s -> %d MiB", guest.name, plug.target_mb, target_mb)
                self._note_burst(guest, plug.target_mb or 0, target_mb, wishes[guest], limit_mb)
                plug.target_mb = target_mb
                guest.wake.set()
        return limits

    def _note_burst(
        self, guest: Guest, from_mb: int, to_mb: int, wish: BurstWish, limit_mb: int
    ) -> None:
        wanted_mb = wish.whole_chunks * CHUNK_MB
        why = "needs more than its RAM" if to_mb > from_mb else "no longer needs its burst"
        if to_mb < min(from_mb, wanted_mb):
            why = "is held to its share of the pool"
        inputs = {"wants_mb": wanted_mb, "share_mb": limit_mb, "pool_mb": self._books.pool_mb}
        self._books.events.move(guest, "burst", why, (from_mb, to_mb), inputs)


def _stand_still(guest: Guest, run: Run, ram_mb: int, now: float, tuning: model.Tuning) -> None:
    if run.target_mb is not None and run.target_mb < run.current_mb and not run.flagged:
        run.aim(run.current_mb)
        guest.wake.set()
    sample = run.sampler.fresh(now, _UNMANAGED_FRESH_S if run.target_mb is None else FRESH_S)
    if sample and guest.has_demand:
        sample = run.daemon.sample(now, ram_mb, guest.account.burst_mb, sample, tuning)
    sizes = (run.current_mb,) * 3
    view = model.Guest(guest.uuid, ram_mb, ram_mb, DEFAULT_SHARES, *sizes, sample, guest.plugged_mb)
    run.history = history.update(run.history, view, now, tuning)
    run.grade = history.grade(run.history, view, now, tuning)


def _view(guest: Guest, now: float, tuning: model.Tuning) -> model.Guest | None:
    """None for a guest whose size is to stay as it is."""
    run, domain, spec = guest.run, guest.domain, guest.spec
    if not run or not domain or run.target_mb is None or guest.state is not State.RUNNING:
        return None
    if run.in_job or guest.busy or guest.starting_mb or guest.awaits_admission:
        return None
    if run.flagged or not run.answers(now):
        return None
    if run.sampler.is_awaited(now):
        return None
    sample = run.sampler.fresh(now)
    if sample and guest.has_demand:
        sample = run.daemon.sample(now, domain.ram_mb, guest.account.burst_mb, sample, tuning)
    burst_mb = run.plug.target_mb or 0
    # One whose daemon has died keeps what it has.
    can_grow = run.daemon.says(PressureFlag.CAN_BURST, now)
    return model.Guest(
        id=guest.uuid,
        ram_mb=domain.ram_mb,
        # A guest that has lost its spec gets all of its RAM back.
        min_mb=spec.min_mb if spec else domain.ram_mb,
        shares=spec.shares if spec else DEFAULT_SHARES,
        current_mb=run.current_mb,
        target_mb=run.target_mb,
        reach_mb=run.reach_mb,
        sample=sample,
        burst_mb=burst_mb,
        plugged_mb=max(burst_mb, guest.plugged_mb),
        most_burst_mb=guest.most_burst_mb if can_grow else min(guest.most_burst_mb, burst_mb),
    )
