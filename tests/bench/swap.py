# SPDX-License-Identifier: Apache-2.0
"""330 MiB of work in a 256 MiB guest, with 256 MiB more spent in each of several ways.

Every arm has a sandbox of its own. All are up at once and idle but for their turns.
The disk baselines run in four tunings each, and the best of the four counts.
"""

from memlego_plugin.sandbox.load import start_redis
from tests.bench import turns
from tests.bench.results import Results
from tests.bench.turns import Setup, disks

RAM_MB = 256
POOL_MB = 256
WORK_MB = 330
BUDGET_MB = RAM_MB + POOL_MB + 80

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


BASELINES = {
    "disk": disks("disk", f"ram_mb={RAM_MB},swap_disk_mb=1024"),
    "ramdisk": disks("ramdisk", f"ram_mb={RAM_MB},swap_disk_mb={POOL_MB},swap_disk_in_ram=yes"),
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
    with turns.running(SETUPS, BUDGET_MB, scratch, accel, kernel) as sandboxes:
        warm_up = [f"resize {WORK_MB}", "touch 4"]
        turns.measure(results, sandboxes, "pages", warm_up, "touch", ["verify", "resize 0"])
        for setup, sandbox in sandboxes.items():
            start_redis(sandbox, "g", setup.prelude)
        warm_up = [f"redis-resize {WORK_MB}", "redis-get 4"]
        turns.measure(results, sandboxes, "redis", warm_up, "redis-get")

    targets = {"vs_disk": 5, "vs_ramdisk": 4}
    for work, prefix in (("pages", ""), ("redis", "redis_")):
        for name, setups in BASELINES.items():
            figure = f"{prefix}vs_{name}"
            results.compare(figure, work, POOL.name, turns.arms(setups), targets.get(figure))
    return results
