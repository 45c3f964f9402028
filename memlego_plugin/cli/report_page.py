# SPDX-License-Identifier: Apache-2.0
"""The report as one HTML page that needs no other file. No guest's name goes into a plot."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from lxml import html
from lxml.html import builder as tag
from matplotlib import dates
from matplotlib.figure import Figure

from memlego_plugin.cli.common import plain
from memlego_plugin.policy.sizing import USUAL_PERCENTILE, Moment

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em;
       color: #222; background: #fff }
table { border-collapse: collapse }
th, td { padding: .2em .8em; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(26em, 1fr)); gap: 1em }
figure { margin: 0; overflow-wrap: anywhere }
img { max-width: 100% }
"""
# Of Okabe and Ito's palette, which colour-blind readers can tell apart.
_USED, _SOLD, _ADVISED = "#0072B2", "#666666", "#D55E00"


def render(
    report: Mapping[str, Any],
    columns: Mapping[str, str],
    sentences: Sequence[str],
    moments: Sequence[Moment],
    peaks: Mapping[str, Mapping[int, int]],
    *,
    step: int,
) -> str:
    """`peaks` has each guest's use, by UUID and then by the first of `step` minutes."""
    host, used = report["host"], dict[int, int]()
    for moment in moments:
        minute = moment.minute // step * step
        used[minute] = max(used.get(minute, 0), moment.used_mb)
    steps = range(min(used), max(used) + 2 * step, step)
    title = plain(f"Memory on {host['name']}")
    rows, plots = [], []
    for guest in report["guests"]:
        name = plain(guest["title"] or guest["name"]) + " *" * guest["is_guess"]
        link = tag.A(name, href=f"#{guest['uuid']}")
        rows.append(tag.TR(tag.TD(link), *(tag.TD(f"{guest[k]:,}") for k in columns.values())))
        lines = {"RAM": guest["ram_mb"], "suggested floor": guest["floor_mb"]}
        plot = _plot(f"Use of {name} over time", steps, peaks[guest["uuid"]], lines, (5.2, 2.2))
        plots.append(tag.E.figure(tag.E.figcaption(name), plot, id=guest["uuid"]))
    lines = {"RAM of all guests": host["ram_mb"], "budget needed": host["needed_mb"]}
    page = tag.HTML(
        tag.HEAD(
            tag.META(charset="utf-8"),
            tag.META(name="viewport", content="width=device-width"),
            tag.TITLE(title),
            tag.STYLE(_STYLE),
        ),
        tag.BODY(
            tag.H1(title),
            *(tag.P(plain(sentence)) for sentence in sentences),
            _plot("Use of all guests over time", steps, used, lines, (10.5, 3.2)),
            tag.H2("Guests"),
            tag.P(
                f"Sizes are in MiB. Use stayed within the usual in {USUAL_PERCENTILE}% of minutes. "
                "Cache that could be dropped is not counted, unless it was being read back."
            ),
            tag.TABLE(tag.TR(*map(tag.TH, ("guest", *columns))), *rows),
            tag.H2("Each guest over time"),
            tag.DIV(tag.CLASS("plots"), *plots),
        ),
        lang="en",
    )
    return html.tostring(page, doctype="<!DOCTYPE html>", encoding="unicode")


def _plot(
    words: str,
    steps: range,
    used: Mapping[int, int],
    lines: Mapping[str, int],
    inches: tuple[float, float],
) -> Any:
    figure = Figure(figsize=inches, dpi=110)
    axes = figure.add_axes((0.85 / inches[0], 0.45 / inches[1], 1 - 1 / inches[0], 0.66))
    edges = dates.date2num([datetime.fromtimestamp(minute * 60) for minute in steps])  # type: ignore[no-untyped-call]
    sizes = [used.get(minute, math.nan) for minute in steps[:-1]]
    axes.stairs(sizes, edges, fill=True, color=_USED, alpha=0.7, label="used")
    for (label, size_mb), colour in zip(lines.items(), (_SOLD, _ADVISED), strict=True):
        axes.axhline(size_mb, color=colour, linestyle="--", linewidth=1.2, label=label)
    axes.xaxis_date()
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(axes.xaxis.get_major_locator()))  # type: ignore[no-untyped-call]
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, None), ylabel="MiB")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, borderaxespad=0)
    image = io.BytesIO()
    figure.savefig(image, format="png")
    data = base64.b64encode(image.getvalue()).decode()
    return tag.IMG(src=f"data:image/png;base64,{data}", alt=words)
