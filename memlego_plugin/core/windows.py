# SPDX-License-Identifier: Apache-2.0
"""When a window is made, emptied and removed."""

from pathlib import Path

from memlego_plugin.core.guest import Guest
from memlego_plugin.core.state import HostState
from memlego_plugin.host import procfs
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.pool.account import Account
from memlego_plugin.pool.pool import Pool


def has_saved_image(save_dir: Path, name: str) -> bool:
    """True from the moment that a managed save begins, which is before libvirt says so."""
    return (save_dir / f"{name}.save").exists()


def is_saved(host: HostState, guest: Guest) -> bool:
    return guest.state is State.SAVED or has_saved_image(host.settings.save_dir, guest.name)


def owner(host: HostState, domain: Domain) -> tuple[int, int]:
    return domain.owner or host.qemu.owner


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
        account.forget_revocable()


async def in_use(guest: Guest) -> bool:
    """Whether a QEMU has the guest's window mapped, whatever libvirt says."""
    pid = await guest.call_pool(procfs.find_qemu, guest.uuid)
    return bool(pid and await guest.call_pool(procfs.address_of, pid, guest.account.window.path))


async def provide(host: HostState, guest: Guest, domain: Domain) -> None:
    """Give the guest the window that `domain` names, or none. No QEMU may use another."""
    if domain.window_mb or guest.account.entry.window_mb:
        await guest.call_pool(guest.account.provide_window, domain.window_mb, owner(host, domain))


async def clean_up(host: HostState, guest: Guest, domain: Domain) -> None:
    """After a guest that libvirt shows as stopped or saved."""
    account, generation, saved = guest.account, guest.generation, is_saved(host, guest)

    def in_one_step() -> bool:
        # So that a start that is being prepared comes wholly before or after.
        if procfs.find_qemu(guest.uuid) or guest.generation != generation:
            return False
        if not (domain.window_mb or domain.spec or saved):
            account.remove()
        elif saved and account.entry.window_mb:
            # Its image may name another window than its definition does.
            account.trim()
        else:
            prepare(host.pool, account, domain.window_mb, owner(host, domain), saved)
            if not saved:
                account.note_hotplug(0)
        return True

    if (guest.in_ledger or domain.window_mb) and not await guest.call_pool(in_one_step):
        guest.stale = True
