# SPDX-License-Identifier: Apache-2.0
"""memlego explain"""

import argparse
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from memlego_plugin.cli import times
from memlego_plugin.cli.common import (
    Commands,
    configuration,
    new_table,
    print_json,
    say,
    show,
)
from memlego_plugin.telemetry.journal.reader import reading

_MOST_ROWS = 30
_STEPS_MINUTES = (1, 2, 5, 10, 15, 30, 60, 120, 240, 360, 720, 1440)
_LATEST_EVENTS = 40
_COLUMNS = {"used": "used_mb", "burst": "burst_mb", "swap": "swap_mb", "lacked": "unmet_mb"}


def register(commands: Commands) -> None:
    summary = "show how a guest has fared, and why it was resized"
    parser = commands.add("explain", summary, _run, json=True)
    parser.add_argument("guest", metavar="GUEST", help="its name in libvirt or nova, or its UUID")
    times.add_period_options(parser, since="1d")
    parser.add_argument(
        "--all", action="store_true", help=f"every decision, and not the last {_LATEST_EVENTS}"
    )


def _run(args: argparse.Namespace) -> None:
    since, until = times.period(args)
    with reading(configuration(args).journal, since, until) as journal:
        who = journal.find(args.guest)
        first, last = journal.extent() or (0, 0)
        fitting = (step for step in _STEPS_MINUTES if step * _MOST_ROWS > last - first)
        step = 1 if args.json else next(fitting, _STEPS_MINUTES[-1])
        story = {
            "guest": vars(who),
            "since": since,
            "until": until,
            "periods": journal.periods(who, step),
            "events": [vars(event) for event in journal.events(who)],
        }
    if args.json:
        print_json(story)
    else:
        _show(story, args.all)


def _show(story: Mapping[str, Any], all_events: bool) -> None:
    who, events = story["guest"], story["events"]
    names = ", ".join(filter(None, (who["title"], who["uuid"])))
    period = f"{times.moment(story['since'])} to {times.moment(story['until'])}"
    say(f"{who['name']} ({names}), {period}", one_line=True)
    for sentence in _verdict(story):
        say(sentence)
    if story["periods"]:
        table = new_table("from", numbers=["size", *_COLUMNS, "for", "stalled"])
        for row in story["periods"]:
            table.add_row(
                times.moment(row["at"]),
                _between(row["least_mb"], row["most_mb"]),
                *(str(row[key] or "-") for key in _COLUMNS.values()),
                *(times.span(row[key]) if row[key] else "-" for key in ("unmet_s", "stalled_s")),
            )
        show(table)
    if not all_events and len(events) > _LATEST_EVENTS:
        print(f"The last {_LATEST_EVENTS} of {len(events)} events; see --all and --until.")
        events = events[-_LATEST_EVENTS:]
    for event in events:
        when = times.moment(event["at"], with_seconds=True)
        say(f"{when}  {_describe(event)}", one_line=True)


def _verdict(story: Mapping[str, Any]) -> Iterator[str]:
    if not (rows := story["periods"]):
        yield "Nothing is on record for then: the guest or the agent did not run."
        return
    sizes = _between(min(row["least_mb"] for row in rows), max(row["most_mb"] for row in rows))
    floor = f"with a floor of {rows[-1]['min_mb']}" if rows[-1]["min_mb"] else "unmanaged"
    yield (
        f"It had {sizes} of its {rows[-1]['ram_mb']} MiB, {floor}, and used up to "
        f"{max(row['used_mb'] for row in rows)}."
    )
    if unmet_s := sum(row["unmet_s"] for row in rows):
        worst = max(rows, key=lambda row: row["unmet_mb"])
        yield (
            f"It went short for {times.span(unmet_s)}, by up to {worst['unmet_mb']} MiB "
            f"(from {times.moment(worst['at'])})."
        )
        causes = Counter(event["text"] for event in story["events"] if event["kind"] == "short")
        yield from (f"  {count} x {text}" for text, count in causes.most_common())
    else:
        yield "It was never seen to go short."
    if stalled_s := sum(row["stalled_s"] for row in rows):
        yield f"Its tasks waited for memory for {times.span(stalled_s)}."


def _between(least: int, most: int) -> str:
    return str(most) if least == most else f"{least}-{most}"


def _describe(event: Mapping[str, Any]) -> str:
    inputs, text = dict(event["inputs"]), event["text"]
    if "to_mb" in inputs:
        text = f"{event['kind']} {inputs.pop('from_mb')} -> {inputs.pop('to_mb')} MiB: {text}"
    figures = ", ".join(f"{key}={value}" for key, value in inputs.items())
    return f"{text} ({figures})" if figures else str(text)
