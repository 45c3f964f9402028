# SPDX-License-Identifier: Apache-2.0
"""Giving a QEMU more of the CPUs for a moment, in a way that a later agent can undo."""

import re
from contextlib import suppress
from pathlib import Path

from memlego_plugin.host import cgroups

_FACTOR = 3
_NICENESS = -5  # which the scheduler weighs three times as much, too
_MOST_WEIGHT = {"cpu.weight": 10_000, "cpu.shares": 262_144}
_DOMAIN_GROUP = re.compile(rf"/(.*/)?({cgroups.DOMAIN})(?=/|$)")


class Priority:
    """That of a QEMU's cgroup, or else of its session. Threads compete only inside those."""

    def __init__(self, pid: int, record: Path, root: Path = Path("/")) -> None:
        """`record` is a file for what is to be put back. Losing it with the host is harmless."""
        self._record = record
        self._knob = _cgroup_knob(pid, root) or root / f"proc/{pid}/autogroup"

    def raise_(self) -> None:
        with suppress(FileNotFoundError, ProcessLookupError):
            self.restore()
            usual = self._read()
            most = _MOST_WEIGHT.get(self._knob.name)
            raised = min(usual * _FACTOR, most) if most else max(usual + _NICENESS, -20)
            self._record.parent.mkdir(exist_ok=True)
            self._record.write_text(f"{usual} {raised}\n")
            self._knob.write_text(str(raised))

    def restore(self) -> None:
        with suppress(FileNotFoundError, ProcessLookupError, ValueError):
            usual, raised = map(int, self._record.read_text().split())
            # Any other value is the operator's.
            if self._read() == raised:
                self._knob.write_text(str(usual))
        self._record.unlink(missing_ok=True)

    def _read(self) -> int:
        words = self._knob.read_text().split()
        if not words:
            raise FileNotFoundError("the process has no autogroup")
        return int(words[-1])


def _cgroup_knob(pid: int, root: Path) -> Path | None:
    with suppress(OSError):
        for line in (root / f"proc/{pid}/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if group := _DOMAIN_GROUP.match(path):
                directory = root / "sys/fs/cgroup" / controllers / group[0].lstrip("/")
                for knob in (directory / name for name in _MOST_WEIGHT):
                    if knob.exists():
                        return knob
    return None
