# SPDX-License-Identifier: Apache-2.0
"""The whole cloud's report as a page."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from lxml.html import builder as tag
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from memlego_plugin.cli import pages
from memlego_plugin.cli.common import plain

_MOST_PLOTS = 50


def render(
    capacity: Mapping[str, Any],
    columns: Mapping[str, str],
    sentences: Sequence[str],
    reports: Mapping[str, Any],
    report_columns: Mapping[str, str],
) -> str:
    hosts = capacity["hosts"]
    rows = [(plain(f"{n}. {h['name']} ({h['state']})"), h) for n, h in enumerate(hosts, 1)]
    parts = [_bars(hosts), pages.table("host", columns, [*rows, ("all", capacity["cloud"])])]
    if reports:
        parts += [
            tag.H2("Over time"),
            _of_all(reports),
            pages.table(
                "host", report_columns, ((plain(k), r["host"]) for k, r in reports.items())
            ),
            tag.H2("The fullest hosts" if len(reports) > _MOST_PLOTS else "Each host"),
            tag.DIV(tag.CLASS("plots"), *_of_each(reports)),
        ]
    return pages.page("Memory in the cloud", sentences, *parts)


def _bars(hosts: Sequence[Mapping[str, Any]]) -> Any:
    def sizes(key: str) -> list[int]:
        return [host[key] or 0 for host in hosts]

    figure, places = Figure(figsize=pages.WIDE, dpi=110, layout="tight"), range(1, len(hosts) + 1)
    axes = figure.add_subplot()
    axes.bar(places, sizes("resident_mb"), color=pages.BLUE, label="resident")
    axes.bar(places, sizes("cold_mb"), bottom=sizes("resident_mb"), color=pages.SKY, label="cold")
    ends = [place - 0.45 for place in places], [place + 0.45 for place in places]
    axes.hlines(sizes("installed_mb"), *ends, color=pages.GREY, label="installed")
    axes.hlines(sizes("sold_mb"), *ends, color=pages.RED, label="sold")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="host, as numbered below", ylabel="MiB")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, borderaxespad=0)
    return pages.image(figure, "Each host's memory now")


def _of_all(reports: Mapping[str, Any]) -> Any:
    """Each host counts with its highest use in a step."""
    step, total = max(report["step"] for report in reports.values()), Counter[int]()
    for report in reports.values():
        own: dict[int, int] = {}
        for minute, used_mb in report["used"]:
            own[minute // step * step] = max(own.get(minute // step * step, 0), used_mb)
        total.update(own)
    sums = {key: sum(r["host"][key] for r in reports.values()) for key in ("ram_mb", "budget_mb")}
    words = "Use of all hosts over time"
    return pages.plot(words, pages.steps_of(total, step), total, _lines(sums), pages.WIDE)


def _of_each(reports: Mapping[str, Any]) -> list[Any]:
    def fullness(name: str) -> float:
        return float(reports[name]["host"]["peak_mb"] / reports[name]["host"]["budget_mb"])

    plots = []
    for name in sorted(reports, key=fullness, reverse=True)[:_MOST_PLOTS]:
        report, used = reports[name], dict(reports[name]["used"])
        steps, words = pages.steps_of(used, report["step"]), plain(f"Use of {name} over time")
        plot = pages.plot(words, steps, used, _lines(report["host"]), pages.SMALL)
        plots.append(tag.E.figure(tag.E.figcaption(plain(name)), plot))
    return plots


def _lines(host: Mapping[str, int]) -> dict[str, int]:
    return {"RAM of all guests": host["ram_mb"], "budget": host["budget_mb"]}
