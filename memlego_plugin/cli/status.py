# SPDX-License-Identifier: Apache-2.0
"""memlego status"""

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import partial
from operator import itemgetter
from typing import Any

from rich.table import Table

from memlego_plugin.cli.common import (
    Commands,
    add_cloud_option,
    agent,
    agents,
    cache_sentence,
    fits,
    new_table,
    plain,
    print_json,
    say,
    show,
)
from memlego_plugin.cloud import openstack_api
from memlego_plugin.errors import MemLegoError, UnavailableError

_NOVA_S = 10.0
_IDENTITY = "UUID", "project"
_SIZES = {
    "RAM": "ram_mb",
    "floor": "min_mb",
    "now": "current_mb",
    "burst": "burst_mb",
    "swap": "swap_mb",
}


def register(commands: Commands) -> None:
    parser = commands.add("status", "show the host and its guests", _run, json=True)
    parser.add_argument(
        "--all-hosts", action="store_true", help="ask every agent, through the message broker"
    )
    add_cloud_option(parser)
    parser.add_argument(
        "--dirty-rate",
        action="store_true",
        help="measure for a second how fast each guest writes to its RAM",
    )


def _run(args: argparse.Namespace) -> None:
    if args.all_hosts:
        _run_for_all(args)
        return
    status = agent(args).call("status", dirty_rate=args.dirty_rate)
    if args.json:
        print_json(status)
    else:
        _show(status, args.dirty_rate)


def _run_for_all(args: argparse.Namespace) -> None:
    caller = agents(args)
    ask = partial(caller.status_of, dirty_rate=args.dirty_rate)
    by_host, silent = caller.ask_each(caller.hosts(), ask)
    answers = [*by_host.values()]
    others = _other_hosts(args, {*by_host, *silent})
    if args.json:
        print_json({"hosts": answers, "silent_hosts": silent, "other_hosts": others})
    else:
        for status in answers:
            say(f"Host {status['host']['name']}")
            guests = [_by_title(guest) for guest in status["guests"]]
            _show(status | {"guests": guests}, args.dirty_rate)
            print()
        if others is None:
            say("To list the hosts that have no agent too, give OpenStack credentials.")
        for name in others or ():
            say(f"Host {name} has no MemLego, or is in another cell.", one_line=True)
    if silent:
        raise UnavailableError("; ".join(silent.values()))


def _other_hosts(args: argparse.Namespace, known: Set[str]) -> list[str] | None:
    """nova's other compute hosts, if nova can be asked."""
    if not openstack_api.has_credentials(args.os_cloud):
        return None
    try:
        with openstack_api.connected(args.os_cloud, _NOVA_S) as cloud:
            return sorted({s.host for s in cloud.compute.services(binary="nova-compute")} - known)
    except MemLegoError as error:
        print(plain(f"memlego: hosts with no agent are left out: {error}"), file=sys.stderr)
        return None


def _by_title(guest: Mapping[str, Any]) -> dict[str, Any]:
    """As its owner calls it, if it is nova's."""
    if not guest["project"]:
        return dict(guest)
    name = plain(guest["title"] or guest["name"], one_line=True)
    owner = guest.get("project_name") or guest["project"]
    return {**guest, "name": name, "identity": (guest["uuid"], plain(owner, one_line=True))}


def paging_sentence(host: Mapping[str, Any]) -> str | None:
    if "cold" not in host["bricks"]:
        return None
    return (
        f"The budget counts resident memory, with a headroom of {host['headroom_mb']} MiB. "
        f"{host['cold_mb']} MiB are cold."
    )


def columns_for(host: Mapping[str, Any], sizes: Mapping[str, str]) -> Mapping[str, str]:
    """The cold brick's two take the place of those that are empty, as a terminal is narrow."""
    if "cold" not in host["bricks"]:
        return sizes
    kept = {name: key for name, key in sizes.items() if name not in host["missing_bricks"]}
    return kept | {"resident": "resident_mb", "cold": "cold_mb"}


def notices(host: Mapping[str, Any]) -> Iterator[str]:
    """What is out of the ordinary. An earlier agent tells less."""
    if host["libvirt"] != "up":
        yield "libvirt is out of reach: sizes are the last seen, and no balloon moves."
    if host["mode"] == "observe":
        yield "The agent only observes: see 'memlego report'."
    if host["promised_mb"] > host["budget_mb"] and host["mode"] == "manage":
        yield f"Its guests were promised {host['promised_mb']} MiB, so it admits no new one."
    if why := host.get("shortfall"):
        yield f"The host is over its budget: {why}."
    if host.get("starved"):
        yield f"The host is starved: its guests need {host['need_mb']} MiB of {host['room_mb']}."
    if host.get("contended"):
        yield "The guests use more than the budget holds, so it is divided by shares."
    if lent_mb := host.get("lent_mb"):
        yield f"It lends up to {lent_mb} MiB of idle RAM to other hosts' guests."
    if error := host.get("lending_error"):
        yield f"It lends no memory: {error}"
    if host["paused"]:
        yield "All sizes are held still, until 'memlego resume'."
    if host["draining"]:
        yield "The host is being drained, and takes no new guests."
    if error := host["reload_error"]:
        yield f"The last reload was refused: {error}"
    if names := ", ".join(host["awaiting_restart"]):
        yield f"These settings change only when the agent is restarted: {names}."


