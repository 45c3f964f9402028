# SPDX-License-Identifier: Apache-2.0
"""memlego status"""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from memlego_plugin.cli.common import Commands, agent, plain

_SIZES = {"RAM": "ram_mb", "floor": "min_mb", "now": "current_mb", "in pool": "swap_mb"}


def register(commands: Commands, common: argparse.ArgumentParser) -> None:
    parser = commands.add_parser("status", parents=[common], help="show the host and its guests")
    parser.add_argument("--json", action="store_true", help="print it for programs")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    status = agent(args).call("status")
    if args.json:
        print(json.dumps(status, indent=2))
        return
    host = status["host"]
    print(
        f"Budget: {host['used_mb']} of {host['budget_mb']} MiB used.  "
        f"Pool: {host['pool_granted_mb']} of {host['pool_mb']} MiB granted."
    )
    if host["libvirt"] != "up":
        print("libvirt is out of reach: sizes are the last seen, and no balloon moves.")
    if not status["guests"]:
        print("No domains.")
        return
    Console(markup=False, emoji=False, highlight=False).print(_table(status))
    for guest in status["guests"]:
        for brick, reason in guest["missing_bricks"].items():
            print(plain(f"{guest['name']} has no {brick}: {reason}"))


def _table(status: Mapping[str, Any]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("guest", overflow="fold")
    table.add_column("state")
    for heading in _SIZES:
        table.add_column(heading, justify="right")
    table.add_column("pressure")
    table.add_column("bricks")
    for guest in status["guests"]:
        unmanaged = guest["min_mb"] is None
        table.add_row(
            plain(guest["name"]),
            guest["state"],
            *("-" if guest[key] is None else str(guest[key]) for key in _SIZES.values()),
            guest["pressure"] or "-",
            ",".join(guest["bricks"]) or ("unmanaged" if unmanaged else "-"),
        )
    return table
