# SPDX-License-Identifier: Apache-2.0
"""Holding sizes still, for the host or for one guest."""

from memlego_plugin.errors import InvalidError
from memlego_plugin.service.books import Books
from memlego_plugin.service.guest import Guest


async def pause(books: Books, guest: Guest | None) -> None:
    if not guest:
        books.orders.paused = True
    elif guest.uuid not in books.orders.paused_guests:
        books.orders.paused_guests.append(guest.uuid)
    await _announce(books, guest, "the operator has paused resizing")


async def resume(books: Books, guest: Guest | None) -> None:
    """For the host, this ends each guest's pause as well."""
    orders = books.orders
    if guest and orders.paused:
        raise InvalidError(
            f"{guest.name!r} is paused with the whole host: run 'memlego resume' with no guest"
        )
    orders.paused = False
    orders.paused_guests = [key for key in orders.paused_guests if guest and key != guest.uuid]
    await _announce(books, guest, "the operator has resumed resizing")


async def _announce(books: Books, guest: Guest | None, what: str) -> None:
    books.events.tell(guest, "order", what)
    books.note_change(urgent=True)
    await books.save_orders()
