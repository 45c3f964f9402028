# SPDX-License-Identifier: Apache-2.0
"""Taking in what a poll has read, whether a watcher made it or the sweeper."""

import time

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.run import Run
from memlego_plugin.core.state import HostState
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import Figures
from memlego_plugin.policy.model import Grade


def take_figures(guest: Guest, run: Run, domain: Domain, figures: Figures) -> bool:
    """Returns whether there is a new sample."""
    ram_mb = domain.ram_mb
    # The guest writes this figure too.
    run.current_mb = figures.current_mb if 0 < figures.current_mb <= ram_mb else ram_mb
    run.in_job, run.seen_at = figures.in_job, time.monotonic()
    size_mb, most_mb = run.current_mb + guest.plugged_mb, ram_mb + guest.account.hotplug_mb
    return run.sampler.take(run.seen_at, size_mb, most_mb, figures.stats)


def note_change(host: HostState, guest: Guest, run: Run) -> None:
    """Among many guests, one that is running out does not wait for the next decision."""
    if host.leaves_alone(guest):
        return
    sample, low = run.sampler.fresh(run.seen_at), host.settings.tuning.critical_free
    is_low = bool(sample and sample.available_mb < low * sample.size_mb)
    is_news = is_low and run.grade is not Grade.CRITICAL and host.poll_factor > 1
    host.note_change(urgent=run.urgent or is_news)


def pooled_mb(guest: Guest) -> int:
    """The kernel does not count a window on memlegofs as shared memory."""
    account = guest.account
    on_tmpfs = account.entry.window_mb and account.window.fills_when_read
    count = account.charged_chunks() + account.excess_chunks() if on_tmpfs else 0
    return count * CHUNK_MB + guest.region_mb
