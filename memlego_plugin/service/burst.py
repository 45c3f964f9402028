# SPDX-License-Identifier: Apache-2.0
"""The burst brick's host side: keeping a guest's virtio-mem device and its charge in step.

The ledger has a size before the guest is offered it, and loses it only when QEMU
has said that the memory is unplugged.
"""

import time

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.host.libvirt.burst_xml import Device
from memlego_plugin.policy import burst
from memlego_plugin.policy.model import Tuning
from memlego_plugin.service.guest import Guest, Plug, Run

# Longer than QEMU holds back the news of what a guest has plugged.
_NEWS_S = 2.0
# By itself the guest's driver would wait for a minute or more.
_RETRY_S = 5.0


async def drive(guest: Guest, run: Run, ram_mb: int, device: Device, tuning: Tuning) -> None:
    """`device` is from the XML as it was last read."""
    account, plug, now = guest.account, run.plug, time.monotonic()
    if plug.target_mb is None or plug.applied_mb is None:
        # A definition that came with a migration asks for burst at every boot.
        plug.target_mb = min(device.requested_mb, max(account.entry.burst_mb, device.plugged_mb))
        # An earlier agent may just have lowered it.
        plug.applied_mb, plug.applied_at = device.requested_mb, now
    is_recent = now - plug.applied_at <= _NEWS_S
    if not is_recent and not guest.stale:
        # Another tool may have changed it.
        plug.applied_mb = device.requested_mb
    target_mb = plug.target_mb
    held_mb = max(target_mb, plug.applied_mb, device.plugged_mb)
    if held_mb > account.entry.burst_mb:
        await guest.change(account.record_burst, held_mb)
    if guest.busy or target_mb != plug.target_mb:
        return

    has_mb = max(device.plugged_mb, plug.applied_mb * is_recent)
    asked_mb = target_mb
    if has_mb > target_mb:
        asked_mb = max(target_mb, min(_kept_mb(guest, run, ram_mb, now, tuning), has_mb))
    if asked_mb != plug.applied_mb:
        await guest.ask(guest.handle.update_device, device.requesting(asked_mb))
        plug.applied_mb, plug.applied_at, guest.stale = asked_mb, time.monotonic(), True
    elif device.plugged_mb > asked_mb and now - plug.applied_at > _RETRY_S:
        # libvirt passes on only a change.
        plug.applied_mb = asked_mb + CHUNK_MB
        await guest.ask(guest.handle.update_device, device.requesting(plug.applied_mb))
        guest.look_again()
    elif held_mb < account.entry.burst_mb and not is_recent:
        await guest.change(account.record_burst, held_mb)
    plug.owed_since = (plug.owed_since or now) if device.plugged_mb > target_mb else None


def _kept_mb(guest: Guest, run: Run, ram_mb: int, now: float, tuning: Tuning) -> int:
    """What it is not asked for. Its kernel would unplug until nothing is free, and then kill."""
    sample = run.sampler.fresh(now)
    if not sample:
        return run.plug.applied_mb or 0
    sample = run.daemon.sample(now, ram_mb, guest.account.burst_mb, sample, tuning)
    pressure = run.daemon.pressure(now)
    vital_mb = burst.vital_mb(sample, run.current_mb, pressure.swap_free_mb if pressure else 0)
    return -(-vital_mb // CHUNK_MB) * CHUNK_MB


def is_moving(guest: Guest, plug: Plug) -> bool:
    return plug.target_mb is not None and guest.account.entry.burst_mb != plug.target_mb
