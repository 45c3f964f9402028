# SPDX-License-Identifier: Apache-2.0
"""memlego top"""

import argparse
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from memlego_plugin.api.client import Client
from memlego_plugin.cli.common import (
    Commands,
    cache_sentence,
    configuration,
    console,
    new_table,
    plain,
    print_json,
)
from memlego_plugin.cli.status import columns_for, notices, paging_sentence
from memlego_plugin.errors import UnavailableError
from memlego_plugin.spec.values import parse_number

_ANSWER_S = 5.0
_SIZES = {
    "RAM": "ram_mb",
    "floor": "min_mb",
    "now": "current_mb",
    "used": "used_mb",
    "lacks": "unmet_mb",
    "burst": "burst_mb",
    "swap": "swap_mb",
    "cache": "cache_mb",
}
_STYLES = {"critical": "bold red", "warn": "yellow"}
# The two bars, the table's frame and heading, and the last line.
_OTHER_LINES = 7
_MOST_CACHES = 3


def register(commands: Commands) -> None:
    summary = "watch the budget, the pool and the guests, those in most need first"
    parser = commands.add("top", summary, _run, json=True)
    parser.add_argument("--interval", default="1", metavar="SECONDS", help="(default: 1)")
    parser.add_argument(
        "--once", action="store_true", help="print it once, as is done without a terminal"
    )


def _run(args: argparse.Namespace) -> None:
    interval_s = parse_number("--interval", args.interval, 1, 3600)
    agent, screen = Client(configuration(args).socket, _ANSWER_S), console()
    status = agent.call("status")
    if args.json:
        print_json(status | {"guests": _ranked(status)})
        return
    if args.once or not screen.is_terminal:
        screen.print(_view(status, len(status["guests"]) + 2 * _OTHER_LINES))
        return
    try:
        with Live(console=screen, screen=True, auto_refresh=False) as live:
            trouble = None
            while True:
                live.update(_view(status, screen.height, trouble), refresh=True)
                time.sleep(interval_s)
                try:
                    status, trouble = agent.call("status"), None
                except UnavailableError as error:
                    trouble = f"These figures are old: {error}"
    except KeyboardInterrupt:
        return


def _ranked(status: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    def need(guest: Mapping[str, Any]) -> tuple[bool, bool, int, str]:
        pressure, lacks_mb = guest["pressure"], guest["unmet_mb"] or 0
        return pressure != "critical", pressure != "warn", -lacks_mb, guest["name"]

    return sorted((guest for guest in status["guests"] if guest["current_mb"]), key=need)


def _view(status: Mapping[str, Any], height: int, trouble: str | None = None) -> RenderableType:
    host, guests = status["host"], _ranked(status)
    bars = Table.grid(padding=(0, 1))
    for name, part_mb, whole_mb in (
        ("Budget", host["used_mb"], host["budget_mb"]),
        ("Pool", host["pool_granted_mb"], host["pool_mb"]),
    ):
        bar = ProgressBar(max(whole_mb, 1), part_mb, width=40)
        bars.add_row(name, f"{part_mb} of {whole_mb} MiB", bar)
    lines = [Text(plain(line), "yellow") for line in (trouble, *notices(host)) if line]
    lines += [Text(line) for line in [paging_sentence(host)] if line]

    columns = columns_for(host, _SIZES)
    table = new_table("guest", "pressure", numbers=[*columns, "stall"])
    table.columns[0].overflow, table.columns[0].max_width = "ellipsis", 40
    caching = sorted(guests, key=lambda guest: -guest["cache_mb"])[:_MOST_CACHES]
    caches = [Text(plain(line, one_line=True)) for line in map(cache_sentence, caching) if line]
    shown = guests[: max(1, height - _OTHER_LINES - len(lines) - len(caches))]
    for guest in shown:
        sizes = {key: str(guest[key] or "-") for key in columns.values()}
        if guest["target_mb"] not in (None, guest["current_mb"]):
            sizes["current_mb"] += "+" if guest["target_mb"] > guest["current_mb"] else "-"
        table.add_row(
            Text(plain(guest["title"] or guest["name"], one_line=True), no_wrap=True),
            _standing(guest),
            *sizes.values(),
            f"{percent}%" if (percent := guest["stalled_percent"]) else "-",
            style=_STYLES.get(guest["pressure"]),
        )
    count = f"{len(shown)} of {len(guests)}" if shown != guests else len(guests)
    return Group(bars, *lines, table, *caches, f"Running guests: {count}. Sizes are in MiB.")


def _standing(guest: Mapping[str, Any]) -> str:
    if guest["state"] != "running":
        return str(guest["state"])
    if guest["min_mb"] is None:
        return "unmanaged"
    if guest["confinement"]:
        return "confined"
    return str(guest["pressure"] or "-") + ", held" * bool(guest["paused"])
