# SPDX-License-Identifier: Apache-2.0
"""One emulated host of guests that keep their data, run by MemLego or as a stock host."""

import shlex
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from memlego_plugin import tools
from memlego_plugin.sandbox.layout import MACHINES_CGROUP
from memlego_plugin.sandbox.load import Load
from memlego_plugin.sandbox.meter import CgroupMeter
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import up
from tests.bench import hands

RAM_MB = 256
FLOOR_MB = 64
DATA_MB = 160
"""All that a guest has room for: half of it anonymous, and half in its page cache."""
STATIC_COUNT = 3
BUDGET_MB = STATIC_COUNT * (RAM_MB + Plan(0, 0, (), host_swap_mb=1).overhead_mb)
SWAP_MB = 3072

# What the agent sets: the kernel lets a group pass its limit by a little.
_LIMIT_MB = BUDGET_MB - 8
_STEP_S = 900
_RESET = """
umount /run/ballast 2>/dev/null || true
echo 2 >/sys/kernel/mm/ksm/run
echo 10 >/proc/sys/vm/watermark_scale_factor
"""
_WITHOUT_AGENT = f"""
for knob in {MACHINES_CGROUP}/memory.min {MACHINES_CGROUP}/*/memory.min; do echo 0 >"$knob"; done
echo {_LIMIT_MB}M >{MACHINES_CGROUP}/memory.high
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
    ksm: bool = False


MEMLEGO = Arm("MemLego", has_agent=True)
WITH_DAEMON = Arm("MemLego with daemons", has_agent=True, has_daemon=True)
STOCK = (
    Arm("stock", kswapd_ahead_mb=32),
    Arm("stock with KSM", kswapd_ahead_mb=32, ksm=True),
    Arm("stock with a cgroup limit"),
)


class DenseHost(ExitStack):
    def __init__(self, directory, kernel):
        super().__init__()
        self.sandbox = Sandbox(directory)
        self.callback(self.sandbox.down)
        self.loads = {}
        self.arm = MEMLEGO
        self._keys = f"ram_mb={RAM_MB},min_mb={FLOOR_MB},daemon=off,kernel={kernel}"

    def grow_to(self, count):
        """Each new guest fills its memory before the next one boots."""
        if self.loads:
            self.use(MEMLEGO)
        for name in (f"g{index}" for index in range(len(self.loads), count)):
            guests = [f"{each}:{self._keys}" for each in (*self.loads, name)]
            up(self.sandbox, Plan.checked(BUDGET_MB, 0, guests, SWAP_MB))
            self.loads[name] = self.enter_context(Load(self.sandbox, name))
            self.loads[name].do(f"replay-fill {DATA_MB}")

    def use(self, arm):
        """Once the daemons have dropped the guests' caches, no other arm can follow."""
        before, self.arm = self.arm, arm
        assert arm.has_daemon or not before.has_daemon
        self.run(_RESET)
        for name in self.loads if arm.has_daemon and not before.has_daemon else ():
            self.sandbox.run(name, "rm /etc/memlego-guestd.off", _STEP_S)
        if before.has_agent and not arm.has_agent:
            hands.until(self._has_no_balloons, pause_s=2)
        agent = f"$(cat {shlex.quote(str(self.sandbox.paths.agent_pid))})"
        self.run(f"kill -{'CONT' if arm.has_agent else 'STOP'} {agent}")
        if arm.has_agent:
            self.run(f'until [ "$(cat {MACHINES_CGROUP}/memory.min)" != 0 ]; do sleep 1; done')
            return
        self.run(_WITHOUT_AGENT)
        if arm.kswapd_ahead_mb:
            sizes = {"ahead_mb": arm.kswapd_ahead_mb, "limit_mb": _LIMIT_MB}
            self.run(_BALLAST.format(machine=MACHINES_CGROUP, **sizes))
        if arm.ksm:
            self.run(_KSM)

    def _has_no_balloons(self):
        status = self.sandbox.status()
        sizes_mb = {guest["current_mb"] for guest in status["guests"]}
        return sizes_mb == {RAM_MB} and not status["host"]["contended"]

    def shrink_to(self, count):
        for name in [*self.loads][count:]:
            tools.run("virsh", "--connect", self.sandbox.paths.uri, "destroy", name)
            del self.loads[name]

    def run(self, script):
        return self.sandbox.run(None, script, _STEP_S)

    def replay(self, pages, row_s):
        """`pages` has each guest's working set, row by row. Returns each one's work."""
        for name, rows in pages.items():
            for count in rows:
                self.loads[name].do(f"replay-row {count}")
        for name in pages:
            self.loads[name].begin(f"replay-run {row_s * 1000}")
        return {name: self.loads[name].finish() for name in pages}

    @contextmanager
    def metered(self):
        """At its end, gives the most that the QEMUs and zswap held, and the host's counters."""
        measures = {}
        with CgroupMeter(self.sandbox) as meter:
            before = self._counters()
            yield measures
            measures |= {key: count - before[key] for key, count in self._counters().items()}
        measures["held_mb"] = meter.peak_mb

    def _counters(self):
        processor, *counters = self.run("head -1 /proc/stat; cat /proc/vmstat").splitlines()
        pages = {name: int(count) for name, count in map(str.split, counters)}
        return {
            "idle_s": sum(map(int, processor.split()[4:6])) // 100,
            "from_zswap_mb": pages["zswpin"] >> 8,
            "from_disk_mb": pages["pswpin"] >> 8,
            "to_zswap_mb": pages["zswpout"] >> 8,
            "direct_reclaim_mb": pages["pgsteal_direct"] >> 8,
            "kswapd_mb": pages["pgsteal_kswapd"] >> 8,
        }
