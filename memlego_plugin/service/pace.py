# SPDX-License-Identifier: Apache-2.0
"""How soon a guest is to be looked at again."""

from memlego_plugin.host.channel.protocol import PressureFlag
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.service import burst
from memlego_plugin.service.books import Books
from memlego_plugin.service.guest import Guest, Run

MANAGED_S = 0.4
UNMANAGED_S = 5.0
_HURRIED_S = 0.02
_MOVING_S = 0.1
# A little over the period of the statistics.
_MOST_MANAGED_S = 1.1
# While its daemon will speak up if anything changes.
_QUIET_S = 1.5
_STOPPED_S = 30.0
_BEATS = 10


def pause_s(guest: Guest, books: Books, now: float) -> float:
    run = guest.run
    if guest.stale or guest.busy or guest.starting_mb:
        return MANAGED_S
    if not run:
        return UNMANAGED_S if guest.refusal else _STOPPED_S
    if not guest.in_ledger or books.settings.observes:
        return UNMANAGED_S
    if guest.state is State.RUNNING and run.current_mb != run.target_mb:
        return _HURRIED_S if run.hurried else _MOVING_S
    stretch = books.stretch if is_settled(guest, run, now) else 1
    watched = run.daemon.says(PressureFlag.HAS_TERMS, now)
    quiet = watched and guest.has_demand and not guest.frozen
    if quiet and not burst.is_moving(guest, run.plug):
        return _QUIET_S * (2 * stretch - 1)
    return min(MANAGED_S * stretch, _MOST_MANAGED_S)


def in_step(pause_s: float, now: float) -> float:
    """Up to a tenth less, so that watchers wake together: waking costs as much as looking."""
    return pause_s - (now + pause_s) % (pause_s / _BEATS)


def is_settled(guest: Guest, run: Run, now: float) -> bool:
    """Nothing is under way that its watcher has a part in."""
    if guest.stale or guest.busy or guest.starting_mb or guest.account.entry.moving_until:
        return False
    if run.in_job or run.flagged or run.hurried or run.has_priority:
        return False
    if not guest.spec or not guest.domain or guest.domain.confinement:
        return False
    if run.membership.owed_since or bool(guest.spec.member_of) != bool(run.membership.seat):
        return False
    return (
        guest.state is State.RUNNING
        and run.current_mb == run.target_mb == run.applied_mb == run.reach_mb
        and not burst.is_moving(guest, run.plug)
        and run.plug.target_mb == run.plug.applied_mb
        and bool(run.sampler.fresh(now))
    )
