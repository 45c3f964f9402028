# SPDX-License-Identifier: Apache-2.0
"""What the host's kernel says, which no guest can colour."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROC = Path("/proc")
_SIZE = re.compile(rb"^([\w()]+):\s+([0-9]+) kB$", re.MULTILINE)
_MAPPING = re.compile(rb"^Size:(.*?)^VmFlags:([^\n]*)", re.MULTILINE | re.DOTALL)
_PRIVATE = (b"Anonymous", b"Swap")


def _sizes_kb(path: Path) -> dict[str, int]:
    return {name.decode(): int(size) for name, size in _SIZE.findall(path.read_bytes())}


def meminfo_kb() -> dict[str, int]:
    return _sizes_kb(_PROC / "meminfo")


def ram_mb() -> int:
    return meminfo_kb()["MemTotal"] >> 10


def swap_mb() -> int:
    return meminfo_kb()["SwapTotal"] >> 10


def hugetlb_mb() -> int:
    return meminfo_kb().get("Hugetlb", 0) >> 10


def pids() -> Iterator[int]:
    return (int(entry.name) for entry in _PROC.iterdir() if entry.name.isdigit())


def start_time(pid: int) -> int | None:
    """In clock ticks since boot. None if the process is gone."""
    try:
        return int((_PROC / str(pid) / "stat").read_bytes().rpartition(b")")[2].split()[19])
    except (OSError, IndexError):
        return None


class _Census:
    """One look at all processes finds every guest's QEMU, for all who were waiting for it."""

    def __init__(self) -> None:
        self.pids: dict[str, int] = {}
        self._begun = 0
        self._turn = threading.Lock()

    def renew(self) -> None:
        begun = self._begun
        with self._turn:
            if self._begun == begun:
                self._begun += 1
                newest_first = sorted(pids(), reverse=True)
                self.pids = {uuid: pid for pid in newest_first if (uuid := _uuid_of(pid))}


_census = _Census()


def find_qemu(uuid: str) -> int | None:
    if (pid := _census.pids.get(uuid)) and _uuid_of(pid) == uuid:
        return pid
    _census.renew()
    return _census.pids.get(uuid)


def _uuid_of(pid: int) -> str | None:
    try:
        words = Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return None
    return words.partition(b"\0-uuid\0")[2].partition(b"\0")[0].decode(errors="replace") or None


def resident_mb(pid: int, window_mb: int = 0) -> int:
    """Memory that only this process holds, less `window_mb` that the pool counts."""
    try:
        sizes = _sizes_kb(_PROC / str(pid) / "status")
    except OSError:
        return 0
    shared_kb = max(0, sizes.get("RssShmem", 0) - (window_mb << 10))
    return (sizes.get("RssAnon", 0) + shared_kb) >> 10


def swapped_mb(pid: int) -> int:
    try:
        return _sizes_kb(_PROC / str(pid) / "status").get("VmSwap", 0) >> 10
    except OSError:
        return 0


def own_mb(pid: int) -> int:
    """What a QEMU holds or has in swap besides its guest's memory. Slow, as it counts pages."""
    total_kb = 0
    with suppress(OSError):
        for sizes, flags in _MAPPING.findall((_PROC / str(pid) / "smaps").read_bytes()):
            # QEMU keeps the guest's memory, and nothing else, from its children.
            if b"dc" not in flags.split():
                total_kb += sum(int(kb) for name, kb in _SIZE.findall(sizes) if name in _PRIVATE)
    return total_kb >> 10


def address_of(pid: int, path: Path) -> int | None:
    """Where the process has mapped the start of the file, if it has."""
    try:
        file = path.stat()
        lines = (_PROC / str(pid) / "maps").read_bytes().splitlines()
    except OSError:
        return None
    device = f"{os.major(file.st_dev):02x}:{os.minor(file.st_dev):02x}".encode()
    for addresses, _, offset, *identity in map(bytes.split, lines):
        if identity[:2] == [device, b"%d" % file.st_ino]:
            return int(addresses.partition(b"-")[0], 16) - int(offset, 16)
    return None
