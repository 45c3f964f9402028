# SPDX-License-Identifier: Apache-2.0
"""330 MiB of work in a 256 MiB guest, with 256 MiB more spent in each of several ways.

Every arm has a sandbox of its own. All are up at once and idle but for their turns.
The disk baselines run in four tunings each, and the best of the four counts.
"""

from contextlib import ExitStack
from dataclasses import replace
from operator import sub
from statistics import median

from memlego_plugin.sandbox.load import Load, start_redis
from memlego_plugin.sandbox.meter import Meter
from tests.bench import grants, hands, slow_disk, turns
from tests.bench.results import Results
from tests.bench.turns import Setup, disks

RAM_MB = 256
POOL_MB = 256
WORK_MB = 330
BUDGET_MB = RAM_MB + POOL_MB + 80

_CGROUPS = """
mount -t cgroup2 cgroup /sys/fs/cgroup
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
"""
# The work is confined to what it would have in the small guest; the rest is zram's.
_ZRAM = f"""
modprobe zram
echo 1G >/sys/block/zram0/disksize
echo {POOL_MB}M >/sys/block/zram0/mem_limit
mkswap /dev/zram0
swapon /dev/zram0
{_CGROUPS}
mkdir /sys/fs/cgroup/work
awk '/MemAvailable/ {{ print $2 - {POOL_MB} * 1024 "K" }}' /proc/meminfo \
    >/sys/fs/cgroup/work/memory.max
"""
# A process that reaches a limit of its own reclaims only its own pages.
_OWN_LIMIT = """
cd /sys/fs/cgroup
mkdir $$
echo 80M >$$/memory.max
echo $$ >$$/cgroup.procs
"""
_FLUSHES_AND_PAGES = """
awk '$1 == "TLB:" { print $2 + $3 }' /proc/interrupts
awk '$1 == "pswpout" { print $2 }' /proc/vmstat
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
# The pool has one chunk, and the disk is the one that the baselines have, with no scheduler either.
FULL_POOL = Setup(
    "full pool",
    f"ram_mb={RAM_MB},min_mb={RAM_MB},swap_mb=16,swap_disk_mb=16",
    2,
    f"swapoff -a; echo none >/sys/block/{slow_disk.NAME}/queue/scheduler; "
    f"swapon /dev/{slow_disk.NAME}",
    has_slow_disk=True,
)
SLOW_DISKS = disks("slow disk", f"ram_mb={RAM_MB},swap_disk_mb=16", is_slow=True)


def _against_baselines(results, scratch, accel, kernel):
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


def _on_two_vcpus(results, scratch, accel, kernel):
    """Two processes, each with half of the work.

    Before it writes out a page of a process that runs on the other vCPU, Linux flushes that
    vCPU's TLB. zram shows what that costs any swap device, and own limits avoid it.
    """
    limited = replace(POOL, name="pool, own limits", script=_CGROUPS, prelude=_OWN_LIMIT)
    ones, work = [POOL, *BASELINES["zram"], limited], "two processes"
    twos = [replace(s, name=f"{s.name}, two vCPUs", guest=f"{s.guest},vcpus=2") for s in ones]
    setups = ones + twos
    with turns.running(setups, BUDGET_MB, scratch, accel, kernel) as boxes, ExitStack() as stack:
        loads = {
            s: [stack.enter_context(Load(boxes[s], "g", s.prelude)) for _ in range(2)]
            for s in setups
        }

        def together(setup, command):
            for load in loads[setup]:
                load.begin(command)
            return sum(load.finish().per_second for load in loads[setup])

        def counters(setup):
            return map(int, boxes[setup].run("g", _FLUSHES_AND_PAGES).split())

        for setup in setups:
            for command in (f"resize {WORK_MB // 2}", "touch 4"):
                together(setup, command)
        for setup in turns.shuffled(setups, turns.ROUNDS):
            before = counters(setup)
            with Meter(boxes[setup], 1) as meter:
                rate = together(setup, f"touch {turns.TURN_S}")
            flushes, pages = map(sub, counters(setup), before)
            results.add(work, setup.name, rate, meter.peak_mb, flushes_a_page=flushes / pages)
        for setup in setups:
            together(setup, "verify")
    results.compare("two_vcpus_vs_one", work, twos[0].name, [ones[0].name], 1.6)
    results.compare("two_vcpus_vs_one_zram", work, twos[1].name, [ones[1].name])
    results.compare("two_vcpus_vs_one_own_limits", work, twos[2].name, [ones[2].name])


def _with_a_full_pool(results, scratch, accel, kernel):
    works, baselines = {"random": "touch", "sequential": "sweep"}, turns.arms(SLOW_DISKS)
    with turns.running([FULL_POOL, *SLOW_DISKS], BUDGET_MB, scratch, accel, kernel) as sandboxes:
        backing = "cat /sys/block/memlego-swap/backing_dev || true"
        wanted = sandboxes[FULL_POOL].run("g", f"cat /sys/block/{slow_disk.NAME}/dev")
        hands.until(lambda: sandboxes[FULL_POOL].run("g", backing) == wanted)
        for work, command in works.items():
            warm_up = [f"resize {WORK_MB}", f"{command} 4"]
            # The arms are close only in this one.
            rounds = 2 * turns.ROUNDS + 1 if work == "random" else 3
            turns.measure(results, sandboxes, work, warm_up, command, ["resize 0"], rounds)
    for work in works:
        results.compare(f"full_pool_{work}", work, FULL_POOL.name, baselines)
    worse = min(
        median(results.rates(work, FULL_POOL.name))
        / max(median(results.rates(work, arm)) for arm in baselines)
        for work in works
    )
    results.figure("full_pool_vs_disk", worse, [FULL_POOL.name, *baselines], 0.95)


def run(scratch, accel, kernel):
    results = Results(BUDGET_MB)
    grants.measure(results, scratch)
    for part in (_on_two_vcpus, _with_a_full_pool, _against_baselines):
        part(results, scratch, accel, kernel)
    return results
