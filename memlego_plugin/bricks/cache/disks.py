# SPDX-License-Identifier: Apache-2.0
"""Which of a guest's disks it may cache."""

import asyncio
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

from memlego_plugin.bricks.cache.messages import MAX_DISKS, NO_DISK_SEQ, Caching, OfferedDisk
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.link import Latest
from memlego_plugin.errors import MemLegoError
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.disk_xml import Disk
from memlego_plugin.spec.model import DISK_KINDS

# A guest can claim new disks as often as it likes.
_CHECK_GAP_S = 0.5
_NEEDS_ADDRESSES = (
    "it has no serial of its own, and the guest's daemon is too old to find it without: "
    "run 'memlego-guest upgrade' in the guest"
)


class Disks:
    def __init__(self, guest: Guest, all_guests: Collection[Guest], said: Latest[Caching]) -> None:
        self._guest = guest
        self._all_guests = all_guests
        self._said = said
        self.checked_seq = NO_DISK_SEQ
        self._checking: asyncio.Task[None] | None = None

    def check_soon(self) -> None:
        """A disk that the guest has found may be where another was, and libvirt's event late."""
        if self._unchecked_seq() and (not self._checking or self._checking.done()):
            self._checking = asyncio.create_task(self._check())

    def _unchecked_seq(self) -> int:
        said = self._said.get(time.monotonic())
        return said.disk_seq if said and said.disk_seq != self.checked_seq else 0

    async def _check(self) -> None:
        guest, run = self._guest, self._guest.run
        while run and guest.run is run and (seq := self._unchecked_seq()):
            with suppress(MemLegoError):
                disks = domain_xml.parse(await guest.call_libvirt(guest.handle.xml)).disks
                if disks == self._disks():
                    self.checked_seq = seq
                    guest.wake_link()
                else:
                    guest.invalidate()
            await asyncio.sleep(_CHECK_GAP_S)

    def offered(self) -> tuple[OfferedDisk, ...]:
        chosen = self._chosen()
        return tuple(
            OfferedDisk(d.serial, d.is_among(chosen), d.label, d.address, d.is_known_by_serial)
            for d, obstacle in self._judged()
            if not obstacle
        )

    def uncached(self, now: float) -> dict[str, str]:
        """Each disk that the spec asks for in vain, with the reason."""
        chosen, said = self._chosen(), self._said.get(now)
        known = {*DISK_KINDS, *(name for disk in self._disks() for name in disk.names)}
        found = {name: "the domain has no such disk" for name in chosen if name not in known}
        for disk, obstacle in self._judged():
            is_hidden = said and not said.disk_seq and not disk.is_known_by_serial
            if disk.is_among(chosen) and (obstacle or is_hidden):
                found[disk.target] = obstacle or _NEEDS_ADDRESSES
        return found

    def depend_on_others(self) -> bool:
        return any(disk.doubt and disk.is_among(self._chosen()) for disk in self._disks())

    def _judged(self) -> Iterator[tuple[Disk, str | None]]:
        """Each disk, the chosen ones first, and why it may not be cached."""
        chosen, room = self._chosen(), MAX_DISKS
        writers = self._other_writers() if self.depend_on_others() else {}
        for disk in sorted(self._disks(), key=lambda disk: not disk.is_among(chosen)):
            obstacle = disk.obstacle(chosen, writers)
            room -= not obstacle
            yield disk, obstacle or (f"only {MAX_DISKS} disks can be cached" if room < 0 else None)

    def _other_writers(self) -> dict[str, str]:
        """Stopped domains count too, as nothing keeps them from starting."""
        others = (g.domain for g in self._all_guests if g.domain and g is not self._guest)
        return {key: d.name for d in others for disk in d.disks for key in disk.writes}

    def _disks(self) -> tuple[Disk, ...]:
        return self._guest.domain.disks if self._guest.domain else ()

    def _chosen(self) -> tuple[str, ...]:
        return self._guest.spec.cache_disks if self._guest.spec else ()
