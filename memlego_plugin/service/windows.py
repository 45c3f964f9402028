# SPDX-License-Identifier: Apache-2.0
"""When a window is made, frozen, emptied and removed."""

from pathlib import Path

from memlego_plugin.host import procfs
from memlego_plugin.host.domain_xml import Domain
from memlego_plugin.host.hypervisor import State
from memlego_plugin.pool.account import Account
from memlego_plugin.service.books import Books
from memlego_plugin.service.guest import Guest

IMAGE_SUFFIX = ".save"


def has_saved_image(save_dir: Path, name: str) -> bool:
    """True from the moment that a managed save begins, which is before libvirt says so."""
    return (save_dir / f"{name}{IMAGE_SUFFIX}").exists()


def empty(account: Account) -> None:
    """Only for a guest whose QEMU is gone and whose next one boots afresh."""
    account.thaw(account.epoch)
    account.keep(0)
    account.record_burst(0)


def prepare(
    account: Account, size_mb: int, owner: tuple[int, int], saved: bool, foreign: bool
) -> None:
    """Ready the window for a QEMU that is about to start.

    It may load a managed save (`saved`), or an image from elsewhere (`foreign`).
    """
    known = (saved or account.entry.moving) and account.entry.window_mb == size_mb
    if not size_mb and not account.entry.window_mb:
        return
    account.provide_window(size_mb, owner)
    if known:
        account.freeze()
        account.back_grants()
    elif saved or foreign:
        account.adopt_all()
    else:
        empty(account)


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
        return bool(pid and await guest.change(procfs.maps_file, pid, guest.account.window.path))

    async def provide(self, guest: Guest, domain: Domain) -> None:
        """Give the guest the window that `domain` names, or none. No QEMU may use another."""
        if domain.window_mb or guest.account.entry.window_mb:
            await guest.change(guest.account.provide_window, domain.window_mb, self.owner(domain))

    async def follow(self, guest: Guest, epoch: int) -> None:
        """Act on what the watcher saw, in a look that began at `epoch` of the account."""
        domain, account = guest.domain, guest.account
        if not domain:
            return
        if guest.state is State.PAUSED:
            if not account.frozen:
                await guest.change(account.freeze)
        elif guest.run:
            if not guest.run.in_job:
                await guest.change(account.thaw, epoch)
        elif self.is_saved(guest):
            await self._keep_for_restore(guest, domain, epoch)
        elif guest.in_ledger or domain.window_mb:
            await self._clean_up(guest, domain)

    async def _keep_for_restore(self, guest: Guest, domain: Domain, epoch: int) -> None:
        account = guest.account
        if account.frozen:
            await guest.change(account.deflate, epoch)
        elif account.entry.window_mb:
            await guest.change(account.freeze)
        elif domain.window_mb:
            # The ledger was lost with the window. Only the image knows what the guest holds.
            await self.provide(guest, domain)
            await guest.change(account.adopt_all)

    async def _clean_up(self, guest: Guest, domain: Domain) -> None:
        generation = guest.generation
        qemu = await guest.change(procfs.find_qemu, guest.uuid)
        if qemu or guest.generation != generation:
            guest.stale = True
            return

        def clean_up() -> None:
            # One step, so that a start that is being prepared comes wholly before or after.
            if not domain.window_mb and not domain.spec:
                guest.account.remove()
            else:
                guest.account.provide_window(domain.window_mb, self.owner(domain))
                empty(guest.account)

        await guest.change(clean_up)
