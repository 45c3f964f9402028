# SPDX-License-Identifier: Apache-2.0
"""The demo's plot: each guest's memory over time, above the work that got done."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from memlego_plugin.sandbox import shift
from memlego_plugin.sandbox.shift import Result

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = dict(zip(shift.GUESTS, ("#0072B2", "#D55E00", "#009E73"), strict=True))
_MOMENTS_PER_RATE = 6


def save(results: Sequence[Result], path: Path, emulated: bool) -> None:
    figure = Figure(figsize=(11, 5.5), dpi=100, layout="constrained")
    grid = figure.subplots(2, len(results), sharex=True, sharey="row", height_ratios=(2, 1))
    for result, memory, work in zip(results, grid[0], grid[1], strict=True):
        _draw_memory(memory, result)
        _draw_work(work, result)
    grid[0][0].set_ylabel("RAM and pool, MiB")
    grid[0][0].legend(loc="upper left", ncols=3, frameon=False)
    grid[1][0].set_ylabel("operations a second")
    grid[1][0].set_ylim(bottom=0)
    figure.suptitle(
        f"Three Redis guests take turns on {shift.BUDGET_MB} MiB" + ", under emulation" * emulated
    )
    figure.savefig(path)


def _draw_memory(axes: Axes, result: Result) -> None:
    seconds = [moment.seconds for moment in result.moments]
    for turn, (name, colour) in enumerate(_COLOURS.items()):
        states = [g for m in result.moments for g in m.status["guests"] if g["name"] == name]
        ram = [state["current_mb"] for state in states]
        with_pool = [state["current_mb"] + state["swap_mb"] for state in states]
        # Each is thinner than the last, so that lines on top of one another all show.
        axes.plot(seconds, ram, color=colour, label=name, linewidth=3.6 - 1.2 * turn)
        axes.fill_between(seconds, ram, with_pool, color=colour, alpha=0.35, linewidth=0)
        axes.axvspan(turn * shift.TURN_S, (turn + 1) * shift.TURN_S, color=colour, alpha=0.06)
    axes.set_ylim(0, (shift.RAM_MB + shift.POOL_MB) * 1.05)
    axes.set_title(f"{result.arm.name}: {result.per_second:,.0f} operations a second")


def _draw_work(axes: Axes, result: Result) -> None:
    for start, end in pairwise(result.moments[::_MOMENTS_PER_RATE]):
        span_s = end.seconds - start.seconds
        rate = (end.operations - start.operations) / span_s
        axes.bar(start.seconds, rate, span_s, align="edge", color=_COLOURS[start.busy])
    axes.set_xlim(0, shift.TURN_S * len(shift.GUESTS))
    axes.set_xlabel("seconds")
