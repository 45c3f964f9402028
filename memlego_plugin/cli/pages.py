# SPDX-License-Identifier: Apache-2.0
"""Parts of HTML pages that need no other file. No user's text goes into a plot."""

import base64
import io
import math
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from lxml import html
from lxml.html import builder as tag
from matplotlib import dates
from matplotlib.figure import Figure

from memlego_plugin.cli.common import plain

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
BLUE, GREY, RED, SKY = "#0072B2", "#666666", "#D55E00", "#56B4E9"
WIDE, SMALL = (10.5, 3.2), (5.2, 2.2)


def page(title: str, sentences: Iterable[str], *parts: Any) -> str:
    head = tag.HEAD(
        tag.META(charset="utf-8"),
        tag.META(name="viewport", content="width=device-width"),
        tag.TITLE(plain(title)),
        tag.STYLE(_STYLE),
    )
    body = tag.BODY(tag.H1(plain(title)), *(tag.P(plain(each)) for each in sentences), *parts)
    return html.tostring(
        tag.HTML(head, body, lang="en"), doctype="<!DOCTYPE html>", encoding="unicode"
    )


def table(heading: str, columns: Mapping[str, str], rows: Iterable[tuple[Any, Any]]) -> Any:
    """Each row is its first cell, and a mapping that has the figures of `columns`."""

    def row(first: Any, figures: Mapping[str, int | None]) -> Any:
        cells = ("-" if figures[key] is None else f"{figures[key]:,}" for key in columns.values())
        return tag.TR(tag.TD(first), *map(tag.TD, cells))

    return tag.TABLE(tag.TR(*map(tag.TH, (heading, *columns))), *(row(*each) for each in rows))


def steps_of(used: Mapping[int, int], step: int) -> range:
    return range(min(used), max(used) + 2 * step, step)


def plot(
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
    axes.stairs(sizes, edges, fill=True, color=BLUE, alpha=0.7, label="used")
    for (label, size_mb), colour in zip(lines.items(), (GREY, RED), strict=True):
        axes.axhline(size_mb, color=colour, linestyle="--", linewidth=1.2, label=label)
    axes.xaxis_date()
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(axes.xaxis.get_major_locator()))  # type: ignore[no-untyped-call]
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, None), ylabel="MiB")
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, borderaxespad=0)
    return image(figure, words)


def image(figure: Figure, words: str) -> Any:
    png = io.BytesIO()
    figure.savefig(png, format="png")
    data = base64.b64encode(png.getvalue()).decode()
    return tag.IMG(src=f"data:image/png;base64,{data}", alt=words)
