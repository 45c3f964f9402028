# SPDX-License-Identifier: Apache-2.0
"""How soon a guest is to be polled again."""

from memlego_plugin.core.guest import Guest
from memlego_plugin.core.run import Run
from memlego_plugin.core.state import HostState
from memlego_plugin.host.libvirt.hypervisor import State

MANAGED_S = 0.4
UNMANAGED_S = 5.0
RESTING_S = 30.0
"""Only the journal and the status need the figures of a guest that rests."""
_URGENT_S = 0.02
_MOVING_S = 0.1
# A little over the period of the statistics.
_MOST_MANAGED_S = 1.1
_QUIET_S = 1.5
_STOPPED_S = 30.0
_BEATS = 10


def interval_s(host: HostState, guest: Guest, now: float) -> float:
    run = guest.run
    if guest.stale or guest.busy or guest.starting_mb:
        return MANAGED_S
    if not run:
        return UNMANAGED_S if guest.refusal else _STOPPED_S
    if not guest.in_ledger or host.settings.observes:
        return UNMANAGED_S
    if guest.state is State.RUNNING and run.current_mb != run.target_mb:
        return _URGENT_S if run.urgent else _MOVING_S
    if not is_settled(guest, run, now):
        # One that has no balloon driver never settles.
        is_idle = guest.is_mute and not (run.in_job or guest.account.entry.moving_until)
        return UNMANAGED_S if is_idle and host.leaves_alone(guest) else MANAGED_S
    if host.leaves_alone(guest):
        return RESTING_S if host.lets_rest(guest) else UNMANAGED_S
    if (hints := run.hints.get(now)) and hints.is_prompt:
        return quiet_s(host)
    return routine_s(host)


def in_step(interval_s: float, now: float) -> float:
    """Up to a tenth less, so that watchers wake together: waking costs as much as polling."""
    return interval_s - (now + interval_s) % (interval_s / _BEATS)


def routine_s(host: HostState) -> float:
    """For a settled guest, when only its figures can show that it is running low."""
    return min(MANAGED_S * host.poll_factor, _MOST_MANAGED_S)


def quiet_s(host: HostState) -> float:
    """For a settled guest whose daemon will speak up, and for the size of a swept one's QEMU."""
    return _QUIET_S * (2 * host.poll_factor - 1)


def is_swept(host: HostState, guest: Guest, now: float) -> bool:
    """Whether its routine polls are left to the sweeper."""
    return host.poll_factor > 1 and interval_s(host, guest, now) == routine_s(host)


def is_settled(guest: Guest, run: Run, now: float) -> bool:
    """Nothing is under way that its watcher has a part in."""
    if guest.stale or guest.busy or guest.starting_mb or guest.account.entry.moving_until:
        return False
    if run.in_job or run.flagged or run.urgent or guest.state is not State.RUNNING:
        return False
    if not guest.spec or not guest.domain or guest.domain.confinement:
        return False
    return bool(run.sampler.fresh(now)) and all(b.is_settled() for b in guest.bricks.values())
