# SPDX-License-Identifier: Apache-2.0
"""330 MiB of work in a 256 MiB guest, with 256 MiB more spent in each of several ways.

Every arm has a sandbox of its own. All are up at once and idle but for their turns.
The disk baselines run in four tunings each, and the best of the four counts.
"""

import random
from contextlib import ExitStack
from dataclasses import dataclass

from memlego_plugin.sandbox.load import Load, start_redis
from memlego_plugin.sandbox.meter import Meter
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import up
from tests.bench.results import Results

RAM_MB = 256
POOL_MB = 256
WORK_MB = 330
BUDGET_MB = RAM_MB + POOL_MB + 80
ROUNDS = 7
TURN_S = 2

# The kernel lays swap out differently on what it takes for an SSD.
_DISK = """
swapoff /dev/vdb
echo none >/sys/block/vdb/queue/scheduler
echo {rotational} >/sys/block/vdb/queue/rotational
swapon /dev/vdb
"""
# The work is confined to what it would have in the small guest; the rest is zram's.
_ZRAM = f"""
modprobe zram
echo 1G >/sys/block/zram0/disksize
echo {POOL_MB}M >/sys/block/zram0/mem_limit
mkswap /dev/zram0
swapon /dev/zram0
mount -t cgroup2 cgroup /sys/fs/cgroup
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/work
awk '/MemAvailable/ {{ print $2 - {POOL_MB} * 1024 "K" }}' /proc/meminfo \
    >/sys/fs/cgroup/work/memory.max
"""


@dataclass(frozen=True)
class Setup:
    name: str
    guest: str
    pool_mb: int = 0
    script: str = ""
    prelude: str = ""
    page_clusters: tuple[int, ...] = (0,)
    """Swap readahead settings to try."""

    def arm(self, page_cluster):
        return self.name + f", readahead {1 << page_cluster}" * (len(self.page_clusters) > 1)


def _disks(name, keys):
    return [
        Setup(
            f"{name} as {kind}",
            f"ram_mb={RAM_MB},{keys}",
            script=_DISK.format(rotational=rotational),
            page_clusters=(0, 3),
        )
        for rotational, kind in enumerate(("SSD", "HDD"))
    ]


BASELINES = {
    "disk": _disks("disk", "swap_disk_mb=1024"),
    "ramdisk": _disks("ramdisk", f"swap_disk_mb={POOL_MB},swap_disk_in_ram=yes"),
    "zram": [
        Setup(
            "zram",
            f"ram_mb={RAM_MB + POOL_MB}",
            script=_ZRAM,
            prelude="echo $$ >/sys/fs/cgroup/work/cgroup.procs\n",
        )
    ],
    "ram": [Setup("plain RAM", f"ram_mb={RAM_MB + POOL_MB}")],
}
POOL = Setup(
    "pool", f"ram_mb={RAM_MB},min_mb={RAM_MB},swap_mb={POOL_MB},swap_disk_mb=1024", POOL_MB
)
SETUPS = [POOL, *(setup for setups in BASELINES.values() for setup in setups)]


def run(scratch, accel, kernel):
    results = Results(BUDGET_MB)
    with ExitStack() as stack:
        sandboxes = {}
        for index, setup in enumerate(SETUPS):
            sandbox = sandboxes[setup] = Sandbox(scratch / str(index))
            stack.callback(sandbox.down)
            guest = f"g:{setup.guest},kernel={kernel}"
            up(sandbox, Plan.checked(BUDGET_MB, setup.pool_mb, [guest]), accel)
            sandbox.run("g", setup.script)
        _measure(results, sandboxes, "pages", [f"resize {WORK_MB}", "touch 4"], f"touch {TURN_S}")
        for setup, sandbox in sandboxes.items():
            start_redis(sandbox, "g", setup.prelude)
        warm_up = [f"redis-resize {WORK_MB}", "redis-get 4"]
        _measure(results, sandboxes, "redis", warm_up, f"redis-get {TURN_S}")

    targets = {"vs_disk": 5, "vs_ramdisk": 4}
    for work, prefix in (("pages", ""), ("redis", "redis_")):
        for name, setups in BASELINES.items():
            arms = [setup.arm(cluster) for setup in setups for cluster in setup.page_clusters]
            figure = f"{prefix}vs_{name}"
            results.compare(figure, work, POOL.name, arms, targets.get(figure))
    return results


def _measure(results, sandboxes, work, warm_up, turn):
    with ExitStack() as stack:
        loads = {s: stack.enter_context(Load(box, "g", s.prelude)) for s, box in sandboxes.items()}
        for load in loads.values():
            for command in warm_up:
                load.do(command)
        turns = [(setup, cluster) for setup in SETUPS for cluster in setup.page_clusters]
        dice = random.Random(0)
        tuned = {}
        for _ in range(ROUNDS):
            dice.shuffle(turns)
            for setup, cluster in turns:
                if tuned.get(setup) != cluster:
                    tuned[setup] = cluster
                    sandboxes[setup].run("g", f"echo {cluster} >/proc/sys/vm/page-cluster")
                    # That login pushed pages out; let the work have them back first.
                    loads[setup].do(f"{turn.split()[0]} 1")
                with Meter(sandboxes[setup]) as meter:
                    done = loads[setup].do(turn)
                results.add(work, setup.arm(cluster), done.per_second, meter.peak_mb)
        loads[POOL].do("verify")
        for load in loads.values():
            load.do("resize 0")
