# SPDX-License-Identifier: Apache-2.0
"""The answer to 'memlego status'."""

import time
from importlib.metadata import version
from typing import Any

from memlego_plugin.bricks.pipe.doorbell_client import Seat
from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.host.channel.protocol import PressureFlag
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.host.libvirt.region_xml import Device
from memlego_plugin.policy import admission
from memlego_plugin.policy.model import Grade
from memlego_plugin.pool.window import Window
from memlego_plugin.service import gaps, recorder, room
from memlego_plugin.service.books import Books
from memlego_plugin.service.guest import Guest, Run
from memlego_plugin.service.requests import PHASES
from memlego_plugin.service.swap import SwapBroker, SwapLink

_VERSION = version("memlego")
_PAGES_PER_MB = 256
_TRAFFIC = ("tx_packets", "tx_bytes", "rx_packets", "rx_bytes", "ring_kb", "segment_kb", "stalls")
_CACHING = ("disks", "disks_aside", "hits", "misses", "bypassed", "lost_blocks")
_PRESSURE = {Grade.WARN: 0.5, Grade.CRITICAL: 1.0}
_TMPFS_CAVEATS = (
    "a grant can fail when the host is short of memory",
    "a save or a migration takes some memory for a moment",
)


def describe(books: Books, broker: SwapBroker) -> dict[str, Any]:
    settings, reserve, health = books.settings, books.pool.reserve, books.health
    guests = sorted((g for g in books.guests.values() if g.domain), key=lambda g: g.name)
    return {
        "host": {
            "name": settings.host_name,
            "budget_mb": settings.budget_mb,
            "used_mb": books.used_mb(),
            "promised_mb": admission.needed_mb(books.capacity(), list(books.promises().values())),
            "shortfall": room.shortfall(books),
            "pool_mb": books.pool_mb,
            "pool_granted_mb": books.pool_charge_mb(),
            "pool_cache_mb": sum(g.account.entry.cache_chunks for g in guests) * CHUNK_MB,
            "pool_back_end": books.pool.back_end,
            "pool_reserved_mb": reserve.counts()[0] * CHUNK_MB if reserve else 0,
            "pool_caveats": list(_TMPFS_CAVEATS) * (books.pool.back_end == Window.back_end),
            "libvirt": "up" if books.up_to_date else "down",
            "bricks": books.bricks(),
            "missing_bricks": books.missing_bricks(),
            "version": _VERSION,
            "mode": "observe" if settings.observes else "manage",
            "preset": settings.preset,
            "paused": books.orders.paused,
            "draining": books.orders.draining,
            "decisions": {"count": health.decisions, "cpu_s": round(health.decision_cpu_s, 6)},
            "journal_error": health.journal_error,
            "metrics_error": health.metrics_error,
            "reload_error": health.reload_error,
            "awaiting_restart": health.awaiting_restart,
        },
        "guests": [_describe_guest(g, books, broker.links.get(g.uuid)) for g in guests],
        "groups": _describe_groups(guests),
    }


def describe_capacity(books: Books) -> dict[str, Any]:
    """All that the admission rule needs, and what a scheduler might weigh."""
    grades = [g.run.grade for g in books.guests.values() if g.run and g.run.grade and g.spec]
    return {
        "name": books.settings.host_name,
        **vars(books.capacity()),
        "draining": books.orders.draining,
        "observing": books.settings.observes,
        "bricks": books.bricks(),
        "messaging": bool(books.settings.transport_url),
        "pool_granted_mb": books.pool_charge_mb(),
        "pressure": sum(_PRESSURE.get(grade, 0.0) for grade in grades) / max(len(grades), 1),
        "promises": {key: [p.ram_mb, p.min_mb] for key, p in books.promises().items()},
    }


