# SPDX-License-Identifier: Apache-2.0
"""memlego report --all-hosts"""

import argparse
from collections.abc import Mapping
from typing import Any

from memlego_plugin.cli import capacity as capacity_command
from memlego_plugin.cli.common import agents, new_table, plain, print_json, say, show
from memlego_plugin.cloud import capacity, hosts, openstack_api

COLUMNS = {
    "budget": "budget_mb",
    "guests' RAM": "ram_mb",
    "peak use": "peak_mb",
    "budget needed": "needed_mb",
    "with cold": "needed_with_cold_mb",
}


def run(args: argparse.Namespace, since: float, until: float) -> None:
    caller = agents(args)
    with openstack_api.connected(args.os_cloud) as cloud:
        found = hosts.survey(cloud, caller)
        told = capacity.describe(cloud, found)
    names = [host.name for host in found if host.need]
    reports, missing = caller.ask_each(names, lambda host: caller.advice_of(host, since, until))
    notes = [f"{host} has no history to show: {why}." for host, why in missing.items()]
    if args.html:
        from memlego_plugin.cli import cloud_page  # noqa: PLC0415

        sentences = [*capacity_command.sentences(told), *notes]
        page = cloud_page.render(told, capacity_command.COLUMNS, sentences, reports, COLUMNS)
        args.html.write_text(page, encoding="utf-8")
    if args.json:
        print_json(told | {"reports": reports, "missing_reports": missing})
        return
    capacity_command.show_capacity(told)
    _show(reports)
    for note in notes:
        say(note, one_line=True)
    if args.html:
        say(f"The page with plots is {args.html}")


def _show(reports: Mapping[str, Any]) -> None:
    table = new_table("in the period", numbers=COLUMNS)
    for name, report in reports.items():
        cells = (str(report["host"][key]) for key in COLUMNS.values())
        table.add_row(plain(name, one_line=True), *cells)
    if reports:
        show(table)
