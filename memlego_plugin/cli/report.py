# SPDX-License-Identifier: Apache-2.0
"""memlego report"""

import argparse
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from memlego_plugin.api.client import Client
from memlego_plugin.cli import cloud_report, times
from memlego_plugin.cli.common import (
    Commands,
    add_cloud_option,
    configuration,
    new_table,
    plain,
    print_json,
    say,
    show,
)
from memlego_plugin.errors import InvalidError, UnavailableError, needs_extra
from memlego_plugin.telemetry import advice

_WEEK_MINUTES = 7 * 1440
_AGENT_S = 10.0
_MOST_NAMED = 5
_COLUMNS = {
    "RAM": "ram_mb",
    "usual": "usual_mb",
    "peak": "peak_mb",
    "could spare": "spare_mb",
    "suggested floor": "floor_mb",
}


def register(commands: Commands) -> None:
    summary = "say what the guests could have spared, and suggest floors, a pool and a ratio"
    parser = commands.add("report", summary, _run, json=True)
    times.add_period_options(parser, since="14d")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write it with plots")
    meaning = "sum up the whole cloud, through OpenStack's APIs and the message broker"
    parser.add_argument("--all-hosts", action="store_true", help=meaning)
    add_cloud_option(parser)


def _run(args: argparse.Namespace) -> None:
    settings, (since, until) = configuration(args), times.period(args)
    if args.html and (args.html.is_dir() or not args.html.parent.is_dir()):
        raise InvalidError(f"--html {str(args.html)!r}: name a file in a directory that exists")
    if args.html:
        with needs_extra("plots"):
            from memlego_plugin.cli import report_page  # noqa: PLC0415
    if args.all_hosts:
        cloud_report.run(args, since, until)
        return
    present = []
    with suppress(UnavailableError):
        present = Client(settings.socket, _AGENT_S).call("status")["guests"]
    found = advice.from_journal(settings, since, until, present, with_peaks=bool(args.html))
    report = found.report
    sentences = [*_findings(report), *_caveats(report)]
    if args.html:
        args.html.write_text(report_page.render(found, _COLUMNS, sentences), encoding="utf-8")
    if args.json:
        print_json(report)
        return
    table = new_table("guest", numbers=_COLUMNS)
    for guest in report["guests"]:
        name = plain(guest["title"] or guest["name"], one_line=True) + " *" * guest["is_guess"]
        table.add_row(name, *(str(guest[key]) for key in _COLUMNS.values()))
    show(table)
    say("\n".join(sentences))
    if args.html:
        say(f"The page with plots is {args.html}")


def _findings(report: Mapping[str, Any]) -> Iterator[str]:
    host = report["host"]
    yield (
        f"From {times.moment(report['since'])} to {times.moment(report['until'])}, the guests of "
        f"host {host['name']} had {host['ram_mb']} MiB and used at most {host['peak_mb']} at once."
    )
    yield (
        f"A budget of {host['needed_mb']} MiB would have served them under the {report['preset']} "
        f"preset, which spares {host['spare_mb']} MiB."
    )
    yield (
        f"Suggested: [pool] size_mb = {host['pool_mb']}, ram_allocation_ratio = {host['ratio']}, "
        f"and {host['swap_mb']} MiB of swap on the host."
    )
    if host["needed_with_cold_mb"] < host["needed_mb"]:
        pool = f"a pool of {mb} in it" if (mb := host["pool_with_cold_mb"]) else "no pool"
        yield (
            f"With the cold brick, {host['needed_with_cold_mb']} MiB and {pool} would have held "
            f"all that they used: ram_allocation_ratio = {host['ratio_with_cold']}."
        )


def _caveats(report: Mapping[str, Any]) -> Iterator[str]:
    if report["minutes"] < _WEEK_MINUTES:
        yield (
            f"Only {times.span(report['minutes'] * 60)} are on record. Wait for a week, or for "
            "whatever period has your guests' peaks."
        )
    if guessed := [guest["name"] for guest in report["guests"] if guest["is_guess"]]:
        names = ", ".join(map(repr, guessed[:_MOST_NAMED])) + ", ..." * (len(guessed) > _MOST_NAMED)
        yield (
            f"* No statistics came from {names}, so all that QEMU held counts as used. Turn them "
            "on with 'virsh dommemstat NAME --period 10 --live --config'."
        )
