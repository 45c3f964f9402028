# SPDX-License-Identifier: Apache-2.0
"""Why a guest lacks a brick that its spec asks for."""

import errno
import os
import time

from memlego_plugin.host.channel.protocol import (
    CacheStatus,
    Pipes,
    PipeStatus,
    PressureFlag,
    SwapStatus,
)
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.service.books import OBSERVING, Books
from memlego_plugin.service.guest import Guest
from memlego_plugin.service.membership import Membership
from memlego_plugin.service.swap import SwapLink

_MODULE_REASONS = {
    errno.EINPROGRESS: "it is being built",
    errno.ENOPKG: "the bundle has none for its kernel, and it could not get DKMS and headers",
    errno.ECANCELED: "it does not build for its kernel",
    errno.EKEYREJECTED: "its kernel takes only signed modules, as under Secure Boot",
    errno.ENOKEY: "its kernel takes only signed modules, as under Secure Boot",
    errno.EPERM: "its kernel is locked against modules",
    errno.ENOEXEC: "it was built for another kernel",
}
_OLD_DAEMON = "its daemon is too old: run 'memlego-guest upgrade' in the guest"
_PIPE_REASONS = {
    PipeStatus.OFF: "the daemon has not been told yet",
    PipeStatus.STARTING: "the daemon is loading memlego.ko",
    PipeStatus.OLD_MODULE: "the memlego.ko that is loaded is too old: reboot the guest",
}
_CACHE_REASONS = {
    CacheStatus.OFF: "the daemon is loading memlego.ko",
    CacheStatus.OLD_MODULE: _PIPE_REASONS[PipeStatus.OLD_MODULE],
    CacheStatus.NO_WINDOW: "the guest's module has no room for it in the window: stop and start it",
    CacheStatus.NO_DISK: "the guest could not cache a disk that was named",
}
_SWAP_REASONS = {
    SwapStatus.OFF: "the daemon has not been told yet",
    SwapStatus.STARTING: "the daemon is taking over the swap disk",
    SwapStatus.NO_MODULE: "the guest could not load memlego.ko",
    SwapStatus.NO_WINDOW: "the guest's module did not find the window",
    SwapStatus.NO_DISK: "the guest has no swap disk or partition turned on",
    SwapStatus.DISK_IN_USE: "the guest's swap is too full to take over, so plain swap stays on",
    SwapStatus.TAKEOVER_FAILED: "the guest could not take over its disk, so plain swap stays on",
    SwapStatus.UNKNOWN: "the daemon cannot reach /dev/memlego",
}


def reasons(guest: Guest, link: SwapLink | None, books: Books) -> dict[str, str | None]:
    """Each brick that it should have, with None for one that works."""
    wanted = guest.domain.spec if guest.domain else None
    if not wanted:
        return {"balloon": _balloon_gap(guest)} if guest.domain and guest.domain.problem else {}
    if books.settings.observes:
        return {"balloon": OBSERVING}
    found = {"balloon": _balloon_gap(guest)}
    if wanted.has_demand:
        found["demand"] = _common_gap(guest) or _pressure_gap(guest, link)
    if wanted.burst_mb:
        found["burst"] = _burst_gap(guest, link, books)
    if wanted.swap_mb:
        found["swap"] = _swap_gap(guest, link, books)
    if wanted.cache_mb:
        found["cache"] = _cache_gap(guest, link, books)
    if wanted.group:
        found["pipe"] = _pipe_gap(guest, link, books)
    return found


def _common_gap(guest: Guest) -> str | None:
    if guest.domain and guest.domain.problem:
        return guest.domain.problem
    if not guest.spec:
        return f"not admitted: {guest.refusal}" if guest.refusal else "not admitted yet"
    if guest.starting_mb or guest.state is not State.RUNNING:
        return "the guest is not running"
    return None


def _balloon_gap(guest: Guest) -> str | None:
    run, now = guest.run, time.monotonic()
    if (reason := _common_gap(guest)) or not run:
        return reason or "the guest is not running"
    if run.seen_at and not run.answers(now):
        return "libvirt does not answer for it"
    if not run.sampler.fresh(now):
        return "no statistics from its balloon driver, so it is not shrunk"
    return None


