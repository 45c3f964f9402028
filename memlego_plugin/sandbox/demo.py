# SPDX-License-Identifier: Apache-2.0
"""The demo: guests that keep their data take turns being busy, on three kinds of host."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from memlego_plugin.chunks import PAGES_PER_MB
from memlego_plugin.sandbox import dense, kernels
from memlego_plugin.sandbox.cache import Progress
from memlego_plugin.sandbox.dense import DATA_MB, RAM_MB, Arm, DenseHost, Replay

_STATIC_COUNT = 2
_COUNT = 2 * _STATIC_COUNT
_IDLE_MB = 4
_BUSY_MB = 24
_TURN_S = 10

STORY = (
    f"An emulated host has the RAM for {_STATIC_COUNT} guests of {RAM_MB} MiB. Each guest keeps "
    f"{DATA_MB} MiB of data. It uses {_IDLE_MB} MiB of that, and {_BUSY_MB} MiB in its turn.\n"
    f"First {_STATIC_COUNT} guests run. Then {_COUNT} do: under MemLego, and on a stock host with "
    "free page reporting, zswap and swap."
)


@dataclass(frozen=True)
class Result:
    name: str
    budget_mb: int
    held_mb: int
    floor_mb: int
    replays: Sequence[Replay]

    @property
    def sold_mb(self) -> int:
        return len(self.replays) * RAM_MB

    @property
    def least_done(self) -> float:
        return min(each.part_done for each in self.replays)

    @property
    def waited(self) -> float:
        """As a part of the time."""
        return fmean(each.waited_s for each in self.replays) / (_COUNT * _TURN_S)


def run(directory: Path, progress: Progress) -> list[Result]:
    with DenseHost(directory, _STATIC_COUNT, kernels.default_series()) as host:

        def play(name: str, arm: Arm, floor_mb: int) -> Result:
            progress(f"Running {len(host.loads)} guests for {_COUNT * _TURN_S} s: {name}")
            host.use(arm)
            pages = {guest: _rows(turn) for turn, guest in enumerate(host.loads)}
            host.settle(dict.fromkeys(pages, (_IDLE_MB * PAGES_PER_MB,)), _TURN_S)
            with host.metered() as measures:
                replays = [*host.replay(pages, _TURN_S).values()]
            return Result(name, host.budget_mb, measures["held_mb"], floor_mb, replays)

        host.grow_to(_STATIC_COUNT, progress)
        static = play("static", dense.STOCK[-1], RAM_MB)
        host.grow_to(_COUNT, progress)
        memlego = play("MemLego", dense.MEMLEGO, dense.FLOOR_MB)
        return [static, play("stock", dense.STOCK[0], 0), memlego]


def _rows(turn: int) -> list[int]:
    return [(_BUSY_MB if row == turn else _IDLE_MB) * PAGES_PER_MB for row in range(_COUNT)]
