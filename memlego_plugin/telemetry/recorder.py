# SPDX-License-Identifier: Apache-2.0
"""Noting how each guest fares, for the journal and the metrics."""

import logging
import time
from dataclasses import dataclass

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.core import rest
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.log_once import LogOnce
from memlego_plugin.core.run import Run
from memlego_plugin.core.state import HostState
from memlego_plugin.core.tasks import Worker
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.policy.model import Grade
from memlego_plugin.telemetry import needs
from memlego_plugin.telemetry.journal.schema import Identity, Span
from memlego_plugin.telemetry.journal.writer import Writer

LOG = logging.getLogger(__name__)

_SAMPLE_S = 1.0
_WRITE_S = 5.0


@dataclass(slots=True)
class Shortfall:
    used_mb: int
    is_guess: bool = False
    """It gives no figures, so that is what its QEMU holds."""
    unmet_mb: int = 0
    """What its working set lacks of its size."""
    stalled: float = 0.0
    """The part of the time in which some task of its waits for memory."""


def shortfall(guest: Guest, run: Run, now: float) -> Shortfall:
    past = run.history
    if not past or run.grade is Grade.SILENT:
        return Shortfall(
            min(run.resident_mb, run.current_mb), is_guess=True, stalled=run.paging_stall
        )
    unmet_mb = 0
    if run.grade is Grade.CRITICAL:
        unmet_mb = max(0, round(past.hot_mb) - run.current_mb - guest.plugged_mb)
    stalled = max(run.paging_stall, hints.stalled if (hints := run.hints.get(now)) else 0.0)
    return Shortfall(round(past.present_mb), False, unmet_mb, stalled)


class Recorder:
    def __init__(self, host: HostState) -> None:
        settings = host.settings
        self._host = host
        self._writer = Writer(settings.journal, settings.journal_days, settings.journal_mb)
        self._in_thread = Worker("journal")
        self._spans: dict[Guest, Span] = {}
        self._ended: list[tuple[Guest, Span]] = []

    async def keep_sampling(self) -> None:
        sampled_at = time.monotonic()
        while True:
            pause_s = max(_SAMPLE_S, _SAMPLE_S * self._host.poll_factor / 2)
            most_s = 2 * (rest.PERIOD_S if self._host.rest.is_on else pause_s)
            await self._host.rest.sleep(pause_s)
            now, minute = time.monotonic(), int(time.time() // 60)
            # An agent that was stopped has seen nothing meanwhile.
            seconds, sampled_at = min(now - sampled_at, most_s), now
            for guest in self._host.guests.values():
                if guest.run and guest.state is State.RUNNING:
                    self._sample(guest, guest.run, now, minute, seconds)
            # No guest was starved during a rest.
            needs.sample(self._host, now, min(seconds, 2 * pause_s))

    async def keep_writing(self) -> None:
        """What cannot be written is lost, and nothing else waits for the disk."""
        log_once = LogOnce(LOG, "The journal has a gap from now on: %s")
        while True:
            await self._host.rest.sleep(_WRITE_S)
            spans = [
                (_identity(guest), span) for guest, span in (*self._ended, *self._spans.items())
            ]
            self._spans, self._ended = {}, []
            events = [
                (_identity(guest) if guest else None, event)
                for guest, event in self._host.events.take()
            ]
            if self._host.settings.journal_days:
                with log_once.trying():
                    await self._in_thread(self._writer.write, time.time(), spans, events)
                self._host.health.journal_error = log_once.error

    def _sample(self, guest: Guest, run: Run, now: float, minute: int, seconds: float) -> None:
        assert guest.domain
        state, span = shortfall(guest, run, now), self._spans.get(guest)
        if span and (span.minute, span.is_guess) != (minute, state.is_guess):
            self._ended.append((guest, span))
            span = None
        if not span:
            floor_mb = guest.spec.min_mb if guest.spec else None
            span = Span(minute, guest.domain.ram_mb, floor_mb, run.current_mb)
            span.is_guess, self._spans[guest] = state.is_guess, span
        span.least_mb = min(span.least_mb, run.current_mb)
        span.most_mb = max(span.most_mb, run.current_mb)
        span.used_mb = max(span.used_mb, state.used_mb)
        span.burst_mb = max(span.burst_mb, guest.plugged_mb)
        span.swap_mb = max(span.swap_mb, guest.account.entry.swap_chunks * CHUNK_MB)
        if state.stalled:
            span.stalled_ms += round(state.stalled * seconds * 1000)
            guest.totals["stalled_s"] += state.stalled * seconds
        if state.unmet_mb:
            span.unmet_mb = max(span.unmet_mb, state.unmet_mb)
            span.unmet_ms += round(seconds * 1000)
            guest.totals["unmet_s"] += seconds
        cause = self._cause(guest, run) if state.unmet_mb else None
        if cause and cause != run.short_for:
            sizes = {"lacks_mb": state.unmet_mb, "holds_mb": run.current_mb + guest.plugged_mb}
            self._host.events.add(guest, "short", f"goes short, as {cause}", **sizes)
        run.short_for = cause

    def _cause(self, guest: Guest, run: Run) -> str:
        assert guest.domain
        has_its_ram = run.current_mb >= guest.domain.ram_mb
        if has_its_ram and guest.plugged_mb >= guest.most_hotplug_mb:
            return "it has all the RAM that it may"
        if self._host.holds_still(guest):
            return "resizing is paused"
        if run.flagged:
            return "it is confined to its share"
        if has_its_ram and guest.plugged_mb >= (run.hotplug_target_mb or 0):
            return "the pool has no more burst for it"
        if guest.uuid in self._host.starved:
            return "the other guests can give no more"
        return "memory is still on its way"


def _identity(guest: Guest) -> Identity:
    owner = (guest.domain.title, guest.domain.project) if guest.domain else ()
    return Identity(guest.uuid, guest.name, *owner)
