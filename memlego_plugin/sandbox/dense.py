# SPDX-License-Identifier: Apache-2.0
"""One emulated host of guests that keep their data, run by MemLego or as a stock host."""

import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from memlego_plugin import tools
from memlego_plugin.chunks import PAGES_PER_MB
from memlego_plugin.errors import MemLegoError
from memlego_plugin.host.cgroups import SLACK_MB
from memlego_plugin.sandbox.cache import Progress
from memlego_plugin.sandbox.layout import MACHINES_CGROUP
from memlego_plugin.sandbox.load import Load
from memlego_plugin.sandbox.meter import CgroupMeter
from memlego_plugin.sandbox.plan import KVM_OVERHEAD_MB, Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import up

RAM_MB = 256
FLOOR_MB = 64
DATA_MB = 160
"""All that a guest has room for: half of it anonymous, and half in its page cache."""

_SWAP_MB_A_GUEST = 4 * RAM_MB
_STEP_S = 900
_MOST_SETTLING_ROWS = 5
_RESET = """
umount /run/ballast 2>/dev/null || true
echo 2 >/sys/kernel/mm/ksm/run
echo 10 >/proc/sys/vm/watermark_scale_factor
echo 3 >/proc/sys/vm/page-cluster
cd /sys/kernel/mm/transparent_hugepage/khugepaged
echo 64 >max_ptes_swap
echo 4096 >pages_to_scan
echo 10000 >scan_sleep_millisecs
"""
# The nearest that the kernel's own settings come to the cold brick's prefetch.
_READ_AHEAD = """
echo 5 >/proc/sys/vm/page-cluster
cd /sys/kernel/mm/transparent_hugepage/khugepaged
echo 511 >max_ptes_swap
echo 131072 >pages_to_scan
echo 500 >scan_sleep_millisecs
"""
_WITHOUT_AGENT = """
for knob in {machine}/memory.min {machine}/*/memory.min; do echo 0 >"$knob"; done
echo {limit_mb}M >{machine}/memory.high
"""
# A cgroup's limit has no kswapd, and a real host does. So the host's spare RAM is filled, until
# kswapd wakes that much below the budget. The host's own programs keep what they have.
_BALLAST = """
echo max >/sys/fs/cgroup/system/memory.min
echo $((10000 * {ahead_mb} / 2 / $(free -m | awk '/^Mem/ {{ print $2 }}'))) \
    >/proc/sys/vm/watermark_scale_factor
free_mb=$(awk '$2 == "free" {{ n += $3 }} $1 == "low" {{ n -= $2 }} END {{ print int(n / 256) }}' \
    /proc/zoneinfo)
held_mb=$(($(cat {machine}/memory.current) >> 20))
mkdir -p /run/ballast
mount -t tmpfs -o noswap,size=100% ballast /run/ballast
fallocate -l $((free_mb + held_mb - {limit_mb} + {ahead_mb}))M /run/ballast/file
"""
# It has merged all that it can before the clock starts, and then scans at the kernel's own pace.
_KSM = """
cd /sys/kernel/mm/ksm
echo 1 >use_zero_pages
echo 20000 >pages_to_scan
echo 1 >run
until=$(($(cat full_scans) + 3))
while [ "$(cat full_scans)" -lt $until ]; do sleep 1; done
echo 100 >pages_to_scan
"""


@dataclass(frozen=True)
class Arm:
    name: str
    has_agent: bool = False
    has_daemon: bool = False
    kswapd_ahead_mb: int = 0
    tuning: str = ""
    """Shell to run on the host."""


MEMLEGO = Arm("MemLego", has_agent=True)
WITH_DAEMON = Arm("MemLego with daemons", has_agent=True, has_daemon=True)
STOCK = (
    Arm("stock with readahead", tuning=_READ_AHEAD),
    Arm("stock with readahead and kswapd", kswapd_ahead_mb=32, tuning=_READ_AHEAD),
    Arm("stock with readahead and KSM", tuning=_READ_AHEAD + _KSM),
    Arm("stock"),
)


@dataclass(frozen=True)
class Replay:
    """What one guest has made of its rows."""

    offered: int
    done: int
    waited_s: float

    @property
    def part_done(self) -> float:
        return self.done / self.offered if self.offered else 1.0


