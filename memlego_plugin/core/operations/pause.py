# SPDX-License-Identifier: Apache-2.0
"""Holding sizes still, for the host or for one guest."""

from memlego_plugin.core.guest import Guest
from memlego_plugin.core.state import HostState
from memlego_plugin.errors import InvalidError


async def pause(host: HostState, guest: Guest | None) -> None:
    if not guest:
        host.admin.paused = True
    elif guest.uuid not in host.admin.paused_guests:
        host.admin.paused_guests.append(guest.uuid)
    await _announce(host, guest, "the operator has paused resizing")


async def resume(host: HostState, guest: Guest | None) -> None:
    """For the host, this ends each guest's pause as well."""
    admin = host.admin
    if guest and admin.paused:
        raise InvalidError(
            f"{guest.name!r} is paused with the whole host: run 'memlego resume' with no guest"
        )
    admin.paused = False
    admin.paused_guests = [key for key in admin.paused_guests if guest and key != guest.uuid]
    await _announce(host, guest, "the operator has resumed resizing")


async def _announce(host: HostState, guest: Guest | None, what: str) -> None:
    host.events.tell(guest, "order", what)
    host.note_change(urgent=True)
    await host.save_admin_state()
