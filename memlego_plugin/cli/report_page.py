# SPDX-License-Identifier: Apache-2.0
"""One host's report as a page."""

from collections.abc import Mapping, Sequence

from lxml.html import builder as tag

from memlego_plugin.cli import pages
from memlego_plugin.cli.common import plain
from memlego_plugin.policy.sizing import USUAL_PERCENTILE
from memlego_plugin.telemetry.advice import Advice


def render(advice: Advice, columns: Mapping[str, str], sentences: Sequence[str]) -> str:
    host, steps = advice.report["host"], pages.steps_of(advice.used_mb, advice.step)
    rows, plots = [], []
    for guest in advice.report["guests"]:
        name, uuid = (
            plain(guest["title"] or guest["name"]) + " *" * guest["is_guess"],
            guest["uuid"],
        )
        rows.append((tag.A(name, href=f"#{uuid}"), guest))
        lines = {"RAM": guest["ram_mb"], "suggested floor": guest["floor_mb"]}
        words = f"Use of {name} over time"
        plot = pages.plot(words, steps, advice.peaks_mb[uuid], lines, pages.SMALL)
        plots.append(tag.E.figure(tag.E.figcaption(name), plot, id=uuid))
    lines = {"RAM of all guests": host["ram_mb"], "budget needed": host["needed_mb"]}
    return pages.page(
        f"Memory on {host['name']}",
        sentences,
        pages.plot("Use of all guests over time", steps, advice.used_mb, lines, pages.WIDE),
        tag.H2("Guests"),
        tag.P(
            f"Sizes are in MiB. Use stayed within the usual in {USUAL_PERCENTILE}% of minutes. "
            "Cache that could be dropped is not counted, unless it was being read back."
        ),
        pages.table("guest", columns, rows),
        tag.H2("Each guest over time"),
        tag.DIV(tag.CLASS("plots"), *plots),
    )
