# SPDX-License-Identifier: Apache-2.0
"""What the guests need of this host's RAM, for those who place and move them."""

import math
import time

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.core import accounting
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.run import Run
from memlego_plugin.core.state import HostState
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.policy import cold
from memlego_plugin.policy.model import Grade
from memlego_plugin.policy.needs import HostNeed


def sample(host: HostState, now: float, seconds: float) -> None:
    """`seconds` have passed since the last sample."""
    starved = set(host.starved)
    for key, guest in () if host.admin.paused else host.guests.items():
        if guest.run and (key in starved or guest.run.is_squeezed):
            guest.run.starvation.add(now, seconds)
    needs_mb = {key: _need_mb(host, g, g.run, now) for key, g in host.guests.items() if g.run}
    host.needs.note(now, needs_mb, _is_starved(host, now))


def _is_starved(host: HostState, now: float) -> bool:
    return any(g.run and g.run.starvation.lasts(now) for g in host.guests.values())


def of_host(host: HostState) -> HostNeed:
    now, budget_mb = time.monotonic(), host.settings.budget_mb
    room_mb = budget_mb - (cold.headroom_mb(budget_mb) if host.paging else host.pool_mb)
    return host.needs.of_host(now, room_mb, _is_starved(host, now))


def _need_mb(host: HostState, guest: Guest, run: Run, now: float) -> int:
    if host.paging and run.active_mb is not None:
        return run.active_mb + guest.account.entry.swap_chunks * CHUNK_MB
    spec, past = guest.spec, run.history
    can_give = guest.state is State.RUNNING and run.grade is not Grade.SILENT and not run.flagged
    if not (spec and guest.domain and past and can_give) or now < past.stuck_until:
        return accounting.charge_mb(host, guest)
    size_mb = math.ceil(past.hot_mb / (1 - host.settings.tuning.cushion_free))
    return min(max(size_mb, spec.min_mb), guest.domain.ram_mb) + host.settings.overhead_mb