def _describe_guest(guest: Guest, books: Books, link: SwapLink | None) -> dict[str, Any]:
    domain, run, spec = guest.domain, guest.run, guest.spec
    assert domain
    why_not, now = gaps.reasons(guest, link, books), time.monotonic()
    has_demand = "demand" in why_not and not why_not["demand"]
    report = link.report() if link and link.has_window else None
    plight = recorder.plight(guest, run, now) if run and guest.state is State.RUNNING else None
    return {
        "name": guest.name,
        "uuid": guest.uuid,
        "title": domain.title,
        "project": domain.project,
        "state": guest.state if guest.state and (run or not guest.starting_mb) else "starting",
        "ram_mb": domain.ram_mb,
        "min_mb": spec.min_mb if spec else None,
        "shares": spec.shares if spec else None,
        "current_mb": run.current_mb if run else 0,
        "target_mb": run.target_mb if run else None,
        "charged_mb": books.charge_mb(guest),
        "used_mb": plight and plight.used_mb,
        "unmet_mb": plight and plight.unmet_mb,
        "stalled_percent": plight and round(plight.stalled * 100),
        "starved": guest.uuid in books.starved,
        "paused": books.orders.paused or guest.uuid in books.orders.paused_guests,
        "totals": {key: round(value, 3) for key, value in vars(guest.totals).items()},
        "pressure": run.grade if run and spec and not why_not["balloon"] else None,
        "bricks": [brick for brick, reason in why_not.items() if not reason],
        "missing_bricks": {brick: reason for brick, reason in why_not.items() if reason},
        "swap_mb": guest.account.entry.swap_chunks * CHUNK_MB,
        "burst_mb": guest.account.burst_mb,
        "cache_mb": guest.account.entry.cache_chunks * CHUNK_MB,
        "cache": _describe_cache(link, now) if link and spec and spec.cache_mb else None,
        "uncached_disks": link.cache.uncached(now) if link and spec and spec.cache_mb else {},
        "window": _describe_window(guest),
        "confinement": _describe_confinement(guest),
        "trust_group": spec.group.name if spec and spec.group else None,
        "working_set": _describe_working_set(guest, now) if spec else None,
        "demand": _describe_demand(run, now) if run and has_demand else None,
        "swap": report
        and {
            "stored_mb": report.stored_pages // _PAGES_PER_MB,
            "demoted_mb": report.demoted_pages // _PAGES_PER_MB,
            "written_through_mb": report.written_through_pages // _PAGES_PER_MB,
        },
    }


def _describe_cache(link: SwapLink, now: float) -> dict[str, Any] | None:
    if not (said := link.cache.said(now)):
        return None
    figures = {key: getattr(said, key) for key in _CACHING}
    return {"stored_mb": said.stored_blocks // _PAGES_PER_MB, **figures}


def _describe_confinement(guest: Guest) -> dict[str, Any] | None:
    if not guest.run or not guest.run.flagged:
        return None
    return {
        "share_mb": guest.run.standing.share_mb,
        "soft_limit_mb": guest.soft_limit_mb or None,
        "no_limit_because": guest.run.unconfined_for,
    }


def _describe_window(guest: Guest) -> dict[str, Any] | None:
    if not guest.account.entry.window_mb:
        return None
    window = guest.account.window
    return {
        "back_end": window.back_end,
        "stray_pages": window.stray_pages(),
        "excess_mb": guest.excess_mb,
    }


def _describe_working_set(guest: Guest, now: float) -> dict[str, Any] | None:
    run = guest.run
    if not run or not run.history or not run.sampler.fresh(now):
        return None
    said = run.daemon.pressure(now)
    scanned = said if said and PressureFlag.SCANNED in said.flags else None
    return {
        "method": "mglru" if scanned else "refaults",
        "total_mb": round(run.history.hot_mb),
        "anon_mb": scanned and scanned.hot_anon_mb,
        "file_mb": scanned and scanned.hot_file_mb,
    }


def _describe_demand(run: Run, now: float) -> dict[str, Any] | None:
    said, last = run.daemon.pressure(now), run.requests.last
    if not said:
        return None
    return {
        "trigger": "psi" if PressureFlag.HAS_PSI in said.flags else "watermark",
        "quiet_s": round(now - run.daemon.heard_at, 1),
        "prefetched_mb": said.prefetched_mb,
        "requests": run.requests.count,
        "throttled": run.requests.throttled + run.daemon.throttled,
        "last_request": last
        and {
            "wanted_mb": last.wanted_mb,
            "granted_mb": last.granted_mb,
            "donors": len(last.donors),
            **{f"{phase}_ms": last.phases_ms.get(phase) for phase in PHASES},
        },
    }


def _describe_groups(guests: list[Guest]) -> list[dict[str, Any]]:
    regions: dict[Device, list[tuple[Guest, Run, Seat]]] = {}
    for guest in guests:
        if guest.run and (seat := guest.run.membership.seat):
            regions.setdefault(seat.device, []).append((guest, guest.run, seat))
    groups = []
    for device, members in regions.items():
        group = members[0][2].group
        names = {seat.slot: guest.name for guest, _, seat in members}
        groups.append(
            {
                "name": group.name,
                "project": group.project or None,
                "region": device.region,
                "region_mb": device.size_mb,
                "members": [_describe_member(guest, run, names) for guest, run, _ in members],
            }
        )
    return sorted(groups, key=lambda each: (each["project"] or "", each["name"]))


def _describe_member(guest: Guest, run: Run, names: dict[int, str]) -> dict[str, Any]:
    said = run.membership.pipes(time.monotonic())
    return {
        "name": guest.name,
        "uuid": guest.uuid,
        "peers": said and [name for slot, name in names.items() if said.peers >> slot & 1],
        **{figure: getattr(said, figure, None) for figure in _TRAFFIC},
    }
