# SPDX-License-Identifier: Apache-2.0
"""Keeping khugepaged from refilling what balloons free, for only as long as there are any."""

from contextlib import suppress
from pathlib import Path

_DIRECTORY = "sys/kernel/mm/transparent_hugepage"
_MAX_PTES_NONE = "khugepaged/max_ptes_none"
# From Linux 6.12, a max_ptes_none of 0 has the kernel split each huge page that has a page of
# zeros in it, unless shrink_underused is off. So that comes first, and is put back last.
_KNOBS = ("shrink_underused", _MAX_PTES_NONE)


class HugePages:
    def __init__(self, records: Path, root: Path = Path("/")) -> None:
        """`records` is a directory for what is to be put back, which a reboot should empty."""
        self._records = records
        self._root = root
        self._knobs = root / _DIRECTORY

    def refill_balloons(self) -> bool:
        """Whether khugepaged would put memory back behind a QEMU's ballooned pages."""
        try:
            return (
                "[never]" not in (self._knobs / "enabled").read_text()
                and int((self._knobs / _MAX_PTES_NONE).read_text()) > 0
                and "THP_enabled:\t1" in (self._root / "proc/self/status").read_text()
            )
        except OSError:
            return False

    def tune(self) -> None:
        for name in _KNOBS if self.refill_balloons() else ():
            knob = self._knobs / name
            if knob.exists() and int(usual := knob.read_text()):
                (self._records / knob.name).write_text(usual)
                knob.write_text("0")

    def restore(self) -> None:
        for knob in (self._knobs / name for name in reversed(_KNOBS)):
            record = self._records / knob.name
            with suppress(FileNotFoundError):
                usual = record.read_text()
                # Any other value is the operator's.
                if not int(knob.read_text()):
                    knob.write_text(usual)
                record.unlink()
