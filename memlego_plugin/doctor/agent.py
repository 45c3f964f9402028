# SPDX-License-Identifier: Apache-2.0
"""What the running agent says of itself and its guests."""

from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

from memlego_plugin.conf import Settings
from memlego_plugin.doctor.findings import Finding, Level, fault, from_error, ok, warning

_RESTART = "systemctl restart memlego-agent"
_MOST_GUESTS = 10


def check(status: Mapping[str, Any], settings: Settings) -> Iterator[Finding]:
    host = status["host"]
    if host.get("version") != version("memlego"):
        yield warning("agent", f"it is not of this release, {version('memlego')}", _RESTART)
        return
    if host["libvirt"] == "up":
        yield ok("agent", f"release {host['version']} runs, in {host['mode']} mode")
    else:
        yield fault("agent", "it does not reach libvirt", "see its log, and [libvirt] uri")
    yield from _check_settings(host, settings)
    if why := host.get("shortfall"):
        fix = "let those guests run or shrink, move one away, or raise budget_mb"
        yield warning("budget", f"the host is over it: {why}", fix)
    if host.get("starved"):
        text = f"the host is starved: its guests need {host['need_mb']} MiB of {host['room_mb']}"
        yield warning("budget", text, "move a guest away, as 'memlego rebalance' plans")
    if host["paused"]:
        yield warning("agent", "all resizing is paused", "memlego resume")
    if host["draining"]:
        yield warning("agent", "the host is being drained", "to end that: memlego drain --cancel")
    if error := host["journal_error"]:
        yield warning("agent", f"the journal cannot be written: {error}", "free some of that disk")
    if error := host["metrics_error"]:
        yield warning("agent", f"it serves no metrics: {error}", "change [metrics] port or address")
    if error := host.get("lending_error"):
        yield from_error("remote cache", error, Level.WARNING)
    yield from _check_guests(status)


def _check_settings(host: Mapping[str, Any], settings: Settings) -> Iterator[Finding]:
    if error := host["reload_error"]:
        yield warning("agent", f"its last reload failed: {error}", "systemctl reload memlego-agent")
    stale = {*host["awaiting_restart"]}
    stale |= {"budget_mb"} if host["budget_mb"] != settings.budget_mb else set()
    stale |= {"observes"} if (host["mode"] == "observe") != settings.observes else set()
    if stale:
        yield warning("agent", f"it runs with an earlier {', '.join(sorted(stale))}", _RESTART)
    has_pool = host["mode"] == "manage" and not host["draining"]
    if host["preset"] != settings.preset or (has_pool and host["pool_mb"] != settings.pool_mb):
        text = "it runs with an earlier pool size or preset"
        yield warning("agent", text, "systemctl reload memlego-agent")


def _check_guests(status: Mapping[str, Any]) -> Iterator[Finding]:
    running = [guest for guest in status["guests"] if guest["state"] == "running"]
    if status["host"]["mode"] == "observe":
        for guest in [guest for guest in running if guest["current_mb"] < guest["ram_mb"]]:
            text = f"{guest['name']!r} has only {guest['current_mb']} MiB, and can get no more"
            yield warning("guests", text, "set [host] mode = manage, or use 'virsh setmem'")
        return
    lacking = [guest for guest in running if guest["missing_bricks"]]
    for guest in lacking[:_MOST_GUESTS]:
        brick, reason = next(iter(guest["missing_bricks"].items()))
        text = f"{guest['name']!r} has no {brick}: {reason}"
        yield warning("guests", text, "see docs/operator/troubleshooting.md#a-brick-is-missing")
    if len(lacking) > _MOST_GUESTS:
        yield warning("guests", f"{len(lacking)} lack a brick in all", "see 'memlego status'")
    if not lacking:
        yield ok("guests", f"all running guests ({len(running)}) have their bricks")
