# SPDX-License-Identifier: Apache-2.0
"""When a window is made, emptied and removed."""

from pathlib import Path

from memlego_plugin.host import procfs
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.pool.account import Account
from memlego_plugin.pool.pool import Pool
from memlego_plugin.service.books import Books
from memlego_plugin.service.guest import Guest


def has_saved_image(save_dir: Path, name: str) -> bool:
    """True from the moment that a managed save begins, which is before libvirt says so."""
    return (save_dir / f"{name}.save").exists()


def prepare(
    pool: Pool, account: Account, size_mb: int, owner: tuple[int, int], saved: bool
) -> None:
    """Ready the window for the next QEMU. None may have it now.

    Any image brings all of the window's contents along. A guest that is `saved`, or on its way
    here, keeps its grants only so that the pool has room for them.
    """
    if size_mb or account.entry.window_mb:
        pool.relocate(account)
        account.provide_window(size_mb, owner)
        account.keep(~0 if saved or account.entry.moving else 0)
        account.forget_cache()


class Windows:
    def __init__(self, books: Books) -> None:
        self._books = books

    def owner(self, domain: Domain) -> tuple[int, int]:
        return domain.owner or self._books.qemu.owner

    def is_saved(self, guest: Guest) -> bool:
        save_dir = self._books.settings.save_dir
        return guest.state is State.SAVED or has_saved_image(save_dir, guest.name)

    async def in_use(self, guest: Guest) -> bool:
        """Whether a QEMU has the guest's window mapped, whatever libvirt says."""
        pid = await guest.change(procfs.find_qemu, guest.uuid)
        return bool(pid and await guest.change(procfs.address_of, pid, guest.account.window.path))

    async def provide(self, guest: Guest, domain: Domain) -> None:
        """Give the guest the window that `domain` names, or none. No QEMU may use another."""
        if domain.window_mb or guest.account.entry.window_mb:
            await guest.change(guest.account.provide_window, domain.window_mb, self.owner(domain))

    async def prepare(self, guest: Guest, domain: Domain) -> None:
        terms = domain.window_mb, self.owner(domain), self.is_saved(guest)
        await guest.change(prepare, self._books.pool, guest.account, *terms)

    async def clean_up(self, guest: Guest, domain: Domain) -> None:
        """After a guest that libvirt shows as stopped or saved."""
        account, generation, saved = guest.account, guest.generation, self.is_saved(guest)

        def clean_up() -> bool:
            # One step, so that a start that is being prepared comes wholly before or after.
            if procfs.find_qemu(guest.uuid) or guest.generation != generation:
                return False
            if not (domain.window_mb or domain.spec or saved):
                account.remove()
            elif saved and account.entry.window_mb:
                # Its image may name another window than its definition does.
                account.trim()
            else:
                prepare(self._books.pool, account, domain.window_mb, self.owner(domain), saved)
                account.note_burst(account.entry.burst_mb * saved)
            return True

        if (guest.in_ledger or domain.window_mb) and not await guest.change(clean_up):
            guest.stale = True
