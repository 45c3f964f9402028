# SPDX-License-Identifier: Apache-2.0
"""The balloon brick's loop: show the host to the policy, and hand its answers to the watchers."""

import asyncio
import logging
import time

from memlego_plugin.host.hypervisor import State
from memlego_plugin.policy import balloon, model
from memlego_plugin.service.books import Books
from memlego_plugin.service.guest import Guest, wait_for
from memlego_plugin.service.sampler import FRESH_S
from memlego_plugin.spec import DEFAULT_SHARES

LOG = logging.getLogger(__name__)

RESPONSIVE_S = 3.0
_LEAST_GAP_S = 0.05
_MOST_GAP_S = 1.0


class Balancer:
    def __init__(self, books: Books) -> None:
        self._books = books
        self.starved: tuple[str, ...] = ()
        """The guests whose demand the donors could not cover, at the last decision."""

    async def run(self) -> None:
        await self._books.complete.wait()
        while True:
            self._balance(time.monotonic())
            await asyncio.sleep(_LEAST_GAP_S)
            await wait_for(self._books.changed, _MOST_GAP_S)

    def _balance(self, now: float) -> None:
        guests = self._books.guests
        views = tuple(view for guest in guests.values() if (view := _view(guest, now)))
        runs = {view.id: run for view in views if (run := guests[view.id].run)}
        # Guests that cannot be moved just now stay charged, and so out of the room.
        room_mb = self._books.free_mb() + sum(view.charged_mb for view in views)
        decision = balloon.decide(
            model.Host(now, room_mb, views),
            {key: run.history for key, run in runs.items() if run.history},
            self._books.settings.tuning,
        )
        for key, run in runs.items():
            run.history, run.grade = decision.histories[key], decision.grades[key]
        for resize in decision.resizes:
            guest, run = guests[resize.id], runs[resize.id]
            LOG.info(
                "%r: %s -> %d MiB, %s", guest.name, run.target_mb, resize.target_mb, resize.reason
            )
            run.aim(resize.target_mb)
            guest.wake.set()
        self.starved = decision.starved


def _view(guest: Guest, now: float) -> model.Guest | None:
    """None for a guest whose size is to stay as it is."""
    run, domain, spec = guest.run, guest.domain, guest.spec
    if not run or not domain or run.target_mb is None or guest.state is not State.RUNNING:
        return None
    if run.in_job or guest.busy or guest.starting_mb or guest.awaits_admission:
        return None
    if now - run.seen_at > RESPONSIVE_S:
        return None
    sample = run.sampler.fresh(now)
    if not sample and run.sampler.silent_s(now) < FRESH_S:
        return None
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
    )
