# SPDX-License-Identifier: Apache-2.0
"""Finding room in the budget for a guest that is about to start, or to arrive."""

import asyncio
import logging
import math
import time
from functools import partial

import async_timeout

from memlego_plugin.core import accounting
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.state import HostState
from memlego_plugin.errors import NoRoomError
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.spec import Spec

LOG = logging.getLogger(__name__)

_POLL_S = 0.05
# Long enough for another request's brief hold on a donor to end.
_PATIENCE_S = 2.0
# For a new QEMU's balloon driver to report.
_BOOT_S = 60.0
_MOST_NAMED = 3


class StartQueue:
    """Guests take turns, as the budget has room for one of them to boot at a time."""

    def __init__(self, host: HostState) -> None:
        self._host = host
        self._turn = asyncio.Lock()

    def boot_mb(self, guest: Guest, ram_mb: int) -> int:
        """The room that a boot needs. A host that pages finds the rest as the guest touches it."""
        return guest.spec.min_mb if self._host.paging and guest.spec else ram_mb

    def load_mb(self, guest: Guest, size_mb: int, spec: Spec | None) -> int:
        """The same for a restore or an arrival, which fills all of the guest's memory at once."""
        host = self._host
        if not host.paging or not spec:
            return size_mb
        most_mb = -self._missing_mb(guest, host.settings.overhead_mb, paused_too=False)
        return min(size_mb, max(spec.min_mb, most_mb - host.paging.headroom_mb))

    async def make_for_start(self, guest: Guest, size_mb: int) -> None:
        """Wait for as long as others are giving. The host's swap covers what they cannot."""
        # nova's driver has asked already, and now libvirt's hook does.
        if guest.starting_mb < size_mb and (why := await self._make(guest, size_mb, False)):
            LOG.warning("%r starts over the budget: %s", guest.name, why)
            self._host.events.add(guest, "room", f"starts over the budget: {why}")

    async def make_for_arrival(self, guest: Guest, size_mb: int) -> None:
        """A guest that runs on another host loses nothing by a refusal."""
        timeout_s = self._host.settings.room_timeout_s(size_mb)
        try:
            async with async_timeout.timeout(timeout_s + _PATIENCE_S):
                why = await self._make(guest, size_mb, whole=True)
        except asyncio.TimeoutError:
            why = f"other starts have been ahead of it for {timeout_s} s"
        if why:
            guest.starting_mb = 0
            self._host.events.tell(guest, "room", f"cannot move here: {why}")
            raise NoRoomError(f"{guest.name!r} cannot move here: {why}")

    def check_possible(self, guest: Guest, charge_mb: int) -> None:
        """Refuse at once an arrival that no amount of waiting for donors would make room for."""
        if (missing_mb := self._missing_mb(guest, charge_mb, paused_too=True)) > 0:
            raise NoRoomError(
                f"{guest.name!r} cannot move here: {missing_mb} MiB are missing "
                "even with every other guest at its floor; stop one, or raise budget_mb"
            )

    def check_pause(self, guest: Guest, charge_mb: int) -> None:
        """Refuse a newcomer that only the operator's pause stands in the way of."""
        now_mb, resumed_mb = (self._missing_mb(guest, charge_mb, b) for b in (False, True))
        if resumed_mb <= 0 < now_mb:
            raise NoRoomError(
                f"{guest.name!r} cannot come here: {now_mb} MiB are missing while resizing is "
                "paused; run 'memlego resume'"
            )

    async def _make(self, guest: Guest, size_mb: int, whole: bool) -> str | None:
        """Returns what is missing, and why. If only the `whole` will do, no part is waited for."""
        host = self._host
        if host.settings.observes:
            return None
        async with self._turn:
            guest.starting_mb, guest.starting_since = size_mb, math.inf
            host.note_change(urgent=True)
            began = time.monotonic()
            try:
                why = await self._wait(guest, whole)
            finally:
                guest.starting_since = time.monotonic()
        LOG.info("%r has waited %.1f s for room", guest.name, guest.starting_since - began)
        return why

    async def _wait(self, guest: Guest, whole: bool) -> str | None:
        host, hoped_at = self._host, time.monotonic()
        deadline = hoped_at + host.settings.room_timeout_s(guest.starting_mb)
        while (short_mb := -accounting.free_mb(host)) > 0:
            now = time.monotonic()
            if _to_come_mb(host, now, guest) >= (short_mb if whole else 1):
                hoped_at = now
            if now > min(deadline, hoped_at + _PATIENCE_S):
                return _explain(host, short_mb, now, guest)
            await asyncio.sleep(_POLL_S)
        return None

    def _missing_mb(self, guest: Guest, charge_mb: int, paused_too: bool) -> int:
        """Once every other guest is at its floor."""
        host = self._host
        least_mb = charge_mb + (accounting.pool_charge_mb(host) if host.paging else host.pool_mb)
        for other in host.guests.values():
            if other is not guest:
                spec = other.spec if paused_too or not host.holds_still(other) else None
                floor_mb = spec.min_mb + host.settings.overhead_mb if spec else math.inf
                least_mb += int(min(accounting.charge_mb(host, other), floor_mb))
        return least_mb - host.settings.budget_mb


