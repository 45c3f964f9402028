# SPDX-License-Identifier: Apache-2.0
"""The first chunks of a guest's window, which are its own until it gives them back."""

from collections.abc import Mapping
from dataclasses import replace

from memlego_plugin.chunks import CHUNK_MB, PAGES_PER_MB
from memlego_plugin.core import inactive
from memlego_plugin.core.brick import Brick, Metric
from memlego_plugin.core.guest_brick import SpecEdit, WindowUser
from memlego_plugin.core.run import Run
from memlego_plugin.errors import InvalidError, suggest
from memlego_plugin.host.channel.protocol import Offer, Report, SwapStatus
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.policy.pool import SwapRequest
from memlego_plugin.spec import Spec

_REASONS = {
    SwapStatus.OFF: inactive.NOT_TOLD,
    SwapStatus.STARTING: "the daemon is taking over the swap disk",
    SwapStatus.NO_WINDOW: "the guest's module did not find the window",
    SwapStatus.NO_DISK: "the guest has no swap disk or partition turned on",
    SwapStatus.DISK_IN_USE: "the guest's swap is too full to take over, so plain swap stays on",
    SwapStatus.TAKEOVER_FAILED: "the guest could not take over its disk, so plain swap stays on",
    SwapStatus.UNKNOWN: "the daemon cannot reach /dev/memlego",
}


class GuestSwap(WindowUser):
    def pool_request(self, now: float) -> SwapRequest | None:
        report, spec = self._report(), self.guest.spec
        if not report or self.guest.frozen:
            return None
        want = self._want(report) if report.status is SwapStatus.ON else 0
        return SwapRequest(want, self._ceiling(), spec.shares if spec else 1)

    def held_chunks(self) -> int:
        return self.guest.account.charged_chunks() - self.guest.account.entry.cache_chunks

    def owed_mb(self, run: Run) -> int:
        held, offer = self.guest.account.entry.swap_chunks, run.link and run.link.offer
        return max(0, held - offer.limit) * CHUNK_MB if offer else 0

    def amend(self, offer: Offer) -> Offer:
        ceiling = self._ceiling()
        # Before a first report there is no split, and a low limit would evict for nothing.
        limit = self.limit or 0 if self._report() else ceiling
        return replace(offer, swap_chunks=self._range() if ceiling else 0, limit=limit)

    async def grow(self, report: Report) -> int:
        account = self.guest.account
        missing = min(self._want(report), self.limit or 0) - account.entry.swap_chunks
        if missing <= 0:
            return 0
        grant = await self.guest.call_pool(account.grant, missing, self._range())
        self.is_short = grant.bit_count() < missing
        return grant

    def _report(self) -> Report | None:
        run = self.guest.run
        return run.report() if run and run.link and run.link.has_window else None

    def _want(self, report: Report) -> int:
        """A flagged guest gets nothing more."""
        if self.guest.run and self.guest.run.flagged:
            return min(report.want, self.guest.account.entry.swap_chunks)
        return report.want

    def _ceiling(self) -> int:
        spec = self.guest.spec
        return min(spec.swap_chunks, self.guest.account.entry.window_chunks) if spec else 0

    def _range(self) -> int:
        spec, window_chunks = self.guest.spec, self.guest.account.entry.window_chunks
        return window_chunks - (spec.cache_chunks_in(window_chunks) if spec else 0)

    async def check_spec(self, edit: SpecEdit) -> None:
        if edit.new.swap_mb <= edit.old.swap_mb:
            return
        if not self.host.qemu.has_ivshmem:
            raise InvalidError(
                f"swap_mb={edit.new.swap_mb} needs ivshmem, which this QEMU lacks: leave it out"
            )
        guest, named, disks = (
            self.guest,
            edit.options["swap_disk"],
            domain_xml.disks(edit.definition),
        )
        if named and named not in disks:
            raise InvalidError(f"{guest.name!r} has no disk {named!r}: {suggest(named, disks)}")
        targets = [named] if named else [target for target, swap in disks.items() if swap]
        edit.new.check_swap_disk(
            max([await guest.call_libvirt(guest.handle.disk_mb, t) for t in targets], default=0),
            "attach one, or name the disk that holds its swap with --swap-disk",
        )

    def leftover(self) -> str | None:
        holds = self.guest.domain and self.guest.domain.window_mb and self.guest.account.entry.held
        return "its swapped pages are going to its disk" if holds else None

    def inactive_reason(self, run: Run, now: float) -> str | None:
        if not (run.link.has_window if run.link else self.guest.busy):
            return "its QEMU started without a window in the pool: stop and start it"
        if (reason := inactive.no_daemon(self.guest, run)) or not (report := run.report()):
            return reason
        if report.status is SwapStatus.NO_MODULE:
            return inactive.no_module(report.error)
        reason = _REASONS.get(report.status)
        return reason and inactive.with_error(reason, report.error)

    def status(self, is_active: bool, now: float) -> Mapping[str, object]:
        figures = (report := self._report()) and {
            "stored_mb": report.stored_pages // PAGES_PER_MB,
            "demoted_mb": report.demoted_pages // PAGES_PER_MB,
            "written_through_mb": report.written_through_pages // PAGES_PER_MB,
        }
        return {"swap_mb": self.guest.account.entry.swap_chunks * CHUNK_MB, "swap": figures}


class Swap(Brick[GuestSwap]):
    name = "swap"
    per_guest = GuestSwap
    metrics = (Metric.of_size("guest_swap", "swap_mb", "Pool memory that it holds as swap."),)

    def wanted(self, spec: Spec) -> bool:
        return bool(spec.swap_mb)

    def unavailable(self) -> str | None:
        return inactive.no_shared_memory(self.host)