def _swap_gap(guest: Guest, link: SwapLink | None, books: Books) -> str | None:
    if reason := _common_gap(guest) or books.missing_bricks().get("swap"):
        return reason
    if not (link.has_window if link else guest.busy):
        return "its QEMU started without a window in the pool: stop and start it"
    report = link and link.report()
    if (reason := _daemon_gap(guest, link)) or not report:
        return reason
    if report.status is SwapStatus.ON:
        return None
    if report.status is SwapStatus.NO_MODULE:
        return _no_module(report.error)
    detail = f" ({os.strerror(report.error)})" if report.error else ""
    return _SWAP_REASONS[report.status] + detail


def _cache_gap(guest: Guest, link: SwapLink | None, books: Books) -> str | None:
    if reason := _common_gap(guest) or books.missing_bricks().get("cache"):
        return reason
    if not (link.has_window and link.cache.most_chunks if link else guest.busy):
        return "its QEMU started without room for it in a window: stop and start it"
    if (reason := _daemon_gap(guest, link)) or not link:
        return reason
    if not (said := link.cache.said(time.monotonic())):
        return _OLD_DAEMON
    if said.status is CacheStatus.READY:
        return None
    if said.status is CacheStatus.NO_MODULE:
        return _no_module(said.error)
    if said.status is CacheStatus.OFF and said.error == errno.EAGAIN:
        return "the guest has found a new disk, and waits for libvirt's word on it"
    return _CACHE_REASONS[said.status] + (f" ({os.strerror(said.error)})" if said.error else "")


def _no_module(error: int) -> str:
    why = _MODULE_REASONS.get(error, "see the daemon's log")
    return f"{_SWAP_REASONS[SwapStatus.NO_MODULE]}: {why}"


def _daemon_gap(guest: Guest, link: SwapLink | None) -> str | None:
    if not link and guest.busy:
        return "the guest is being started or moved"
    if not link:
        return "its QEMU started without the channel: stop and start it"
    if link.fault:
        return f"the guest is ignored for a while, for {link.fault}"
    if not link.report():
        why = f", and it got no bundle, as {link.no_bundle}" if link.no_bundle else ""
        return f"memlego-guestd is not running in the guest{why}"
    return None


def _pressure_gap(guest: Guest, link: SwapLink | None) -> str | None:
    run, now = guest.run, time.monotonic()
    if (reason := _daemon_gap(guest, link)) or not run:
        return reason
    if not run.daemon.pressure(now):
        return _OLD_DAEMON
    return None if run.daemon.says(PressureFlag.HAS_TERMS, now) else _SWAP_REASONS[SwapStatus.OFF]


def _burst_gap(guest: Guest, link: SwapLink | None, books: Books) -> str | None:
    if reason := _common_gap(guest) or books.missing_bricks().get("burst"):
        return reason
    if guest.domain and guest.domain.burst and not guest.domain.burst.size_mb:
        return "its <hard_limit> leaves no room for burst: raise it"
    if not guest.most_burst_mb:
        return "its QEMU started without virtio-mem: stop and start it"
    if (reason := _pressure_gap(guest, link)) or not guest.run:
        return reason
    if not guest.run.daemon.says(PressureFlag.CAN_BURST, time.monotonic()):
        return "the guest's kernel has no virtio_mem driver loaded, or cannot hot-plug memory"
    return None


def _pipe_gap(guest: Guest, link: SwapLink | None, books: Books) -> str | None:
    if guest.spec and not guest.spec.pipe:
        return "it has a trust group, but pipe=false"
    reason = _common_gap(guest) or books.missing_bricks().get("pipe") or _daemon_gap(guest, link)
    if reason or not guest.run:
        return reason
    membership = guest.run.membership
    if not (said := membership.pipes(time.monotonic())):
        return _OLD_DAEMON
    if said.status is not PipeStatus.READY:
        return _PIPE_REASONS.get(said.status) or _no_module(said.error)
    return _region_gap(membership, said)


def _region_gap(membership: Membership, said: Pipes) -> str | None:
    if membership.owed_since:
        return "it is giving up its region"
    if not membership.seat:
        return membership.refusal or "its region is not plugged in yet"
    if not said.region_mb:
        return "the guest's module has not found the region"
    is_told = membership.roster and membership.roster.seat and said.token == membership.roster.token
    return None if is_told else _PIPE_REASONS[PipeStatus.OFF]
