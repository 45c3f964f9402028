# SPDX-License-Identifier: Apache-2.0
"""After each decision: whose requests are open, and who gets a priority boost."""

import logging
import math

from memlego_plugin.bricks.demand.guest import GuestDemand
from memlego_plugin.bricks.demand.messages import Pressure
from memlego_plugin.core import accounting
from memlego_plugin.core.brick import Brick, Plan
from memlego_plugin.policy.model import Grade
from memlego_plugin.spec import Spec

LOG = logging.getLogger(__name__)

# Memory counts as cold after two scans, so they come faster while some guest needs it.
CALM_SCAN_MS = 10_000
PRESSED_SCAN_MS = 3_000
_PRESSED_S = 30.0
# Guests drop their cold page cache before the host would spend work on keeping it.
_SHORT_HEADROOMS = 3
_SHORT_S = 60.0


class Demand(Brick[GuestDemand]):
    name = "demand"
    per_guest = GuestDemand
    receives = Pressure
    _pressed_until = _short_until = -math.inf

    def wanted(self, spec: Spec) -> bool:
        return spec.has_demand

    def follow(self, plan: Plan) -> None:
        planned, now = plan.sizes_mb, plan.now
        running = [(g, g.run, self.of(g)) for g in self.host.guests.values() if g.run]
        sizes = {guest.uuid: own.size_mb(run, now) for guest, run, own in running}
        donors = {
            guest.uuid: sizes[guest.uuid]
            for guest, run, _ in running
            if guest.uuid in planned and run.current_mb > (run.target_mb or run.current_mb)
        }
        for guest, run, own in running:
            size_mb = sizes[guest.uuid]
            planned_mb = planned.get(guest.uuid, size_mb)
            if request := own.requests.follow(size_mb, planned_mb, sizes, now):
                amounts = request.granted_mb, request.wanted_mb
                phases = ", ".join(f"{phase} {ms}" for phase, ms in request.phases_ms.items())
                LOG.info("%r asked, and got %d of %d MiB (ms: %s)", guest.name, *amounts, phases)
            asked_at, own.daemon.asked_at = own.daemon.asked_at, None
            if asked_at and own.is_wanted:
                own.requests.begin(asked_at, size_mb, planned_mb, donors, now)
            if guest.uuid in planned and run.grade is Grade.CRITICAL:
                self._pressed_until = now + _PRESSED_S

        any_urgent = any(own.requests.is_urgent(now) for _, _, own in running)
        scan_ms = PRESSED_SCAN_MS if now < self._pressed_until else CALM_SCAN_MS
        paging = self.host.paging
        if paging and accounting.free_mb(self.host) < _SHORT_HEADROOMS * paging.headroom_mb:
            self._short_until = now + _SHORT_S
        for guest, run, own in running:
            urgent = own.requests.is_urgent(now) or (any_urgent and guest.uuid in donors)
            if urgent != run.urgent:
                run.urgent = urgent
                guest.wake.set()
            own.set_terms(run, scan_ms, is_short=now < self._short_until)
