# SPDX-License-Identifier: Apache-2.0
"""The cloud's memory: what it has, has sold and has saved, and how many more instances fit."""

from collections.abc import Sequence
from typing import Any

from memlego_plugin.cloud import openstack_api, placement, requests
from memlego_plugin.cloud.hosts import Host

_SUMS = "installed_mb", "sold_mb", "resident_mb", "cold_mb", "saved_mb", "fits"


def describe(cloud: Any, hosts: Sequence[Host], flavor: Any = None) -> dict[str, Any]:
    """As 'memlego capacity --json' prints it. What only an agent knows is None without one."""
    rows = [_row(host) for host in hosts]
    if flavor:
        request = requests.for_new(flavor)
        offered = placement.summaries(cloud, dict(request.resources)).keys()
        for row, host in zip(rows, hosts, strict=True):
            row["fits"], row["limit"] = host.room_for(request, offered)
    total: dict[str, Any] = {key: sum(row[key] or 0 for row in rows) for key in _SUMS}
    total["fits"] = total["fits"] if flavor else None
    total["starved_hosts"] = [row["name"] for row in rows if row["starved"]]
    told = flavor and {"name": flavor.name, "has_numa": openstack_api.flavor_of(flavor).has_numa}
    return {"cloud": total, "flavor": told, "hosts": rows}


def _row(host: Host) -> dict[str, Any]:
    told, need = host.status["host"] if host.status else {}, host.need
    return {
        "name": host.name,
        "state": _state(host),
        "problem": host.outage or host.silence,
        "installed_mb": host.installed_mb,
        "sold_mb": host.sold_mb,
        "budget_mb": told.get("budget_mb"),
        "resident_mb": told.get("resident_mb"),
        "cold_mb": told.get("cold_mb"),
        "need_mb": need and need.need_mb,
        "peak_need_mb": need and need.peak_mb,
        "saved_mb": _saved_mb(host) if "resident_mb" in told else None,
        "starved": bool(need and need.is_starved),
        "fits": None,
        "limit": None,
    }


def _saved_mb(host: Host) -> int:
    """What managed guests that run were sold beyond all that they and the pool hold."""
    assert host.status
    managed = [g for g in host.guests.values() if g["min_mb"] and g["current_mb"]]
    unheld_mb = sum(guest["ram_mb"] - guest["resident_mb"] for guest in managed)
    return max(0, int(unheld_mb - host.status["host"]["pool_granted_mb"]))


def _state(host: Host) -> str:
    if not host.status:
        return "silent" if host.silence else "unconverted"
    told = host.status["host"]
    states = {
        "starved": host.need and host.need.is_starved,
        "closed": host.outage,
        "draining": told["draining"],
        "observing": told["mode"] == "observe",
    }
    return next((name for name, holds in states.items() if holds), "ok")
