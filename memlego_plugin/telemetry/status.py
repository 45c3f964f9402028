# SPDX-License-Identifier: Apache-2.0
"""The answer to 'memlego status'."""

import time
from importlib.metadata import version
from typing import Any

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.core import accounting, commitments, inactive
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.operations import start_queue
from memlego_plugin.core.state import HostState
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.policy import admission
from memlego_plugin.policy.model import Grade
from memlego_plugin.pool.window import Window
from memlego_plugin.telemetry import needs, recorder

_VERSION = version("memlego")
_PRESSURE = {Grade.WARN: 0.5, Grade.CRITICAL: 1.0}
_CEILINGS = "burst_mb", "swap_mb", "cache_mb"
_TMPFS_CAVEATS = (
    "a grant can fail when the host is short of memory",
    "a save or a migration takes some memory for a moment",
)


def describe(host: HostState) -> dict[str, Any]:
    settings, reserve, health = host.settings, host.pool.reserve, host.health
    guests = sorted((g for g in host.guests.values() if g.domain), key=lambda g: g.name)
    made, need = [*commitments.by_guest(host).values()], needs.of_host(host)
    status = {
        "host": {
            "name": settings.host_name,
            "budget_mb": settings.budget_mb,
            "used_mb": accounting.used_mb(host),
            "resident_mb": sum(map(accounting.resident_mb, guests))
            + accounting.pool_charge_mb(host),
            "room_mb": need.room_mb,
            "need_mb": need.need_mb,
            "peak_need_mb": need.peak_mb,
            "starved": need.is_starved,
            "promised_mb": admission.needed_mb(commitments.capacity(host), made),
            "shortfall": start_queue.deficit(host),
            "pool_mb": host.pool_mb,
            "pool_granted_mb": accounting.pool_charge_mb(host),
            "pool_back_end": host.pool.back_end,
            "pool_reserved_mb": reserve.counts()[0] * CHUNK_MB if reserve else 0,
            "pool_caveats": list(_TMPFS_CAVEATS) * (host.pool.back_end == Window.back_end),
            "libvirt": "up" if host.up_to_date else "down",
            "bricks": _offered_bricks(host),
            "missing_bricks": host.missing_bricks(),
            "version": _VERSION,
            "mode": "observe" if settings.observes else "manage",
            "preset": settings.preset,
            "paused": host.admin.paused,
            "draining": host.admin.draining,
            "decisions": {"count": health.decisions, "cpu_s": round(health.decision_cpu_s, 6)},
            "journal_error": health.journal_error,
            "metrics_error": health.metrics_error,
            "reload_error": health.reload_error,
            "awaiting_restart": health.awaiting_restart,
        },
        "guests": [_describe_guest(guest, host) for guest in guests],
    }
    for brick in host.bricks:
        brick.add_status(status)
    return status


def _offered_bricks(host: HostState) -> list[str]:
    missing = host.missing_bricks()
    return [brick.name for brick in host.bricks if brick.name not in missing]


def describe_capacity(host: HostState) -> dict[str, Any]:
    """All that the admission rule needs, and what a scheduler might weigh."""
    grades = [
        Grade.CRITICAL if guest.uuid in host.starved else guest.run.grade
        for guest in host.guests.values()
        if guest.run and guest.run.grade and guest.spec
    ]
    return {
        "name": host.settings.host_name,
        **vars(commitments.capacity(host)),
        "draining": host.admin.draining,
        "observing": host.settings.observes,
        "bricks": _offered_bricks(host),
        "messaging": bool(host.settings.transport_url),
        "pool_granted_mb": accounting.pool_charge_mb(host),
        "pressure": sum(_PRESSURE.get(grade, 0.0) for grade in grades) / max(len(grades), 1),
        "need": vars(needs.of_host(host)),
        "promises": {key: [p.ram_mb, p.min_mb] for key, p in commitments.by_guest(host).items()},
    }


def _describe_guest(guest: Guest, host: HostState) -> dict[str, Any]:
    domain, run, spec = guest.domain, guest.run, guest.spec
    assert domain
    now = time.monotonic()
    why_not = inactive.reasons(host, guest, now)
    active = [brick for brick, reason in why_not.items() if not reason]
    shortfall = (
        recorder.shortfall(guest, run, now) if run and guest.state is State.RUNNING else None
    )
    status: dict[str, Any] = {
        "name": guest.name,
        "uuid": guest.uuid,
        "title": domain.title,
        "project": domain.project,
        "project_name": domain.project_name,
        "state": guest.state if guest.state and (run or not guest.starting_mb) else "starting",
        "ram_mb": domain.ram_mb,
        "min_mb": spec.min_mb if spec else None,
        "shares": spec.shares if spec else None,
        "ceilings": spec and {key: getattr(spec, key) for key in _CEILINGS},
        "current_mb": run.current_mb if run else 0,
        "charged_mb": accounting.charge_mb(host, guest),
        "resident_mb": accounting.resident_mb(guest),
        "need_mb": host.needs.now_mb.get(guest.uuid, 0),
        "used_mb": shortfall and shortfall.used_mb,
        "unmet_mb": shortfall and shortfall.unmet_mb,
        "stalled_percent": shortfall and round(shortfall.stalled * 100),
        "paused": host.admin.paused or guest.uuid in host.admin.paused_guests,
        "totals": {key: round(value, 3) for key, value in guest.totals.items()},
        "bricks": active,
        "missing_bricks": {brick: reason for brick, reason in why_not.items() if reason},
        "window": _describe_window(guest),
        "confinement": _describe_confinement(guest),
        "trust_group": spec.group.name if spec and spec.group else None,
    }
    for name, brick in guest.bricks.items():
        status |= brick.status(name in active, now)
    return status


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
