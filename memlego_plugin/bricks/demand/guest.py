# SPDX-License-Identifier: Apache-2.0
"""What one guest's daemon is told, and what the host does for its requests."""

import functools
import logging
import math
from collections.abc import Mapping

from memlego_plugin.bricks.demand.daemon import Daemon
from memlego_plugin.bricks.demand.messages import Pressure, PressureFlag, Terms, TermsFlag
from memlego_plugin.bricks.demand.priority import Priority
from memlego_plugin.bricks.demand.requests import PHASES, Requests
from memlego_plugin.core import inactive
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.guest_brick import GuestBrick
from memlego_plugin.core.link import Hints
from memlego_plugin.core.run import Run
from memlego_plugin.core.state import HostState
from memlego_plugin.host.channel.connection import Channel
from memlego_plugin.host.libvirt.domain_xml import Domain

LOG = logging.getLogger(__name__)

_TERMS_GAP_S = 1.0


class GuestDemand(GuestBrick):
    def __init__(self, host: HostState, guest: Guest) -> None:
        super().__init__(host, guest)
        self.daemon = Daemon()
        self.requests = Requests()
        self._terms: Terms | None = None
        self._sent: Terms | None = None
        self._sent_at = -math.inf
        self._priority: Priority | None = None
        self._is_boosted = False

    @property
    def is_wanted(self) -> bool:
        spec = self.guest.spec
        return spec is not None and spec.has_demand

    def on_message(self, message: Pressure, now: float) -> None:
        asks, has_terms = self.daemon.hear(message, now), PressureFlag.HAS_TERMS in message.flags
        hints = Hints(
            is_configured=has_terms,
            is_prompt=has_terms and self.is_wanted,
            can_hotplug=PressureFlag.CAN_BURST in message.flags,
            spill_mb=message.swap_free_mb,
            stalled=min(message.stall_percent / 100, 1),
            refine=self.daemon.sample,
        )
        if self.guest.run:
            self.guest.run.hints.set(hints, now)
        if not self.host.leaves_alone(self.guest):
            self.host.note_change(urgent=asks and self.is_wanted)

    def on_disconnect(self) -> None:
        self.daemon.said.message = self.daemon.asked_at = self._sent = None
        if self.guest.run:
            self.guest.run.hints.message = None

    def set_terms(self, run: Run, scan_ms: int, is_short: bool) -> None:
        guest, spec, settings = self.guest, self.guest.spec, self.host.settings
        ram_mb = guest.domain.ram_mb if guest.domain else 0
        has_burst = bool(guest.most_hotplug_mb or guest.plugged_mb)
        rests, trims = self.host.leaves_alone(guest), False
        if rests:
            # Two scans then tell which of its page cache is cold enough to drop.
            scan_ms = round(settings.tuning.hot_cache_s * 1000 / 2)
            # Compacting would read in what the host has paged out.
            is_resident = run.paged_mb < settings.tuning.dead_band_mb
            trims = is_short and is_resident and not self.host.holds_still(guest)
        terms = Terms(
            _flags(has_burst, self.is_wanted, settings.prefetch, run.urgent, rests, trims),
            ram_mb,
            scan_ms,
            low_percent=round(settings.tuning.critical_free * 100),
            spare_percent=round(settings.tuning.cushion_free * 100),
            min_mb=spec.min_mb if spec else ram_mb,
            burst_mb=guest.most_hotplug_mb,
            swap_mb=spec.swap_mb if spec else 0,
        )
        if ram_mb and terms != self._terms:
            self._terms = terms
            guest.wake_link()

    def send(self, channel: Channel, now: float) -> None:
        """Whatever else has the port, such as an older daemon, is sent no terms."""
        if not self._terms or not (said := self.daemon.said.get(now)):
            return
        is_late = self.daemon.said.heard_at > self._sent_at + _TERMS_GAP_S
        if self._terms != self._sent or (is_late and PressureFlag.HAS_TERMS not in said.flags):
            self._sent, self._sent_at = self._terms, now
            channel.send(self._terms)

    def size_mb(self, run: Run, now: float) -> int:
        """For timing only. The guest knows what it has plugged before libvirt does."""
        said = self.daemon.said.get(now)
        said_mb = min(said.burst_mb, run.hotplug_target_mb or 0) if said else 0
        return run.current_mb + max(self.guest.plugged_mb, said_mb)

    async def after_poll(self, run: Run, domain: Domain) -> None:
        guest, wanted = self.guest, run.urgent
        # An earlier agent may have left it raised.
        if run.pid and (not self._priority or wanted != self._is_boosted):
            record = self.host.settings.state_dir / "hurried" / guest.uuid
            self._priority = self._priority or await guest.call_pool(Priority, run.pid, record)
            self._is_boosted = wanted
            try:
                await guest.call_pool(self._priority.raise_ if wanted else self._priority.restore)
            except OSError as error:
                LOG.debug("Cannot change the priority of %r: %s", guest.name, error)

    def is_settled(self) -> bool:
        return not self._is_boosted

    def inactive_reason(self, run: Run, now: float) -> str | None:
        return inactive.no_hints(self.guest, run, now)

    def status(self, is_active: bool, now: float) -> Mapping[str, object]:
        said = self.daemon.said.get(now)
        return {
            "working_set": self._describe_working_set(said, now),
            "demand": self._describe_requests(said, now) if said and is_active else None,
        }

    def _describe_working_set(self, said: Pressure | None, now: float) -> object:
        run = self.guest.run
        if not self.guest.spec or not run or not run.history or not run.sampler.fresh(now):
            return None
        scanned = said if said and PressureFlag.SCANNED in said.flags else None
        return {
            "method": "mglru" if scanned else "refaults",
            "total_mb": round(run.history.hot_mb),
            "anon_mb": scanned and scanned.hot_anon_mb,
            "file_mb": scanned and scanned.hot_file_mb,
        }

    def _describe_requests(self, said: Pressure, now: float) -> object:
        last = self.requests.last
        return {
            "trigger": "psi" if PressureFlag.HAS_PSI in said.flags else "watermark",
            "quiet_s": round(now - self.daemon.said.heard_at, 1),
            "prefetched_mb": said.prefetched_mb,
            "requests": self.requests.count,
            "throttled": self.requests.throttled + self.daemon.throttled,
            "last_request": last
            and {
                "wanted_mb": last.wanted_mb,
                "granted_mb": last.granted_mb,
                "donors": len(last.donors),
                **{f"{phase}_ms": last.phases_ms.get(phase) for phase in PHASES},
            },
        }


@functools.cache
def _flags(
    has_burst: bool, has_demand: bool, prefetch: bool, urgent: bool, rests: bool, trims: bool
) -> TermsFlag:
    """Cached, as arithmetic on flags is slow."""
    flags = TermsFlag(TermsFlag.BURST * has_burst | TermsFlag.REST * rests)
    if has_demand:
        flags |= TermsFlag.DEMAND | TermsFlag.PREFETCH * prefetch | TermsFlag.BOOST * urgent
        flags |= TermsFlag.TRIM * trims
    return flags
