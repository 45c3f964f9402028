# SPDX-License-Identifier: Apache-2.0
"""The answer to 'memlego status'."""

import errno
import os
import time
from typing import Any

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.host.hypervisor import State
from memlego_plugin.host.protocol import SwapStatus
from memlego_plugin.policy.model import Grade
from memlego_plugin.service.balancer import RESPONSIVE_S
from memlego_plugin.service.books import Books, capacity
from memlego_plugin.service.guest import Guest
from memlego_plugin.service.swap import SwapBroker, SwapLink
from memlego_plugin.spec import BRICKS

_PAGES_PER_MB = 256
_PRESSURE = {Grade.WARN: 0.5, Grade.CRITICAL: 1.0}
_MODULE_REASONS = {
    errno.EINPROGRESS: "it is being built",
    errno.ENOPKG: "the bundle has none for its kernel, and it could not get DKMS and headers",
    errno.ECANCELED: "it does not build for its kernel",
    errno.EKEYREJECTED: "its kernel takes only signed modules, as under Secure Boot",
    errno.ENOKEY: "its kernel takes only signed modules, as under Secure Boot",
    errno.EPERM: "its kernel is locked against modules",
    errno.ENOEXEC: "it was built for another kernel",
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


def describe(books: Books, broker: SwapBroker) -> dict[str, Any]:
    settings = books.settings
    guests = sorted((g for g in books.guests.values() if g.domain), key=lambda g: g.name)
    return {
        "host": {
            "name": settings.host_name,
            "budget_mb": settings.budget_mb,
            "used_mb": books.used_mb(),
            "pool_mb": settings.pool_mb,
            "pool_granted_mb": books.pool_charge_mb(),
            "libvirt": "up" if books.up_to_date else "down",
            "bricks": [brick for brick in BRICKS if brick not in books.missing_bricks()],
            "missing_bricks": books.missing_bricks(),
        },
        "guests": [_describe_guest(g, books, broker.links.get(g.uuid)) for g in guests],
    }


def describe_capacity(books: Books) -> dict[str, Any]:
    """All that the admission rule needs, and what a scheduler might weigh."""
    grades = [g.run.grade for g in books.guests.values() if g.run and g.run.grade and g.spec]
    return {
        "name": books.settings.host_name,
        **vars(capacity(books.settings)),
        "bricks": [brick for brick in BRICKS if brick not in books.missing_bricks()],
        "messaging": bool(books.settings.transport_url),
        "pool_granted_mb": books.pool_charge_mb(),
        "pressure": sum(_PRESSURE.get(grade, 0.0) for grade in grades) / max(len(grades), 1),
        "promises": {key: [p.ram_mb, p.min_mb] for key, p in books.promises().items()},
    }


def _describe_guest(guest: Guest, books: Books, link: SwapLink | None) -> dict[str, Any]:
    domain, run, spec = guest.domain, guest.run, guest.spec
    assert domain
    wanted = domain.spec
    why_not = {"balloon": _balloon_gap(guest)} if wanted or domain.problem else {}
    if wanted and wanted.swap_mb:
        why_not["swap"] = _swap_gap(guest, link, books)
    report = link.report() if link and link.has_window else None
    return {
        "name": guest.name,
        "uuid": guest.uuid,
        "state": guest.state if guest.state and (run or not guest.starting_mb) else "starting",
        "ram_mb": domain.ram_mb,
        "min_mb": spec.min_mb if spec else None,
        "shares": spec.shares if spec else None,
        "current_mb": run.current_mb if run else 0,
        "target_mb": run.target_mb if run else None,
        "charged_mb": books.charge_mb(guest),
        "pressure": run.grade if run and spec and not why_not["balloon"] else None,
        "bricks": [brick for brick, reason in why_not.items() if not reason],
        "missing_bricks": {brick: reason for brick, reason in why_not.items() if reason},
        "swap_mb": guest.account.entry.held.bit_count() * CHUNK_MB,
        "burst_mb": 0,
        "cache_mb": 0,
        "swap": report
        and {
            "stored_mb": report.stored_pages // _PAGES_PER_MB,
            "demoted_mb": report.demoted_pages // _PAGES_PER_MB,
            "written_through_mb": report.written_through_pages // _PAGES_PER_MB,
        },
    }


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
    if run.seen_at and now - run.seen_at > RESPONSIVE_S:
        return "libvirt does not answer for it"
    if not run.sampler.fresh(now):
        return "no statistics from its balloon driver, so it is not shrunk"
    return None


def _swap_gap(guest: Guest, link: SwapLink | None, books: Books) -> str | None:
    if reason := _common_gap(guest) or books.missing_bricks().get("swap"):
        return reason
    if not link and guest.busy:
        return "the guest is being started or moved"
    if not link or not link.has_window:
        return "its QEMU started without a window in the pool: stop and start it"
    if link.fault:
        return f"the guest is ignored for a while, for {link.fault}"
    report = link.report()
    if not report:
        why = f", and it got no bundle, as {link.no_bundle}" if link.no_bundle else ""
        return f"memlego-guestd is not running in the guest{why}"
    if report.status is SwapStatus.ON:
        return None
    if report.status is SwapStatus.NO_MODULE:
        why = _MODULE_REASONS.get(report.error, "see the daemon's log")
        return f"{_SWAP_REASONS[report.status]}: {why}"
    detail = f" ({os.strerror(report.error)})" if report.error else ""
    return _SWAP_REASONS[report.status] + detail