class DenseHost(ExitStack):
    """Its budget is exactly that of `static_count` guests that are not overcommitted."""

    def __init__(self, directory: Path, static_count: int, kernel: str) -> None:
        super().__init__()
        self.sandbox = Sandbox(directory)
        self.callback(self.sandbox.down)
        self.budget_mb = static_count * (RAM_MB + KVM_OVERHEAD_MB)
        self.loads: dict[str, Load] = {}
        self._swap_mb = static_count * _SWAP_MB_A_GUEST
        self._arm = MEMLEGO
        self._keys = f"ram_mb={RAM_MB},min_mb={FLOOR_MB},daemon=off,kernel={kernel}"

    def grow_to(self, count: int, progress: Progress = print) -> None:
        """Each new guest fills its memory before the next one boots."""
        if self.loads:
            self.use(MEMLEGO)
        for name in (f"g{index}" for index in range(len(self.loads), count)):
            guests = [f"{each}:{self._keys}" for each in (*self.loads, name)]
            up(
                self.sandbox,
                Plan.checked(self.budget_mb, 0, guests, self._swap_mb),
                "tcg",
                progress,
            )
            progress(f"Filling {name} with {DATA_MB} MiB")
            self.loads[name] = self.enter_context(Load(self.sandbox, name))
            self.loads[name].do(f"replay-fill {DATA_MB}")

    def shrink_to(self, count: int) -> None:
        for name in [*self.loads][count:]:
            tools.run("virsh", "--connect", self.sandbox.paths.uri, "destroy", name)
            del self.loads[name]

    def use(self, arm: Arm) -> None:
        """The daemons stay once they are started, so their arm comes last."""
        before, self._arm = self._arm, arm
        assert arm.has_daemon or not before.has_daemon
        self._run(_RESET)
        for name in self.loads if arm.has_daemon and not before.has_daemon else ():
            self.sandbox.run(name, "rm /etc/memlego-guestd.off", _STEP_S)
        if before.has_agent and not arm.has_agent:
            self._await_empty_balloons()
        agent = f"$(cat {shlex.quote(str(self.sandbox.paths.agent_pid))})"
        self._run(f"kill -{'CONT' if arm.has_agent else 'STOP'} {agent}")
        if arm.has_agent:
            self._run(f'until [ "$(cat {MACHINES_CGROUP}/memory.min)" != 0 ]; do sleep 1; done')
            return
        terms = {"machine": MACHINES_CGROUP, "limit_mb": self.budget_mb - SLACK_MB}
        self._run(_WITHOUT_AGENT.format(**terms))
        if arm.kswapd_ahead_mb:
            self._run(_BALLAST.format(ahead_mb=arm.kswapd_ahead_mb, **terms))
        self._run(arm.tuning)

    def settle(self, pages: Mapping[str, Sequence[int]], row_s: int) -> None:
        """Play the first row until it is resident, as if the guests had been at it for long."""
        for _ in range(_MOST_SETTLING_ROWS):
            replays = self.replay({name: rows[:1] for name, rows in pages.items()}, row_s)
            if all(each.done == each.offered for each in replays.values()):
                return

    def rewind(self) -> None:
        """The last replay's rows would then touch the same pages again."""
        for load in self.loads.values():
            load.do("replay-rewind")

    def replay(self, pages: Mapping[str, Sequence[int]], row_s: int) -> dict[str, Replay]:
        """`pages` has each guest's working set, row by row. All guests play theirs at once."""
        for name, rows in pages.items():
            for count in rows:
                self.loads[name].do(f"replay-row {count}")
        for name in pages:
            self.loads[name].begin(f"replay-run {row_s * 1000}")
        works = {name: self.loads[name].finish() for name in pages}
        return {
            name: Replay(work.notes["offered"][0], work.count, work.notes["waited_us"][0] / 1e6)
            for name, work in works.items()
        }

    @contextmanager
    def metered(self) -> Iterator[dict[str, int]]:
        """At its end, gives the most that the QEMUs and zswap held, and the host's counters."""
        measures: dict[str, int] = {}
        with CgroupMeter(self.sandbox) as meter:
            before = self._counters()
            yield measures
            measures |= {key: count - before[key] for key, count in self._counters().items()}
        measures["held_mb"] = meter.peak_mb

    def _run(self, script: str) -> str:
        return self.sandbox.run(None, script, _STEP_S)

    def _await_empty_balloons(self) -> None:
        deadline = time.monotonic() + _STEP_S
        while True:
            status = self.sandbox.status()
            sizes_mb = {g["current_mb"] for g in status["guests"] if g["name"] in self.loads}
            if sizes_mb == {RAM_MB} and not status["host"]["contended"]:
                return
            if time.monotonic() > deadline:
                raise MemLegoError(f"the host is still contended after {_STEP_S} s without load")
            time.sleep(2)

    def _counters(self) -> dict[str, int]:
        processor, *counters = self._run("head -1 /proc/stat; cat /proc/vmstat").splitlines()
        pages = {name: int(count) for name, count in map(str.split, counters)}
        return {
            "idle_s": sum(map(int, processor.split()[4:6])) // 100,
            "from_zswap_mb": pages["zswpin"] // PAGES_PER_MB,
            "from_disk_mb": pages["pswpin"] // PAGES_PER_MB,
            "to_zswap_mb": pages["zswpout"] // PAGES_PER_MB,
            "kswapd_mb": pages["pgsteal_kswapd"] // PAGES_PER_MB,
        }
