# SPDX-License-Identifier: Apache-2.0
"""After each decision: whose requests are open, who is hurried, and what the daemons are told."""

import functools
import logging
import math
from collections.abc import Mapping

from memlego_plugin.host.channel.protocol import Terms, TermsFlag
from memlego_plugin.policy.model import Grade
from memlego_plugin.service.books import Books
from memlego_plugin.service.guest import Guest, Run

LOG = logging.getLogger(__name__)

# Memory counts as cold after two scans, so they come faster while some guest needs it.
CALM_SCAN_MS = 10_000
PRESSED_SCAN_MS = 3_000
_PRESSED_S = 30.0


class Dispatcher:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._pressed_until = -math.inf

    def follow(self, planned: Mapping[str, int], now: float) -> None:
        """`planned` has the size, burst included, that each movable guest is heading for."""
        runs = {guest: guest.run for guest in self._books.guests.values() if guest.run}
        sizes = {guest.uuid: _size_mb(guest, run, now) for guest, run in runs.items()}
        donors = {
            guest.uuid: sizes[guest.uuid]
            for guest, run in runs.items()
            if guest.uuid in planned and run.current_mb > (run.target_mb or run.current_mb)
        }
        for guest, run in runs.items():
            size_mb = sizes[guest.uuid]
            planned_mb = planned.get(guest.uuid, size_mb)
            if request := run.requests.follow(size_mb, planned_mb, sizes, now):
                amounts = request.granted_mb, request.wanted_mb
                phases = ", ".join(f"{phase} {ms}" for phase, ms in request.phases_ms.items())
                LOG.info("%r asked, and got %d of %d MiB (ms: %s)", guest.name, *amounts, phases)
            asked_at, run.daemon.asked_at = run.daemon.asked_at, None
            if asked_at and guest.has_demand:
                run.requests.begin(asked_at, size_mb, planned_mb, donors, now)
            if guest.uuid in planned and run.grade is Grade.CRITICAL:
                self._pressed_until = now + _PRESSED_S

        in_a_hurry = any(run.requests.hurries(now) for run in runs.values())
        for guest, run in runs.items():
            hurried = run.requests.hurries(now) or (in_a_hurry and guest.uuid in donors)
            if hurried != run.hurried:
                run.hurried = hurried
                guest.wake.set()
            if guest.domain:
                run.daemon.set_terms(self._terms(guest, run, guest.domain.ram_mb, now))

    def _terms(self, guest: Guest, run: Run, ram_mb: int, now: float) -> Terms:
        settings, spec = self._books.settings, guest.spec
        has_burst = bool(guest.most_burst_mb or guest.plugged_mb)
        return Terms(
            _flags(has_burst, guest.has_demand, settings.prefetch, run.hurried),
            ram_mb,
            scan_ms=PRESSED_SCAN_MS if now < self._pressed_until else CALM_SCAN_MS,
            low_percent=round(settings.tuning.critical_free * 100),
            spare_percent=round(settings.tuning.cushion_free * 100),
            min_mb=spec.min_mb if spec else ram_mb,
        )


@functools.cache
def _flags(has_burst: bool, has_demand: bool, prefetch: bool, hurried: bool) -> TermsFlag:
    """Cached, as arithmetic on flags is slow."""
    flags = TermsFlag.BURST if has_burst else TermsFlag(0)
    if has_demand:
        flags |= TermsFlag.DEMAND | TermsFlag.PREFETCH * prefetch | TermsFlag.BOOST * hurried
    return flags


def _size_mb(guest: Guest, run: Run, now: float) -> int:
    """For timing only. The guest knows what it has plugged before libvirt does."""
    said = run.daemon.pressure(now)
    said_mb = min(said.movable_mb, run.plug.target_mb or 0) if said else 0
    return run.current_mb + max(guest.plugged_mb, said_mb)
