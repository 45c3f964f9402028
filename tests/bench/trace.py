# SPDX-License-Identifier: Apache-2.0
"""Working sets over time: a real trace in the Grid Workloads Archive's format, or a stand-in."""

import csv
import math
import random
from dataclasses import dataclass
from pathlib import Path

from memlego_plugin.errors import InvalidError

ROW_S = 300
_SIZE, _USE = "memory capacity provisioned [kb]", "memory usage [kb]"

# The stand-in has the shape of a week of GWA-T-12 (Bitbrains IT Services Inc.).
_MACHINES, _ROWS = 250, 2016
_SIZES_MB = {512: 48, 1024: 21, 2048: 37, 4096: 47, 8192: 28, 16384: 41, 32768: 20, 131072: 4}
_USUAL_LOG = -3.25, 1.2
_MOST_USUAL = 0.5
_SPIKE_LOG = -1.6, 0.7
_SPIKES_A_ROW = 0.025
_SPIKE_ENDS_A_ROW = 0.3


@dataclass(frozen=True)
class Machine:
    ram_mb: int
    active: tuple[float, ...]
    """For each row, the part of its RAM that it has used. It keeps the rest, cold."""


def load(directory: Path | None) -> list[Machine]:
    """The stand-in, if there is no directory."""
    if directory is None:
        return stand_in()
    files = sorted(file for file in directory.rglob("*") if file.suffix.lower() == ".csv")
    machines = [machine for file in files if (machine := _read(file))]
    if not machines:
        raise InvalidError(
            f"--trace {str(directory)!r} has no machine with any memory: "
            "name a folder with one unpacked .csv file for each machine"
        )
    return machines


def stand_in(seed: int = 0) -> list[Machine]:
    dice, machines = random.Random(seed), []
    for ram_mb in dice.choices([*_SIZES_MB], [*_SIZES_MB.values()], k=_MACHINES):
        usual = min(dice.lognormvariate(*_USUAL_LOG), _MOST_USUAL)
        highest, spike, active = dice.lognormvariate(*_SPIKE_LOG), 0.0, []
        for _ in range(_ROWS):
            if dice.random() < (_SPIKE_ENDS_A_ROW if spike else _SPIKES_A_ROW):
                spike = 0.0 if spike else highest * dice.uniform(0.2, 1)
            active.append(min(1.0, max(0.0, dice.gauss(usual, 0.01 + usual / 10)) + spike))
        machines.append(Machine(ram_mb, tuple(active)))
    return machines


def _read(file: Path) -> Machine | None:
    """A machine has its largest size throughout. With a size of zero it is idle."""
    with file.open(encoding="utf-8-sig", newline="") as text:
        rows = csv.reader(text, delimiter=";")
        try:
            header = [name.strip().lower() for name in next(rows, [_SIZE, _USE])]
            size, use = header.index(_SIZE), header.index(_USE)
            pairs = [(_kb(row[size]), _kb(row[use])) for row in rows if "".join(row).strip()]
        except (ValueError, IndexError, csv.Error) as error:
            raise InvalidError(
                f"{str(file)!r}, line {rows.line_num}: {error}: give the columns {_SIZE!r} and "
                f"{_USE!r} as numbers, in UTF-8 with semicolons between the fields"
            ) from None
    if not (ram_mb := round(max((size for size, _ in pairs), default=0) / 1024)):
        return None
    return Machine(ram_mb, tuple(min(use / size, 1.0) if size else 0.0 for size, use in pairs))


def _kb(text: str) -> float:
    if not 0 <= (size_kb := float(text)) < math.inf:
        raise ValueError(f"{text.strip()!r} is not a size")
    return size_kb
