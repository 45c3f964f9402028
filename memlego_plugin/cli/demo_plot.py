# SPDX-License-Identifier: Apache-2.0
"""The demo's plot: what each kind of host sells, and how its guests fare."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from memlego_plugin.sandbox.demo import Result

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = "#999999", "#D55E00", "#0072B2"


def save(results: Sequence[Result], path: Path) -> None:
    panels: dict[str, Sequence[float]] = {
        "RAM sold, MiB": [each.sold_mb for each in results],
        "Guaranteed to each guest, MiB": [each.floor_mb for each in results],
        "Work done by the slowest guest, %": [round(100 * each.least_done) for each in results],
        "Time waited for memory, %": [round(100 * each.waited, 1) for each in results],
    }
    figure = Figure(figsize=(12, 3.4), dpi=100, layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.bar_label(axes.bar([each.name for each in results], values, color=_COLOURS))
        axes.set_title(title, fontsize="medium")
        axes.margins(y=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Guests that keep their data, on {results[0].budget_mb} MiB, under emulation")
    figure.savefig(path)
