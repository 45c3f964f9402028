# SPDX-License-Identifier: Apache-2.0
"""What the host has promised its guests, and who may be promised more."""

import logging
from dataclasses import replace

from memlego_plugin.core.guest import Guest
from memlego_plugin.core.state import OBSERVING, HostState
from memlego_plugin.errors import NoRoomError
from memlego_plugin.host import procfs
from memlego_plugin.policy import admission
from memlego_plugin.policy.admission import Capacity, Commitment

LOG = logging.getLogger(__name__)


def capacity(host: HostState) -> Capacity:
    settings = host.settings
    backstop_mb = procfs.swap_mb() if settings.require_swap else None
    overhead_mb = settings.overhead_mb + (host.paging.extra_overhead_mb if host.paging else 0)
    return Capacity(settings.budget_mb, host.pool_mb, overhead_mb, backstop_mb, bool(host.paging))


def by_guest(host: HostState) -> dict[str, Commitment]:
    return {key: made for key, guest in host.guests.items() if (made := _commitment(host, guest))}


def check(host: HostState, guest: Guest, wanted: Commitment) -> None:
    """Raise NoRoomError unless the host can keep this commitment beside all the others."""
    room = capacity(host)
    others = [other for key, other in by_guest(host).items() if key != guest.uuid]
    admission.check_backstop(room, [*others, wanted])
    if admitted := guest.account.entry.admitted:
        # Asking for less is a way out of an overfull host, so it is never refused.
        before = admission.needed_mb(room, [*others, Commitment(*admitted)])
        room = replace(room, budget_mb=max(room.budget_mb, before))
    admission.check_budget(room, [*others, wanted])


async def admit(host: HostState, guest: Guest) -> None:
    """Judge the spec in the guest's XML, and record the verdict."""
    await host.complete.wait()
    entry = guest.account.entry
    if guest.terms == entry.admitted and (guest.name == entry.name or not guest.in_ledger):
        # The usual case waits for no other guest's admission.
        guest.refusal = None
        return
    async with host.admissions:
        terms, refusal = guest.terms, None
        if terms and not guest.spec:
            try:
                if host.settings.observes:
                    raise NoRoomError(OBSERVING)
                if Commitment(*terms) != guest.expected:
                    check(host, guest, Commitment(*terms))
            except NoRoomError as error:
                terms, refusal = None, str(error)
                if refusal != guest.refusal:
                    note_refusal(host, guest, error)
            else:
                LOG.info("%r is admitted: RAM %d, floor %d MiB", guest.name, *terms)
                host.events.add(guest, "spec", "is admitted", ram_mb=terms[0], min_mb=terms[1])
        guest.refusal = refusal
        if terms or guest.in_ledger:
            await guest.call_pool(guest.account.note_admission, guest.name, terms)


def note_refusal(host: HostState, guest: Guest, error: NoRoomError) -> None:
    LOG.warning("%r is not admitted: %s", guest.name, error)
    host.events.add(guest, "spec", f"is not admitted: {error}")


def _commitment(host: HostState, guest: Guest) -> Commitment | None:
    if expected := guest.expected:
        return expected
    if not guest.domain:
        admitted = guest.account.entry.admitted
        return Commitment(*admitted) if admitted else None
    if guest.terms and not guest.refusal and (host.paging or not guest.is_mute):
        return Commitment(*guest.terms)
    return Commitment(guest.domain.budgeted_mb, None) if guest.run or guest.starting_mb else None
