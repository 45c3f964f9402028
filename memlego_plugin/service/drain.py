# SPDX-License-Identifier: Apache-2.0
"""Taking MemLego off a host's guests while they run.

A guest loses its spec, and with that gets its RAM back and leaves the pool. Then its window is
unplugged, as nothing would trim it on a host without the agent. This goes on for as
long as the order stands, since nova gives a guest its spec again at each hard reboot.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from memlego_plugin.errors import MemLegoError, NoRoomError
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.policy import admission, drain
from memlego_plugin.policy.admission import Promise
from memlego_plugin.service.books import Books
from memlego_plugin.service.complaints import Complaint
from memlego_plugin.service.guest import Guest, Plug, Run, wait_for
from memlego_plugin.service.operations import at_work_on
from memlego_plugin.service.specs import Specs
from memlego_plugin.service.swap import SwapBroker
from memlego_plugin.service.windows import Windows
from memlego_plugin.spec import Spec

LOG = logging.getLogger(__name__)

_STEP_S = 1.0
_ANSWER_S = 20.0
# QEMU takes no second request to unplug a device for five seconds.
_ASK_AGAIN_S = 5.5
_RETRY_S = 10.0


class Drain:
    def __init__(self, books: Books, broker: SwapBroker, windows: Windows) -> None:
        self._books = books
        self._broker = broker
        self._windows = windows
        self._specs = Specs(books, windows)
        self._begun = asyncio.Event()
        self._turn = asyncio.Lock()
        self._failures: dict[str, tuple[float, str]] = {}
        """When each guest may be tried again, and why it has to be."""
        self._asked_at: dict[str, float] = {}

    async def run(self) -> None:
        await self._books.complete.wait()
        complaint = Complaint(LOG, "The drain is held up: %s")
        while True:
            async with self._turn:
                if self._books.orders.draining and not self._books.settings.observes:
                    with complaint.trying():
                        await self._step()
            await wait_for(self._begun, _STEP_S)

    async def begin(self) -> None:
        self._books.check_manages("drain")
        if not self._books.orders.draining:
            self._books.events.tell(None, "order", "the operator has begun a drain")
        self._books.orders.draining = True
        self._begun.set()
        await self._books.save_orders()

    async def cancel(self) -> dict[str, Any]:
        """Open the host, and give guests their specs back."""
        books, restored, failed = self._books, {}, {}
        books.check_manages("cancel a drain")
        await books.complete.wait()
        async with self._turn:
            if books.orders.draining:
                books.events.tell(None, "order", "the operator has cancelled the drain")
            books.orders.draining = False
            books.fit_pool()
            specs = {
                guest: domain_xml.spec_from(attributes)
                for uuid, attributes in books.orders.released.items()
                if (guest := books.guests.get(uuid)) and not guest.terms
            }
            # Together they may fit where the first would not, beside the others' whole RAM.
            singly = not self._all_fit(specs)
            kept = {}
            for guest, spec in specs.items():
                try:
                    restored[guest.name] = await self._specs.replace(guest, spec, checked=singly)
                except MemLegoError as error:
                    failed[guest.name], kept[guest.uuid] = str(error), domain_xml.attributes(spec)
            books.orders.released = kept
            await books.save_orders()
        return {"needs_restart": restored, "failed": failed}

    def _all_fit(self, specs: Mapping[Guest, Spec]) -> bool:
        host, promises = self._books.capacity(), self._books.promises()
        for guest, spec in specs.items():
            if guest.domain:
                promises[guest.uuid] = Promise(guest.domain.ram_mb, spec.min_mb)
        try:
            admission.check_backstop(host, [*promises.values()])
            admission.check_budget(host, [*promises.values()])
        except NoRoomError:
            return False
        return True

    def progress(self) -> dict[str, Any]:
        """Without the order, this is what a drain would do."""
        books, plan, guests = self._books, self._plan(), []
        for guest in sorted(books.guests.values(), key=lambda each: each.name):
            if guest.terms or guest.in_ledger or guest.uuid in books.orders.released:
                stage, reason = self._stage(guest, plan)
                names = {"name": guest.name, "uuid": guest.uuid}
                guests.append({**names, "stage": stage, "reason": reason})
        orders = books.orders
        return {"draining": orders.draining, "in_placement": orders.in_placement, "guests": guests}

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
        if self._books.holds_still(guest):
            return "its size is held still: run 'memlego resume'"
        retry_at, error = self._failures.get(guest.uuid, (0, None))
        return error if time.monotonic() < retry_at else None

    def _plan(self) -> drain.Plan:
        books, promises = self._books, self._books.promises()
        guests = books.guests.values()
        for guest in guests:
            # It must be able to start, and no balloon will make room for that.
            if guest.domain and (guest.terms or guest.uuid in books.orders.released):
                promises.setdefault(guest.uuid, Promise(guest.domain.ram_mb, None))
        return drain.plan(
            replace(books.capacity(), pool_mb=books.settings.pool_mb),
            promises,
            candidates={g.uuid for g in guests if g.terms and not self._obstacle(g)},
            pooled=books.pool_users(),
        )

    async def _step(self) -> None:
        books = self._books
        for guest in [books.guests[key] for key in self._plan().released]:
            # The rest of the plan may count on the pool that this one was to give up.
            if guest.busy or guest.starting_mb or not await self._release(guest):
                break
        leaving = (g for g in books.guests.values() if g.in_ledger and not g.terms)
        await asyncio.gather(*(self._finish(g, g.run) for g in leaving if g.run))

    async def _release(self, guest: Guest) -> bool:
        books, spec = self._books, guest.domain and guest.domain.spec
        if not spec:
            return False
        was_drained = guest.uuid in books.orders.released
        books.orders.released[guest.uuid] = domain_xml.attributes(spec)
        try:
            await books.save_orders()
            await self._specs.replace(guest, None, checked=False)
        except (MemLegoError, OSError) as error:
            if not was_drained:
                books.orders.released.pop(guest.uuid, None)
            self._failures[guest.uuid] = time.monotonic() + _RETRY_S, str(error)
            return False
        books.events.tell(guest, "order", "the drain has taken its spec away")
        return True

    async def _finish(self, guest: Guest, run: Run) -> None:
        domain, now = guest.domain, time.monotonic()
        if not domain or guest.busy or guest.stale or run.in_job or self._obstacle(guest):
            return
        link = self._broker.links.get(guest.uuid)
        # The module empties a window that is taken away, but a daemon gets that done more gently.
        is_emptying = guest.account.entry.held and link and link.report()
        if domain.window_alias and not is_emptying:
            if now > self._asked_at.get(guest.uuid, 0) + _ASK_AGAIN_S:
                self._asked_at[guest.uuid] = now
                with suppress(MemLegoError, TimeoutError):
                    async with asyncio.timeout(_ANSWER_S):
                        await guest.ask(guest.handle.ask_to_unplug, domain.window_alias)
        elif not _still_to_do(guest):
            with at_work_on(guest):
                if await self._windows.in_use(guest):
                    return
                self._broker.disconnect(guest)
                await guest.change(guest.account.remove)
                run.target_mb = run.applied_mb = None
                run.plug = Plug()
            self._books.events.tell(guest, "order", "it has plain RAM and disk again")


def _still_to_do(guest: Guest) -> str | None:
    run, domain = guest.run, guest.domain
    if not run or not domain:
        return "its window is being removed"
    if domain.window_mb:
        held = guest.account.entry.held
        return "its swapped pages are going to its disk" if held else "it is giving up its window"
    if domain.region:
        return "it is giving up its trust group's region"
    if domain.burst_mb:
        return f"it still has {domain.burst_mb} MiB of burst"
    if domain.confinement:
        return "its soft limit is being lifted"
    if min(run.current_mb, run.applied_mb or 0) < domain.ram_mb:
        return f"it has {run.current_mb} of its {domain.ram_mb} MiB back"
    return None
