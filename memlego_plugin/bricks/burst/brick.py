# SPDX-License-Identifier: Apache-2.0
"""How much burst each guest asks the pool for, and is then offered."""

import logging

from memlego_plugin.bricks.burst.guest import GuestBurst
from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.core import inactive
from memlego_plugin.core.brick import Brick, Metric, Plan
from memlego_plugin.core.guest import Guest
from memlego_plugin.policy import burst
from memlego_plugin.policy.pool import BurstRequest
from memlego_plugin.spec import Spec

LOG = logging.getLogger(__name__)


class Burst(Brick[GuestBurst]):
    name = "burst"
    per_guest = GuestBurst
    metrics = (
        Metric.of_size("guest_burst", "burst_mb", "Pool memory that it may have plugged as RAM."),
    )

    def wanted(self, spec: Spec) -> bool:
        return bool(spec.burst_mb)

    def unavailable(self) -> str | None:
        if not self.host.qemu.has_virtio_mem:
            return "the host's QEMU has no virtio-mem"
        return inactive.no_pool(self.host)

    def decide(self, plan: Plan) -> None:
        tuning = self.host.settings.tuning
        for guest in self.host.guests.values():
            self.of(guest).request = None
        for view in plan.views:
            guest = self.host.guests[view.id]
            if (run := guest.run) and run.history and run.hotplug_target_mb is not None:
                own = self.of(guest)
                wish = burst.wish(view, run.history, plan.sizes_mb[view.id], plan.now, tuning)
                stuck = plan.now - (own.owed_since or plan.now) > tuning.unplug_s
                sizes = wish.working_mb, wish.whole_mb, guest.plugged_mb * stuck
                working, whole, kept = (mb // CHUNK_MB for mb in sizes)
                own.request = BurstRequest(working, whole, kept, view.shares)

    def follow(self, plan: Plan) -> None:
        for view in plan.views:
            guest = self.host.guests[view.id]
            if (own := self.of(guest)).request:
                limit_mb = (own.limit or 0) * CHUNK_MB
                plan.sizes_mb[view.id] += limit_mb
                self._aim(guest, own.request.whole_chunks * CHUNK_MB, limit_mb)

    def _aim(self, guest: Guest, wanted_mb: int, limit_mb: int) -> None:
        """It gets as much of its limit as the pool has free."""
        run, to_mb = guest.run, self.host.pool.promise_hotplug(guest.account, limit_mb)
        if not run or to_mb == (from_mb := run.hotplug_target_mb or 0):
            return
        LOG.info("%r: burst %d -> %d MiB", guest.name, from_mb, to_mb)
        why = "needs more than its RAM" if to_mb > from_mb else "no longer needs its burst"
        if to_mb < min(from_mb, wanted_mb):
            why = "is held to its share of the pool"
        inputs = {"wants_mb": wanted_mb, "share_mb": limit_mb, "pool_mb": self.host.pool_mb}
        self.host.events.move(guest, self.name, why, (from_mb, to_mb), inputs)
        run.hotplug_target_mb = to_mb
        guest.wake.set()
