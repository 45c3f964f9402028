# SPDX-License-Identifier: Apache-2.0
"""Who is charged what against the budget, and who may be promised more."""

import asyncio
import logging
import time
from dataclasses import replace

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.conf import Settings
from memlego_plugin.errors import NoRoomError
from memlego_plugin.host import procfs
from memlego_plugin.host.hypervisor import State
from memlego_plugin.policy import admission
from memlego_plugin.policy.admission import Capacity, Promise
from memlego_plugin.pool.pool import Pool
from memlego_plugin.service.guest import Guest

LOG = logging.getLogger(__name__)

# Longer than a boot takes to load the balloon driver.
_NO_BALLOON_S = 120.0


def capacity(settings: Settings) -> Capacity:
    backstop_mb = procfs.swap_mb() if settings.require_swap else None
    return Capacity(settings.budget_mb, settings.pool_mb, settings.overhead_mb, backstop_mb)


class Books:
    def __init__(self, settings: Settings, pool: Pool) -> None:
        self.settings = settings
        self.pool = pool
        self.guests: dict[str, Guest] = {}
        self.complete = asyncio.Event()
        """Set once the domains that were there at start-up are counted."""
        self.changed = asyncio.Event()
        self.admissions = asyncio.Lock()

    def charge_mb(self, guest: Guest) -> int:
        """The greater of what the guest may have and what its QEMU really holds."""
        run = guest.run
        if guest.starting_mb or not run:
            return guest.starting_mb and guest.starting_mb + self.settings.overhead_mb
        if guest.domain and not guest.in_ledger:
            return max(guest.domain.ram_mb + self.settings.overhead_mb, run.resident_mb)
        return max(run.current_mb, run.reach_mb) + self.overhead_mb(guest)

    def overhead_mb(self, guest: Guest) -> int:
        """Whatever a QEMU holds beyond the balloon's figure, honestly or not."""
        beyond_mb = guest.run.resident_mb - guest.run.current_mb if guest.run else 0
        return max(self.settings.overhead_mb, beyond_mb)

    def pool_charge_mb(self) -> int:
        return self.pool.charged_chunks() * CHUNK_MB

    def used_mb(self) -> int:
        return sum(map(self.charge_mb, self.guests.values())) + self.pool_charge_mb()

    def free_mb(self) -> int:
        """The whole pool is set aside, so that a grant never waits for a balloon."""
        unused_pool_mb = max(0, self.settings.pool_mb - self.pool_charge_mb())
        return self.settings.budget_mb - self.used_mb() - unused_pool_mb

    def check(self, guest: Guest, promise: Promise) -> None:
        """Raise NoRoomError unless the host can keep `promise` beside all the others."""
        host = capacity(self.settings)
        others = [p for g in self.guests.values() if g is not guest and (p := self._promise(g))]
        admission.check_backstop(host, [*others, promise])
        if admitted := guest.account.entry.admitted:
            # Asking for less is a way out of an overfull host, so it is never refused.
            before = admission.needed_mb(host, [*others, Promise(*admitted)])
            host = replace(host, budget_mb=max(host.budget_mb, before))
        admission.check_budget(host, [*others, promise])

    async def admit(self, guest: Guest) -> None:
        """Judge the spec in the guest's XML, and record the verdict."""
        await self.complete.wait()
        entry = guest.account.entry
        if guest.terms == entry.admitted and (guest.name == entry.name or not guest.in_ledger):
            # The usual case waits for no other guest's admission.
            guest.refusal = None
            return
        async with self.admissions:
            terms, refusal = guest.terms, None
            if terms and not guest.spec:
                try:
                    self.check(guest, Promise(*terms))
                except NoRoomError as error:
                    terms, refusal = None, str(error)
                    if refusal != guest.refusal:
                        LOG.warning("%r is not admitted: %s", guest.name, refusal)
                else:
                    LOG.info("%r is admitted: RAM %d, floor %d MiB", guest.name, *terms)
            guest.refusal = refusal
            if terms or guest.in_ledger:
                await guest.change(guest.account.describe, guest.name, terms)

    def _promise(self, guest: Guest) -> Promise | None:
        if not guest.domain:
            admitted = guest.account.entry.admitted
            return Promise(*admitted) if admitted else None
        run = guest.run
        mute = (
            run is not None
            and guest.state is State.RUNNING
            and run.sampler.silent_s(time.monotonic()) > _NO_BALLOON_S
        )
        if guest.terms and not guest.refusal and not mute:
            return Promise(*guest.terms)
        return Promise(guest.domain.ram_mb, None) if run or guest.starting_mb else None
