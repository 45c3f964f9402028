# SPDX-License-Identifier: Apache-2.0
"""What the cold brick needs of the host's kernel, zswap and swap devices."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from memlego_plugin.doctor.findings import Finding, Level, from_error, ok, warning
from memlego_plugin.host import lru_gen

_ZSWAP = "sys/module/zswap/parameters"
_LRU = "sys/kernel/mm/lru_gen/enabled"
_SEES_KVM = 6, 12
_NO_AGES = "so the agent finds what a guest uses only by taking some of it"


def check(obstacle: str | None, root: Path = Path("/")) -> Iterator[Finding]:
    """`obstacle` is the agent's reason for having no cold brick."""
    if obstacle:
        yield from_error("cold", f"guests' sizes must fit the budget, as {obstacle}", Level.WARNING)
        return
    findings = [*_kernel(root), *_zswap(root), *_devices(root)]
    yield from findings or [ok("cold", "the kernel, zswap and the swap devices suit it")]


def _read(path: Path) -> str | None:
    return path.read_text().strip() if path.exists() else None


def _kernel(root: Path) -> Iterator[Finding]:
    release = (root / "proc/sys/kernel/osrelease").read_text().strip()
    has_generations = int(_read(root / _LRU) or "0", 0) & 1
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < _SEES_KVM:
        text = f"Linux {release} is poor at telling which of a guest's pages are cold"
        yield warning("cold", text, "upgrade to 6.12 or later")
    elif not has_generations and (root / _LRU).exists():
        text = f"the multi-generational LRU is off, {_NO_AGES}"
        yield warning("cold", text, f"echo y >/{_LRU}, at each boot")
    elif "[none]" not in (_read(root / "sys/kernel/security/lockdown") or "[none]"):
        text = f"the kernel is locked down, {_NO_AGES}"
        yield warning("cold", text, "turn lockdown off, which Secure Boot may have turned on")
    elif has_generations and _is_missing(root / lru_gen.FILE.relative_to("/")):
        yield warning("cold", f"{lru_gen.FILE} is missing, {_NO_AGES}", "mount debugfs")


def _is_missing(path: Path) -> bool:
    """Only root can tell."""
    try:
        return not path.exists()
    except PermissionError:
        return False


def _zswap(root: Path) -> Iterator[Finding]:
    for name, good, text in (
        ("enabled", ("Y",), "zswap is off, so each cold page is written to the disk and read back"),
        (
            "compressor",
            ("lz4", "zstd"),
            "zswap's compressor is neither the fastest nor the tightest",
        ),
        ("zpool", ("zsmalloc",), "zswap's allocator wastes memory"),
        ("shrinker_enabled", ("Y",), "zswap keeps its coldest pages in RAM until it is full"),
    ):
        # A kernel that lacks one of the other settings offers no choice.
        if (value := _read(root / _ZSWAP / name)) not in good and (value or name == "enabled"):
            yield warning("cold", text, f"add zswap.{name}={good[0]} to the kernel's command line")


def _devices(root: Path) -> Iterator[Finding]:
    for line in (root / "proc/swaps").read_text().splitlines()[1:]:
        name, kind = line.split()[:2]
        if name.startswith("/dev/zram"):
            text = f"{name} keeps what is swapped in RAM, outside the budget"
            yield warning("cold", text, "swap to an SSD, with zswap in front of it")
        elif _is_rotational(root, root / name.lstrip("/"), kind == "file"):
            text = f"{name} is on a spinning disk, which takes milliseconds for each page"
            yield warning("cold", text, "swap to an SSD")


def _is_rotational(root: Path, path: Path, is_file: bool) -> bool:
    try:
        number = path.stat().st_dev if is_file else path.stat().st_rdev
    except OSError:
        return False
    device = (root / f"sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    # A partition has its disk's queue. A virtual disk says that it spins, whatever is behind it.
    queues = (_read(each / "queue/rotational") for each in (device, device.parent))
    return "1" in queues and "/virtio" not in str(device)
