# SPDX-License-Identifier: Apache-2.0
"""memlego demo"""

import argparse
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from memlego_plugin.cli import common
from memlego_plugin.cli.common import Commands, plain
from memlego_plugin.cli.sandbox import add_accel_option
from memlego_plugin.errors import InvalidError, MemLegoError, needs_extra
from memlego_plugin.sandbox import shift
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.shift import Arm, Moment, Result

_TOTAL_S = shift.TURN_S * len(shift.GUESTS)
# Without a terminal to redraw, the table is printed this often.
_PRINT_EVERY_S = 15.0
_RATE_MOMENTS = 6


def register(commands: Commands) -> None:
    summary = "compare a static split with MemLego, on three real guests"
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
    with needs_extra("sandbox"):
        from memlego_plugin.cli import demo_plot  # noqa: PLC0415
        from memlego_plugin.sandbox.up import choose_accel  # noqa: PLC0415

    accel = choose_accel(args.accel)
    console = common.console()
    console.print(
        f"Three Redis guests share {shift.BUDGET_MB} MiB. Each in turn loads {shift.DATA_MB} MiB "
        f"and serves it for {shift.TURN_S} s.\nFirst each has a fixed {shift.STATIC_MB} MiB and "
        f"a swap disk. Then each is promised {shift.RAM_MB} MiB, and MemLego moves the memory."
    )
    began = time.monotonic()
    results = [_run_arm(console, arm, accel) for arm in (shift.STATIC, shift.MEMLEGO)]
    demo_plot.save(results, args.plot, emulated=accel == "tcg")
    console.rule("Results" + " (under emulation)" * (accel == "tcg"))
    console.print(_results_table(results))
    static, memlego = results
    console.print(
        f"MemLego served {memlego.per_second / static.per_second:.1f} times as many operations. "
        f"The demo took {time.monotonic() - began:.0f} s.\nThe plot is in {plain(str(args.plot))}"
    )
    if over := [result.arm.name for result in results if result.held_mb > shift.BUDGET_MB]:
        raise MemLegoError(f"the comparison is void: {' and '.join(over)} went over the budget")


def _run_arm(console: Console, arm: Arm, accel: str) -> Result:
    from memlego_plugin.sandbox.up import up  # noqa: PLC0415 - it needs the extra

    console.rule(arm.name)
    # Not /tmp, which may be in RAM: the swap disks must be on a disk.
    directory = Path(tempfile.mkdtemp(prefix="memlego-demo-", dir="/var/tmp"))
    try:
        sandbox = Sandbox(directory)
        try:
            up(sandbox, arm.plan(), accel, lambda step: console.print(f"{step}..."))
            shift.prepare(sandbox, arm)
            result = _watch(console, sandbox, arm)
        finally:
            sandbox.down()
    except KeyboardInterrupt:
        shutil.rmtree(directory)
        raise
    # After an error the directory stays, for its logs.
    shutil.rmtree(directory)
    return result


def _watch(console: Console, sandbox: Sandbox, arm: Arm) -> Result:
    recent: deque[Moment] = deque(maxlen=_RATE_MOMENTS)
    print_at = _PRINT_EVERY_S / 2

    def show(moment: Moment) -> None:
        nonlocal print_at
        recent.append(moment)
        if console.is_terminal:
            bar = ProgressBar(_TOTAL_S, moment.seconds, width=60)
            live.update(Group(_live_table(recent), bar), refresh=True)
        elif moment.seconds >= print_at:
            print_at += _PRINT_EVERY_S
            console.print(_live_table(recent))

    with Live(console=console, auto_refresh=False) as live:
        return shift.run(sandbox, arm, show)


def _live_table(recent: Sequence[Moment]) -> Table:
    first, now = recent[0], recent[-1]
    rate = (now.operations - first.operations) / max(now.seconds - first.seconds, 1)
    host = now.status["host"]
    title = f"{now.seconds:.0f} of {_TOTAL_S} s, {host['used_mb']} of {host['budget_mb']} MiB used"
    table = Table(title=title, box=box.SIMPLE_HEAD)
    table.add_column("guest")
    for heading in ("RAM MiB", "pool MiB", "pressure", "operations/s"):
        table.add_column(heading, justify="right")
    for guest in now.status["guests"]:
        busy = guest["name"] == now.busy
        table.add_row(
            guest["name"],
            str(guest["current_mb"]),
            str(guest["swap_mb"]),
            guest["pressure"] or "-",
            f"{rate:,.0f}" if busy else "idle",
            style="bold" if busy else "dim",
        )
    return table


def _results_table(results: Sequence[Result]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD)
    for result in results:
        table.add_column(result.arm.name, justify="right")
    table.add_row("Redis operations a second", *(f"{r.per_second:,.0f}" for r in results))
    for name in shift.GUESTS:
        table.add_row(
            f"  in {name}'s turn", *(f"{r.operations[name] / shift.TURN_S:,.0f}" for r in results)
        )
    promised = (sum(g["ram_mb"] for g in r.moments[-1].status["guests"]) for r in results)
    table.add_row("RAM promised, MiB", *map(str, promised))
    table.add_row(f"Most held of {shift.BUDGET_MB} MiB", *(str(r.held_mb) for r in results))
    return table
