# SPDX-License-Identifier: Apache-2.0
"""memlego group list"""

import argparse
from collections.abc import Mapping
from typing import Any

from rich import filesize
from rich.table import Table

from memlego_plugin.cli.common import Commands, agent, new_table, plain, print_json, say, show

_SIZES = {
    "sent": ("tx_bytes", 1),
    "received": ("rx_bytes", 1),
    "rings": ("ring_kb", 1024),
    "segments": ("segment_kb", 1024),
}


def register(commands: Commands) -> None:
    actions = commands.group("group", "look at trust groups")
    actions.add("list", "this host's, and their traffic", _list, json=True)


def _list(args: argparse.Namespace) -> None:
    status = agent(args).call("status")
    groups = status["groups"]
    if args.json:
        print_json({"groups": groups})
        return
    if not groups:
        print("No trust group has a region on this host.")
    for group in groups:
        project = f" of project {group['project']}" if group["project"] else ""
        say(f"Group {group['name']}{project}: {group['region_mb']} MiB of the pool.")
        show(_table(group))
    for guest in status["guests"]:
        if reason := guest["missing_bricks"].get("pipe"):
            say(f"{guest['name']} has no pipe: {reason}")


def _table(group: Mapping[str, Any]) -> Table:
    table = new_table("member", numbers=_SIZES)
    table.add_column("pipes to", overflow="fold")
    for member in group["members"]:
        sizes = (
            "-" if member[key] is None else filesize.decimal(member[key] * unit)
            for key, unit in _SIZES.values()
        )
        table.add_row(plain(member["name"]), *sizes, plain(", ".join(member["peers"] or "-")))
    return table
