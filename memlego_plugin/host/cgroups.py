# SPDX-License-Identifier: Apache-2.0
"""The memory cgroups (version 2) that libvirt puts each QEMU in."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from memlego_plugin import linux

ROOT = Path("/sys/fs/cgroup")
LIMIT = "memory.high"
"""The soft one: the kernel reclaims and then throttles, but kills nothing."""
PROTECTION = "memory.min"
PAGES_PER_MB = (1 << 20) // os.sysconf("SC_PAGE_SIZE")
SLACK_MB = 8
"""The kernel charges in batches, and so lets a group pass its limit by a little."""
PAGE_TABLES_ONE_IN = 256
"""The page tables of QEMU and of KVM count in its cgroup."""

# The group that libvirt makes for one domain, with systemd and without.
DOMAIN = r"machine-qemu[^/]*\.scope|[^/]*\.libvirt-qemu"
# Under systemd, libvirt nests a group of its own in the scope.
_PATH = re.compile(rf"^0::/(machine(\.slice)?/(.*/)?({DOMAIN})(/libvirt)?)(/|$)", re.MULTILINE)
_STATS = re.compile(
    rb"^((?:in)?active_file|(?:sec_)?pagetables|zswap|swapcached|workingset_refault_anon"
    rb"|pgmajfault) (\d+)$",
    re.MULTILINE,
)
_MOST_BYTES = 1 << 14
_NUMBER_BYTES = 32


@dataclass(frozen=True)
class Usage:
    charged_mb: int
    held_mb: int
    """All of that but page cache, which the kernel can just drop."""
    compressed_mb: int
    """The part of that which is zswap's."""
    page_tables_mb: int
    paged_mb: int
    """What is in zswap or in swap, at its full size."""
    refaulted_mb: float
    faults: int
    """Those that had to read. What is read ahead, by the kernel or the agent, adds none."""
    stalled_s: float


def lack() -> str | None:
    """Why the kernel cannot be told to reclaim from a group."""
    if (ROOT / "memory.reclaim").exists():
        return None
    with suppress(OSError):
        if "memory" in (ROOT / "cgroup.controllers").read_text().split():
            return "the host's kernel is older than 5.19: upgrade it"
    return "the host has no cgroup v2 memory controller: boot it with cgroup_no_v1=all"


def of_qemu(pid: int) -> Path | None:
    """None unless it has a group of its own, below the one that is for all machines."""
    with suppress(OSError):
        if found := _PATH.search(Path(f"/proc/{pid}/cgroup").read_text()):
            return group if ((group := ROOT / found[1]) / LIMIT).exists() else None
    return None


def lineage(group: Path) -> list[Path]:
    """From the group up to the one that is for all machines."""
    return [group, *group.parents][: len(group.relative_to(ROOT).parts)]


def top_of(group: Path) -> Path:
    return ROOT / group.parts[len(ROOT.parts)]


def charged_bytes(group: Path) -> int:
    """With its page cache. This is far cheaper than `usage`."""
    return int(_read(group, "memory.current"))


@contextmanager
def charges(groups: Collection[Path]) -> Iterator[Callable[[], int]]:
    """Gives a function for their sum in bytes, which is cheap enough to be called often."""
    with ExitStack() as stack:
        fds = [stack.enter_context((g / "memory.current").open("rb", 0)).fileno() for g in groups]
        yield lambda: sum(int(os.pread(fd, _NUMBER_BYTES, 0)) for fd in fds)


def faults(group: Path) -> int:
    """As in `usage`, but cheaper."""
    return int(_read(group, "memory.stat").partition(b"\npgmajfault ")[2].split(None, 1)[0])


def usage(group: Path) -> Usage:
    stats = {key: int(value) for key, value in _STATS.findall(_read(group, "memory.stat"))}
    swap_bytes = stalled_us = 0
    # A kernel can be built or booted without either of these.
    with suppress(OSError):
        swap_bytes = int(_read(group, "memory.swap.current"))
        stalled_us = int(_read(group, "memory.pressure").split(b"total=")[1].split()[0])
    charged_mb = charged_bytes(group) >> 20
    return Usage(
        charged_mb=charged_mb,
        held_mb=max(0, charged_mb - (stats[b"active_file"] + stats[b"inactive_file"] >> 20)),
        compressed_mb=stats.get(b"zswap", 0) >> 20,
        page_tables_mb=stats.get(b"pagetables", 0) + stats.get(b"sec_pagetables", 0) >> 20,
        paged_mb=max(0, swap_bytes - stats.get(b"swapcached", 0)) >> 20,
        refaulted_mb=stats[b"workingset_refault_anon"] / PAGES_PER_MB,
        faults=stats[b"pgmajfault"],
        stalled_s=stalled_us / 1e6,
    )


def _read(group: Path, name: str) -> bytes:
    """This is done for every guest again and again, and pathlib would take most of the time."""
    fd = os.open(f"{group}/{name}", os.O_RDONLY | os.O_CLOEXEC)
    try:
        return os.read(fd, _MOST_BYTES)
    finally:
        os.close(fd)


def foreign_mb(top: Path, groups: Collection[Path]) -> int:
    """What containers and the like hold beside the domains' `groups`."""
    ours, total_mb = {lineage(group)[-2] for group in groups}, 0
    for child in top.iterdir():
        if child not in ours and child.is_dir() and not re.fullmatch(DOMAIN, child.name):
            with suppress(OSError):
                total_mb += usage(child).held_mb
    return total_mb


def reclaim(group: Path, size_mb: int) -> bool:
    """Blocks while the kernel pages that much out. Returns whether it found as much."""
    try:
        (group / "memory.reclaim").write_text(f"{size_mb}M")
    except BlockingIOError:
        return False
    return True


class Overrides:
    """Limits and protections that outlive the agent, and that a later agent can take back.

    Where the operator has set a lower limit or a higher protection, that stays in force.
    """

    def __init__(self, record: Path) -> None:
        """`record` is a file for what is to be put back, which a reboot should delete."""
        self._record = record
        self._usual: dict[str, str] = json.loads(record.read_text()) if record.exists() else {}

    def apply(self, sizes_mb: Mapping[Path, int]) -> None:
        """In their order. Each is checked again, as systemd resets them when it reloads."""
        usual = {name: text for name, text in self._usual.items() if Path(name).exists()}
        for knob in sizes_mb:
            if str(knob) not in usual:
                with suppress(FileNotFoundError):
                    usual[str(knob)] = knob.read_text().strip()
        self._keep(usual)
        for knob, size_mb in sizes_mb.items():
            with suppress(FileNotFoundError, KeyError):
                pick = min if knob.name == LIMIT else max
                wanted = pick(usual[str(knob)], str(size_mb << 20), key=_bytes)
                if knob.read_text().strip() != wanted:
                    knob.write_text(wanted)

    def lift(self) -> None:
        # The limit goes first, so that it never presses on a guest that has no protection.
        for name in sorted(self._usual, key=lambda name: not name.endswith(LIMIT)):
            with suppress(FileNotFoundError):
                Path(name).write_text(self._usual[name])
        self._keep({})

    def _keep(self, usual: dict[str, str]) -> None:
        if usual != self._usual:
            linux.write_durably(self._record, json.dumps(usual))
            self._usual = usual


def _bytes(text: str) -> float:
    return float("inf") if text == "max" else int(text)
