# SPDX-License-Identifier: Apache-2.0
"""Keeping a guest's virtio-mem device and its charge in step.

The ledger has a size before the guest is offered it, and loses it only when QEMU
has said that the memory is unplugged.
"""

import time
from collections.abc import Mapping

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.core import inactive
from memlego_plugin.core.guest_brick import PoolUser, SpecEdit
from memlego_plugin.core.run import Run
from memlego_plugin.errors import InvalidError
from memlego_plugin.host.libvirt.burst_xml import Device
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.policy import burst
from memlego_plugin.policy.model import Grade
from memlego_plugin.policy.pool import BurstRequest

# Longer than QEMU holds back the news of what a guest has plugged.
_NEWS_S = 2.0
# By itself the guest's driver would wait for a minute or more.
_RETRY_S = 5.0


class GuestBurst(PoolUser):
    request: BurstRequest | None = None
    """That of the last decision."""
    applied_mb: int | None = None
    applied_at = 0.0
    owed_since: float | None = None
    """Since when it has had more than its target."""

    def pool_request(self, now: float) -> BurstRequest | None:
        return self.request

    def held_chunks(self) -> int:
        return self.guest.account.hotplug_mb // CHUNK_MB

    def owed_mb(self, run: Run) -> int:
        """Only that of a silent guest, which is not asked for it, as it might not outlive that."""
        owes = self.owed_since and run.grade is Grade.SILENT
        return max(0, self.guest.plugged_mb - (run.hotplug_target_mb or 0)) if owes else 0

    def on_pool_freed(self) -> None:
        if self.request and self.request.whole_chunks:
            self.host.note_change(urgent=True)

    def on_reboot(self) -> None:
        if (run := self.guest.run) and run.hotplug_target_mb:
            # QEMU has unplugged it all, and the new kernel might not take it as movable.
            run.hotplug_target_mb = self.host.pool.promise_hotplug(self.guest.account, 0)

    def detach(self) -> None:
        self.host.pool.promise_hotplug(self.guest.account, 0)

    async def after_poll(self, run: Run, domain: Domain) -> None:
        if domain.virtio_mem and self.guest.state is State.RUNNING and not run.in_job:
            charged_mb = self.guest.account.hotplug_mb
            await self.drive(run, domain.ram_mb, domain.virtio_mem)
            if self.guest.account.hotplug_mb != charged_mb:
                self.host.note_change()

    async def drive(self, run: Run, ram_mb: int, device: Device) -> None:
        """`device` is from the XML as it was last read."""
        guest, account, now = self.guest, self.guest.account, time.monotonic()
        if run.hotplug_target_mb is None or self.applied_mb is None:
            # A definition that came with a migration asks for burst at every boot.
            had_mb = max(account.entry.burst_mb, device.plugged_mb)
            run.hotplug_target_mb = min(device.requested_mb, had_mb)
            # An earlier agent may just have lowered it.
            self.applied_mb, self.applied_at = device.requested_mb, now
        is_recent = now - self.applied_at <= _NEWS_S
        if not is_recent and not guest.stale:
            # Another tool may have changed it.
            self.applied_mb = device.requested_mb
        target_mb = run.hotplug_target_mb
        held_mb = max(target_mb, self.applied_mb, device.plugged_mb)
        if held_mb > account.entry.burst_mb:
            await guest.call_pool(account.record_hotplug, held_mb)
        if guest.busy or target_mb != run.hotplug_target_mb:
            return

        has_mb = max(device.plugged_mb, self.applied_mb * is_recent)
        asked_mb = target_mb
        if has_mb > target_mb:
            asked_mb = max(target_mb, min(self._kept_mb(run, ram_mb, now), has_mb))
        if asked_mb != self.applied_mb:
            await guest.call_libvirt(guest.handle.update_device, device.requesting(asked_mb))
            self.applied_mb, self.applied_at, guest.stale = asked_mb, time.monotonic(), True
        elif device.plugged_mb > asked_mb and now - self.applied_at > _RETRY_S:
            # libvirt passes on only a change.
            self.applied_mb = asked_mb + CHUNK_MB
            await guest.call_libvirt(guest.handle.update_device, device.requesting(self.applied_mb))
            guest.invalidate()
        elif held_mb < account.entry.burst_mb and not is_recent:
            await guest.call_pool(account.record_hotplug, held_mb)
        self.owed_since = (self.owed_since or now) if device.plugged_mb > target_mb else None

    def _kept_mb(self, run: Run, ram_mb: int, now: float) -> int:
        """What it is not asked for. Its kernel would unplug all that is free, and then kill."""
        if not (sample := run.sampler.fresh(now)):
            return self.applied_mb or 0
        if hints := run.hints.get(now):
            burst_mb, tuning = self.guest.account.hotplug_mb, self.host.settings.tuning
            sample = hints.refine(now, ram_mb, burst_mb, sample, tuning)
        vital_mb = burst.vital_mb(sample, run.current_mb, hints.spill_mb if hints else 0)
        return -(-vital_mb // CHUNK_MB) * CHUNK_MB

    def is_settled(self) -> bool:
        target_mb = self.guest.run and self.guest.run.hotplug_target_mb
        return (
            target_mb is None or target_mb == self.applied_mb == self.guest.account.entry.burst_mb
        )

    async def check_spec(self, edit: SpecEdit) -> None:
        if edit.new.burst_mb > edit.old.burst_mb and not self.host.qemu.has_virtio_mem:
            raise InvalidError(
                f"burst_mb={edit.new.burst_mb} needs virtio-mem, which this QEMU lacks: "
                "leave it out"
            )

    def leftover(self) -> str | None:
        size_mb = self.guest.domain and self.guest.domain.hotplug_mb
        return f"it still has {size_mb} MiB of burst" if size_mb else None

    def inactive_reason(self, run: Run, now: float) -> str | None:
        guest, hints = self.guest, run.hints.get(now)
        if guest.domain and guest.domain.virtio_mem and not guest.domain.virtio_mem.size_mb:
            return "its <hard_limit> leaves no room for burst: raise it"
        if not guest.most_hotplug_mb:
            return "its QEMU started without virtio-mem: stop and start it"
        if (reason := inactive.no_hints(guest, run, now)) or (hints and hints.can_hotplug):
            return reason
        return (
            "the guest's kernel has no virtio_mem driver loaded, or cannot hot-plug memory "
            "(with QEMU 8.1 or later, that takes Linux 5.16)"
        )

    def status(self, is_active: bool, now: float) -> Mapping[str, object]:
        return {"burst_mb": self.guest.account.hotplug_mb}
