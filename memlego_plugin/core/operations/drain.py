# SPDX-License-Identifier: Apache-2.0
"""Taking MemLego off a host's guests while they run.

A guest loses its spec, and with that gets its RAM back and leaves the pool. Then its window is
unplugged, as nothing would trim it on a host without the agent. This goes on for as
long as the drain is on, since nova gives a guest its spec again at each hard reboot.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import async_timeout

from memlego_plugin.core import accounting, commitments, windows
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.log_once import LogOnce
from memlego_plugin.core.operations.lifecycle import operation
from memlego_plugin.core.operations.spec_editor import SpecEditor
from memlego_plugin.core.run import Run
from memlego_plugin.core.state import HostState
from memlego_plugin.core.tasks import wait_for
from memlego_plugin.errors import MemLegoError, NoRoomError
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.hypervisor import UNPLUG_AGAIN_S, State
from memlego_plugin.policy import admission, drain
from memlego_plugin.policy.admission import Commitment
from memlego_plugin.spec import Spec

LOG = logging.getLogger(__name__)

_STEP_S = 1.0
_ANSWER_S = 20.0
_RETRY_S = 10.0


class Drain:
    def __init__(self, host: HostState) -> None:
        self._host = host
        self._editor = SpecEditor(host)
        self._begun = asyncio.Event()
        self._turn = asyncio.Lock()
        self._failures: dict[str, tuple[float, str]] = {}
        """When each guest may be tried again, and why it has to be."""
        self._asked_at: dict[str, float] = {}

    async def run(self) -> None:
        await self._host.complete.wait()
        log_once = LogOnce(LOG, "The drain is held up: %s")
        while True:
            async with self._turn:
                if self._host.admin.draining and not self._host.settings.observes:
                    with log_once.trying():
                        await self._step()
            if not self._host.admin.draining:
                await self._begun.wait()
            await wait_for(self._begun, _STEP_S)

    async def begin(self) -> None:
        self._host.check_manages("drain")
        if not self._host.admin.draining:
            self._host.events.tell(None, "order", "the operator has begun a drain")
        self._host.admin.draining = True
        self._begun.set()
        await self._host.save_admin_state()

    async def cancel(self) -> dict[str, Any]:
        """Open the host, and give guests their specs back."""
        host, restored, failed = self._host, {}, {}
        host.check_manages("cancel a drain")
        await host.complete.wait()
        async with self._turn:
            if host.admin.draining:
                host.events.tell(None, "order", "the operator has cancelled the drain")
            host.admin.draining = False
            accounting.fit_pool(host)
            specs = {
                guest: domain_xml.spec_from(attributes)
                for uuid, attributes in host.admin.released.items()
                if (guest := host.guests.get(uuid)) and not guest.terms
            }
            # Together they may fit where the first would not, beside the others' whole RAM.
            singly = not self._all_fit(specs)
            kept = {}
            for guest, spec in specs.items():
                try:
                    restored[guest.name] = await self._editor.replace(guest, spec, checked=singly)
                except MemLegoError as error:
                    failed[guest.name], kept[guest.uuid] = str(error), domain_xml.attributes(spec)
            host.admin.released = kept
            await host.save_admin_state()
        return {"needs_restart": restored, "failed": failed}

    def _all_fit(self, specs: Mapping[Guest, Spec]) -> bool:
        room, made = commitments.capacity(self._host), commitments.by_guest(self._host)
        for guest, spec in specs.items():
            if guest.domain:
                made[guest.uuid] = Commitment(guest.domain.ram_mb, spec.min_mb)
        try:
            admission.check_backstop(room, [*made.values()])
            admission.check_budget(room, [*made.values()])
        except NoRoomError:
            return False
        return True

    def progress(self) -> dict[str, Any]:
        """Before it is begun, this is what a drain would do."""
        host, plan, guests = self._host, self._plan(), []
        for guest in sorted(host.guests.values(), key=lambda each: each.name):
            if guest.terms or guest.in_ledger or guest.uuid in host.admin.released:
                stage, reason = self._stage(guest, plan)
                names = {"name": guest.name, "uuid": guest.uuid}
                guests.append({**names, "stage": stage, "reason": reason})
        admin = host.admin
        return {"draining": admin.draining, "in_placement": admin.in_placement, "guests": guests}

    def _stage(self, guest: Guest, plan: drain.Plan) -> tuple[str, str | None]:
        if guest.uuid in plan.short_mb:
            return "no-room", (
                f"all of its RAM takes {plan.short_mb[guest.uuid]} MiB more than the budget has: "
                "move or delete a guest, or raise budget_mb"
            )
        if not guest.terms and not guest.in_ledger:
            return "plain", None
        if obstacle := self._obstacle(guest):
            return "blocked", obstacle
        return "leaving", None if guest.terms else _still_to_do(guest)

    def _obstacle(self, guest: Guest) -> str | None:
        if guest.state is State.SAVED:
            return "it has a saved image with MemLego's devices: start it"
        if guest.state is State.PAUSED and not guest.busy and not guest.starting_mb:
            return "libvirt has it paused: let it run"
        if self._host.holds_still(guest):
            return "its size is held still: run 'memlego resume'"
        retry_at, error = self._failures.get(guest.uuid, (0, None))
        return error if time.monotonic() < retry_at else None

    def _plan(self) -> drain.Plan:
        host, made = self._host, commitments.by_guest(self._host)
        guests = host.guests.values()
        for guest in guests:
            # It must be able to start, and no balloon will make room for that.
            if guest.domain and (guest.terms or guest.uuid in host.admin.released):
                made.setdefault(guest.uuid, Commitment(guest.domain.budgeted_mb, None))
        return drain.plan(
            replace(commitments.capacity(host), pool_mb=host.settings.pool_mb),
            made,
            candidates={g.uuid for g in guests if g.terms and not self._obstacle(g)},
            pooled=accounting.pool_users(host),
        )

    async def _step(self) -> None:
        host = self._host
        for guest in [host.guests[key] for key in self._plan().released]:
            # The rest of the plan may count on the pool that this one was to give up.
            if guest.busy or guest.starting_mb or not await self._release(guest):
                break
        leaving = (g for g in host.guests.values() if g.in_ledger and not g.terms)
        await asyncio.gather(*(self._finish(g, g.run) for g in leaving if g.run))

    async def _release(self, guest: Guest) -> bool:
        host, spec = self._host, guest.domain and guest.domain.spec
        if not spec:
            return False
        was_drained = guest.uuid in host.admin.released
        host.admin.released[guest.uuid] = domain_xml.attributes(spec)
        try:
            await host.save_admin_state()
            await self._editor.replace(guest, None, checked=False)
        except (MemLegoError, OSError) as error:
            if not was_drained:
                host.admin.released.pop(guest.uuid, None)
            self._failures[guest.uuid] = time.monotonic() + _RETRY_S, str(error)
            return False
        host.events.tell(guest, "order", "the drain has taken its spec away")
        return True

    async def _finish(self, guest: Guest, run: Run) -> None:
        domain, now = guest.domain, time.monotonic()
        if not domain or guest.busy or guest.stale or run.in_job or self._obstacle(guest):
            return
        # The module empties a window that is taken away, but a daemon gets that done more gently.
        is_emptying = guest.account.entry.held and run.report()
        if domain.window_alias and not is_emptying:
            if now > self._asked_at.get(guest.uuid, 0) + UNPLUG_AGAIN_S:
                self._asked_at[guest.uuid] = now
                with suppress(MemLegoError, asyncio.TimeoutError):
                    async with async_timeout.timeout(_ANSWER_S):
                        await guest.call_libvirt(guest.handle.ask_to_unplug, domain.window_alias)
        elif not _still_to_do(guest):
            with operation(guest):
                if await windows.in_use(guest):
                    return
                run.disconnect()
                await guest.call_pool(guest.account.remove)
                self._host.reset_bricks(guest)
                run.target_mb = run.hotplug_target_mb = None
            self._host.events.tell(guest, "order", "it has plain RAM and disk again")


def _still_to_do(guest: Guest) -> str | None:
    if not guest.run or not (domain := guest.domain):
        return "its window is being removed"
    if domain.window_mb and not guest.account.entry.held:
        return "it is giving up its window"
    if domain.confinement:
        return "its soft limit is being lifted"
    return next(filter(None, (b.leftover() for b in reversed(guest.bricks.values()))), None)