def deficit(host: HostState) -> str | None:
    """Why the host is over its budget, if nothing is about to mend that."""
    now, short_mb = time.monotonic(), -accounting.free_mb(host)
    if host.settings.observes or short_mb <= host.settings.tuning.dead_band_mb:
        return None
    return _explain(host, short_mb, now) if _to_come_mb(host, now) < short_mb else None


def _to_come_mb(host: HostState, now: float, asker: Guest | None = None) -> int:
    others = (guest for guest in host.guests.values() if guest is not asker)
    return sum(_above_floor_mb(host, guest) for guest in others if not _obstacle(host, guest, now))


def _explain(host: HostState, short_mb: int, now: float, asker: Guest | None = None) -> str:
    holders = [g for g in host.guests.values() if g is not asker and _above_floor_mb(host, g)]
    holders.sort(key=partial(_above_floor_mb, host), reverse=True)
    named = [
        f"{guest.name!r} has {_above_floor_mb(host, guest)} MiB above its floor, and "
        + (_obstacle(host, guest, now) or "is slow to give")
        for guest in holders[:_MOST_NAMED]
    ]
    return "; ".join([f"{short_mb} MiB are missing", *(named or ["no guest is above its floor"])])


def _above_floor_mb(host: HostState, guest: Guest) -> int:
    run, spec = guest.run, guest.spec
    if host.paging and spec:
        return max(0, accounting.charge_mb(host, guest) - host.settings.overhead_mb - spec.min_mb)
    size_mb = max(run.current_mb, run.reach_mb) if run else guest.kept_mb * bool(guest.expected)
    return max(0, max(size_mb, guest.starting_mb) - spec.min_mb) if spec else 0


def _obstacle(host: HostState, guest: Guest, now: float) -> str | None:
    """Why the guest cannot be expected to shrink."""
    run = guest.run
    if host.holds_still(guest):
        return "is held still until 'memlego resume'"
    if host.paging and run and not guest.starting_mb:
        return None
    if guest.account.entry.moving or (run and run.in_job):
        return "is being saved or moved"
    if guest.starting_mb:
        return None if now < guest.starting_since + _BOOT_S else "has yet to run"
    if not run or guest.busy:
        return "is being restarted or changed"
    if guest.state is not State.RUNNING:
        return "is paused"
    if run.sampler.is_awaited(now, _BOOT_S):
        return None
    if not run.sampler.fresh(now):
        return "sends no statistics"
    if run.flagged or (run.history and now < run.history.stuck_until):
        return "cannot give it up"
    return None
