# SPDX-License-Identifier: Apache-2.0
"""Who is charged what against the budget.

A host that pages charges each guest what it holds. Any other charges it what it may hold.
"""

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.state import HostState


def charge_mb(host: HostState, guest: Guest) -> int:
    if not host.paging or not guest.run:
        return size_charge_mb(host, guest)
    return max(
        resident_mb(guest), guest.starting_mb and guest.starting_mb + host.settings.overhead_mb
    )


def resident_mb(guest: Guest) -> int:
    """What its QEMU holds in the host's RAM, beside what the pool counts."""
    if not (run := guest.run):
        return 0
    held_mb = run.resident_mb + guest.excess_mb if run.held_mb is None else run.held_mb
    return max(0, held_mb - guest.plugged_mb)


def size_charge_mb(host: HostState, guest: Guest) -> int:
    """The greater of what the guest may have and what its QEMU really holds."""
    return _ram_charge_mb(guest, host.settings.overhead_mb) + guest.excess_mb


def _ram_charge_mb(guest: Guest, overhead_mb: int) -> int:
    run, hotplug_mb = guest.run, guest.account.hotplug_mb
    if guest.starting_mb or not run:
        size_mb = guest.starting_mb or guest.kept_mb * bool(guest.expected)
        return size_mb and size_mb + overhead_mb
    if guest.domain and not guest.in_ledger:
        return max(guest.domain.budgeted_mb + overhead_mb, run.resident_mb)
    # Whatever a QEMU holds beyond its guest's size counts as overhead, honestly or not.
    overhead_mb = max(overhead_mb, run.resident_mb - run.current_mb - hotplug_mb)
    charged_mb = max(run.current_mb, run.reach_mb) + overhead_mb
    if limit_mb := guest.soft_limit_mb:
        return min(charged_mb, max(limit_mb, run.resident_mb) - hotplug_mb)
    return charged_mb


def pool_charge_mb(host: HostState) -> int:
    return host.pool.charged_chunks() * CHUNK_MB


def used_mb(host: HostState) -> int:
    return sum(charge_mb(host, guest) for guest in host.guests.values()) + pool_charge_mb(host)


def free_mb(host: HostState) -> int:
    return host.settings.budget_mb - used_mb(host) if host.paging else unassigned_mb(host)


def unassigned_mb(host: HostState) -> int:
    """By how much the guests' sizes may grow. The whole pool counts, so that no grant waits."""
    room_mb = host.settings.budget_mb + (host.paging.overflow_mb if host.paging else 0)
    sizes_mb = sum(size_charge_mb(host, guest) for guest in host.guests.values())
    return room_mb - sizes_mb - max(host.pool_mb, pool_charge_mb(host))


def pool_users(host: HostState) -> set[str]:
    """By their specs. Not one that was drained, to which nova has given its spec for a moment."""
    specs = {key: guest.domain and guest.domain.spec for key, guest in host.guests.items()}
    return {key for key, spec in specs.items() if spec and spec.uses_pool} - {*host.admin.released}


def fit_pool(host: HostState) -> None:
    """A pool that is to be larger grows only into what the balloons have freed."""
    unused = host.admin.draining and not pool_users(host)
    host.pool_mb = 0 if unused or host.settings.observes else host.settings.pool_mb
    before, size = host.pool.size_chunks, host.pool_mb // CHUNK_MB
    if size > before:
        size = max(before, size + min(0, unassigned_mb(host)) // CHUNK_MB)
    if (size, not host.paging) != (before, host.pool.is_set_aside):
        host.pool.size_chunks, host.pool.is_set_aside = size, not host.paging
        host.pool.promised_elsewhere.set()
    host.pool.idle_chunks = _idle_chunks(host, host.paging.headroom_mb) if host.paging else None


def _idle_chunks(host: HostState, headroom_mb: int) -> int:
    """Between one headroom and two, nothing is lent and nothing is taken back."""
    spare_mb = free_mb(host) - headroom_mb
    return (spare_mb if spare_mb < 0 else max(0, spare_mb - headroom_mb)) // CHUNK_MB
