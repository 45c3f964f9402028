# SPDX-License-Identifier: Apache-2.0
"""memlego report"""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from memlego_plugin.cli import times
from memlego_plugin.cli.common import (
    Commands,
    configuration,
    new_table,
    plain,
    print_json,
    say,
    show,
)
from memlego_plugin.errors import InvalidError, NotFoundError, needs_extra
from memlego_plugin.policy import sizing
from memlego_plugin.telemetry.journal.reader import reading

_WEEK_MINUTES = 7 * 1440
_MOST_POINTS = 400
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


def _run(args: argparse.Namespace) -> None:
    settings, (since, until) = configuration(args), times.period(args)
    if args.html and (args.html.is_dir() or not args.html.parent.is_dir()):
        raise InvalidError(f"--html {str(args.html)!r}: name a file in a directory that exists")
    if args.html:
        with needs_extra("plots"):
            from memlego_plugin.cli import report_page  # noqa: PLC0415
    with reading(settings.journal, since, until) as journal:
        usages = dict(sorted(journal.usages().items(), key=lambda item: item[0].name))
        if not usages:
            raise NotFoundError(
                f"no guest is on record since {times.moment(since)}: "
                "let the agent run beside some, or give an earlier --since"
            )
        advice = {
            who: sizing.advise_guest(usage.ram_mb, usage.minutes_at, settings.tuning)
            for who, usage in usages.items()
        }
        moments = journal.moments({who: each.floor_mb for who, each in advice.items()})
        step = 1 + (moments[-1].minute - moments[0].minute) // _MOST_POINTS
        peaks = journal.peaks(step) if args.html else {}
    host = sizing.advise_host(moments, [*advice.values()], settings.overhead_mb, settings.tuning)
    report: dict[str, Any] = {
        "since": moments[0].minute * 60,
        "until": min(until, moments[-1].minute * 60 + 60),
        "minutes": len(moments),
        "preset": settings.preset,
        "host": {"name": settings.host_name, "budget_mb": settings.budget_mb, **vars(host)},
        "guests": [
            {
                **vars(who),
                **vars(advice[who]),
                "min_mb": usage.min_mb,
                "minutes": sum(usage.minutes_at.values()),
                "is_guess": usage.is_guess,
            }
            for who, usage in usages.items()
        ],
    }
    sentences = [*_findings(report), *_caveats(report)]
    if args.html:
        by_uuid = {who.uuid: series for who, series in peaks.items()}
        page = report_page.render(report, _COLUMNS, sentences, moments, by_uuid, step=step)
        args.html.write_text(page, encoding="utf-8")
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
        yield (
            f"With the cold brick, {host['needed_with_cold_mb']} MiB and no pool would have held "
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
