# SPDX-License-Identifier: Apache-2.0
"""memlego demo"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich.table import Table

from memlego_plugin.cli import common
from memlego_plugin.cli.common import Commands, new_table, plain
from memlego_plugin.cli.sandbox import add_accel_option
from memlego_plugin.errors import InvalidError, MemLegoError, needs_extra

if TYPE_CHECKING:
    from memlego_plugin.sandbox.demo import Result


def register(commands: Commands) -> None:
    summary = "compare a static host, stock overcommit and MemLego, on real guests"
    parser = commands.add("demo", summary, _run, config=False)
    parser.add_argument(
        "--plot",
        type=Path,
        default=Path("memlego-demo.png"),
        metavar="FILE",
        help="where to save the plot, as .png or .svg (default: %(default)s)",
    )
    add_accel_option(parser)


def _run(args: argparse.Namespace) -> None:
    if args.plot.suffix.lower() not in (".png", ".svg") or not args.plot.parent.is_dir():
        raise InvalidError(f"--plot {str(args.plot)!r}: name a .png or .svg file in a directory")
    if args.accel == "kvm":
        raise InvalidError("the demo's host is always emulated: leave out --accel kvm")
    with needs_extra("sandbox"):
        from memlego_plugin.cli import demo_plot  # noqa: PLC0415
        from memlego_plugin.sandbox import demo  # noqa: PLC0415

    console, began = common.console(), time.monotonic()
    console.print(demo.STORY)
    # Not /tmp, which may be in RAM: the host's swap must be on a disk.
    directory = Path(tempfile.mkdtemp(prefix="memlego-demo-", dir="/var/tmp"))
    try:
        results = demo.run(directory, lambda step: console.print(f"{step}..."))
    except KeyboardInterrupt:
        shutil.rmtree(directory)
        raise
    # After an error the directory stays, for its logs.
    shutil.rmtree(directory)
    demo_plot.save(results, args.plot)
    console.print("\nResults (under emulation)", style="bold")
    console.print(_table(results))
    console.print(
        f"The demo took {time.monotonic() - began:.0f} s. The plot is in {plain(str(args.plot))}"
    )
    if over := [result.name for result in results if result.held_mb > result.budget_mb]:
        raise MemLegoError(f"the comparison is void: {' and '.join(over)} went over the budget")


def _table(results: Sequence["Result"]) -> Table:
    table = new_table("", numbers=[result.name for result in results])
    table.add_row("Guests", *(str(len(each.replays)) for each in results))
    table.add_row("RAM sold, MiB", *(str(each.sold_mb) for each in results))
    table.add_row(f"Most held of {results[0].budget_mb} MiB", *(str(r.held_mb) for r in results))
    table.add_row("Guaranteed to each guest, MiB", *(str(each.floor_mb) for each in results))
    table.add_row("Work done by the slowest guest", *(f"{r.least_done:.0%}" for r in results))
    table.add_row("Time a guest waited for memory", *(f"{r.waited:.1%}" for r in results))
    return table
