# SPDX-License-Identifier: Apache-2.0
"""Flagging guests that will not give back, and confining them. None loses a byte by it."""

import logging
import math
import time

from memlego_plugin.core import accounting
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.guest_brick import PoolUser
from memlego_plugin.core.run import Run
from memlego_plugin.core.state import HostState
from memlego_plugin.errors import MemLegoError, UnavailableError
from memlego_plugin.host import procfs
from memlego_plugin.host.cgroups import PAGE_TABLES_ONE_IN
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.policy import confinement
from memlego_plugin.policy.confinement import Holder, Standing
from memlego_plugin.policy.model import Grade

LOG = logging.getLogger(__name__)

_POLL_S = 1.0
_OVERDRAFT_S = 10.0
_MEASURE_GAP_S = 10.0
# On a host that pages, where it is protected along with the floor.
_ROUTINE_MEASURE_GAP_S = 600.0


class Enforcer:
    def __init__(self, host: HostState) -> None:
        self._host = host

    async def run(self) -> None:
        while True:
            await self._host.rest.sleep(_POLL_S * self._host.poll_factor)
            self._judge(time.monotonic())

    def _judge(self, now: float) -> None:
        host, holders, runs = self._host, [], {}
        for guest in host.guests.values():
            if not guest.run:
                continue
            if holder := self._holder(guest, guest.run, now):
                holders.append(holder)
                runs[guest.uuid] = guest.run
            else:
                # Its time does not run while it cannot give, and its flag goes with its spec.
                share_mb = guest.run.standing.share_mb if guest.terms else None
                guest.run.standing = Standing(share_mb=share_mb)
        free_mb, overhead_mb = accounting.unassigned_mb(host), host.settings.overhead_mb
        charged_mb = sum(
            accounting.size_charge_mb(host, host.guests[key]) - max(overhead_mb, run.own_mb)
            for key, run in runs.items()
        )
        standings = confinement.judge(
            holders,
            {key: run.standing for key, run in runs.items()},
            room_mb=free_mb + charged_mb,
            free_mb=free_mb,
            now=now,
            tuning=host.settings.tuning,
        )
        for key, run in runs.items():
            before, run.standing = run.standing, standings[key]
            if run.standing.share_mb != before.share_mb:
                self._announce(host.guests[key], run)

    def _holder(self, guest: Guest, run: Run, now: float) -> Holder | None:
        spec, domain = guest.spec, guest.domain
        if not spec or not domain or guest.state is not State.RUNNING or not run.seen_at:
            return None
        if guest.busy or guest.starting_mb or run.in_job:
            return None
        if self._host.holds_still(guest):
            return None
        # The guest writes its balloon's figure.
        hidden_mb = _unexplained_mb(guest, run, self._host.settings.overhead_mb)
        held_mb = run.current_mb + hidden_mb + guest.excess_mb
        # A stuck donor is let be for a while, and then asked again.
        tuning = self._host.settings.tuning
        stuck = bool(run.history and now < run.history.stuck_until + tuning.stuck_window_s)
        owes = held_mb > run.reach_mb + tuning.dead_band_mb
        return Holder(
            id=guest.uuid,
            ram_mb=domain.ram_mb,
            min_mb=spec.min_mb,
            shares=spec.shares,
            held_mb=held_mb,
            owed_pool_mb=_owed_pool_mb(guest, run, now),
            critical=run.grade is Grade.CRITICAL,
            defiant=stuck or owes or run.grade is Grade.SILENT,
        )

    def _announce(self, guest: Guest, run: Run) -> None:
        if (share_mb := run.standing.share_mb) is None:
            self._host.events.tell(guest, "confinement", "it has given back what it kept")
            run.unconfined_for, run.swapped_mb = None, 0
        else:
            LOG.warning("%r keeps what is not its own, and is held to %d MiB", guest.name, share_mb)
            why = "keeps what is not its own, and is held to its share"
            self._host.events.add(guest, "confinement", why, share_mb=share_mb)
            run.aim(min(share_mb, run.target_mb or share_mb))
        guest.wake.set()
        self._host.note_change()


def _owed_pool_mb(guest: Guest, run: Run, now: float) -> int:
    owed_mb = sum(b.owed_mb(run) for b in guest.bricks.values() if isinstance(b, PoolUser))
    return owed_mb + run.overdrawn_mb * (now < run.overdrawn_at + _OVERDRAFT_S)


def _unexplained_mb(guest: Guest, run: Run, overhead_mb: int) -> int:
    """What its QEMU holds beyond all that it is known to have, and a margin for video RAM."""
    known_mb = run.current_mb + guest.account.hotplug_mb + max(overhead_mb, run.own_mb)
    return max(0, run.resident_mb + run.swapped_mb - known_mb - overhead_mb)


async def enforce(guest: Guest, run: Run, domain: Domain, overhead_mb: int) -> None:
    """Bring the domain's soft limit into line with its standing. For its watcher."""
    gap_s = math.inf if run.held_mb is None else _ROUTINE_MEASURE_GAP_S
    if run.flagged or _unexplained_mb(guest, run, overhead_mb):
        gap_s = _MEASURE_GAP_S
    if run.pid and time.monotonic() - run.own_measured_at > gap_s:
        run.own_mb = await guest.call_pool(procfs.own_mb, run.pid)
        run.own_measured_at = time.monotonic()
    share_mb, mark = run.standing.share_mb, domain.confinement
    if share_mb is None:
        if mark:
            await guest.call_libvirt(guest.handle.release, mark)
            guest.invalidate()
        return
    run.swapped_mb = await guest.call_pool(procfs.swapped_mb, run.pid) if run.pid else 0
    limit_mb = share_mb + guest.account.hotplug_mb + max(overhead_mb, run.own_mb)
    limit_mb += domain.ram_mb // PAGE_TABLES_ONE_IN
    if run.unconfined_for or (mark and mark.share_mb == share_mb and mark.allows(limit_mb)):
        return
    if not procfs.swap_mb():
        # The limit would stall it for good.
        run.unconfined_for = "the host has no swap"
        return
    try:
        await guest.call_libvirt(guest.handle.confine, mark, share_mb, limit_mb)
    except UnavailableError:
        raise
    except MemLegoError as error:
        LOG.warning("Cannot confine %r: %s", guest.name, error)
        run.unconfined_for = str(error)
    guest.invalidate()