def _show(status: Mapping[str, Any], with_dirty_rates: bool) -> None:
    host = status["host"]
    print(
        f"Budget: {host['used_mb']} of {host['budget_mb']} MiB used.  "
        f"Pool: {host['pool_granted_mb']} of {host['pool_mb']} MiB granted."
    )
    if sentence := paging_sentence(host):
        print(sentence)
    if host["pool_mb"]:
        _show_back_end(status)
    for notice in notices(host):
        say(notice)
    for brick, reason in host["missing_bricks"].items() if host["mode"] != "observe" else ():
        say(f"No {brick} brick here: {reason}")
    if not status["guests"]:
        print("No domains.")
        return
    _show_guests(status)
    for guest in status["guests"]:
        for brick, reason in guest["missing_bricks"].items():
            say(f"{guest['name']} has no {brick}: {reason}")
        if sentence := cache_sentence(guest):
            say(sentence)
        for disk, reason in guest.get("uncached_disks", {}).items():
            say(f"{guest['name']} does not cache {disk}: {reason}")
        if guest["paused"] and not host["paused"]:
            say(f"{guest['name']} is held at its size, until 'memlego resume'.")
        if held := guest["confinement"]:
            how = f"is held to {held['share_mb']} MiB"
            if why_not := held["no_limit_because"]:
                how = f"cannot be confined: {why_not}"
            say(f"{guest['name']} does not give back, gets nothing more, and {how}")
    if with_dirty_rates:
        _show_dirty_rates(status["guests"])


def _show_dirty_rates(guests: Sequence[Mapping[str, Any]]) -> None:
    rates, problems = [], []
    for guest in filter(itemgetter("dirty_rate"), guests):
        if reason := guest["dirty_rate"]["missing_because"]:
            problems.append(f"{guest['name']} has no dirty rate: {reason}")
        else:
            held_mb = sum(guest[key] for key in ("current_mb", "burst_mb", "swap_mb"))
            rates.append((guest["dirty_rate"]["mb_per_second"], held_mb, guest["name"]))
    if rates:
        table = new_table("cheapest to migrate first", numbers=("dirty MiB/s", "MiB held"))
        for rate, held_mb, name in sorted(rates):
            table.add_row(plain(name), str(rate), str(held_mb))
        show(table)
    for problem in problems:
        say(problem)


def _show_back_end(status: Mapping[str, Any]) -> None:
    host = status["host"]
    if caveats := host["pool_caveats"]:
        where = f"The pool is on {host['pool_back_end']}, as this release's memlegofs is not loaded"
        say(f"{where}: {'; '.join(caveats)}.")
    else:
        say(f"The pool is on {host['pool_back_end']}: {host['pool_reserved_mb']} MiB reserved.")
    for guest in status["guests"]:
        if guest["window"] and guest["window"]["back_end"] != host["pool_back_end"]:
            say(f"{guest['name']} still has its window on {guest['window']['back_end']}.")


def _show_guests(status: Mapping[str, Any]) -> None:
    """A terminal that is too narrow for one table gets two."""
    has_identities = any("identity" in guest for guest in status["guests"])
    whole = _table(status, has_identities)
    if not has_identities or fits(whole):
        show(whole)
        return
    show(_table(status, False))
    identities = new_table("guest", *_IDENTITY, numbers=())
    identities.columns[1].no_wrap = True
    for guest in status["guests"]:
        identities.add_row(plain(guest["name"]), *guest.get("identity", ()))
    show(identities)


def _table(status: Mapping[str, Any], with_identities: bool) -> Table:
    sizes = columns_for(status["host"], _SIZES)
    table = new_table("guest", *_IDENTITY * with_identities, "state", numbers=sizes)
    table.add_column("pressure")
    table.add_column("bricks")
    for guest in status["guests"]:
        unmanaged = guest["min_mb"] is None
        table.add_row(
            plain(guest["name"]),
            *guest.get("identity", (guest["uuid"], "-")) * with_identities,
            guest["state"],
            *("-" if guest.get(key) is None else str(guest[key]) for key in sizes.values()),
            guest["pressure"] or "-",
            ", ".join(guest["bricks"]) or ("unmanaged" if unmanaged else "-"),
        )
    return table
