# SPDX-License-Identifier: Apache-2.0
"""330 MiB of work in a 256 MiB guest that can burst, against one that has the RAM, or a disk."""

from memlego_plugin.sandbox.load import start_redis
from tests.bench import turns
from tests.bench.results import Results
from tests.bench.turns import Setup, disks

RAM_MB = 256
BURST_MB = 256
WORK_MB = 330
WORKS = ("pages", "redis", "memcached")
BUDGET_MB = RAM_MB + BURST_MB + 80

SMALL = f"ram_mb={RAM_MB},swap_disk_mb=1024"
BURST = Setup("burst", f"{SMALL},min_mb={RAM_MB},burst_mb={BURST_MB}", BURST_MB)
NATIVE = Setup("native", f"ram_mb={RAM_MB + BURST_MB}")
DISKS = disks("disk", SMALL)
_START_MEMCACHED = """
echo never >/sys/kernel/mm/transparent_hugepage/enabled
memcached -d -u root -s /run/memcached.sock -m 65536 -t 1
until [ -S /run/memcached.sock ]; do sleep 0.1; done
"""


def run(scratch, accel, kernel):
    results = Results(BUDGET_MB)
    with turns.running([BURST, NATIVE, *DISKS], BUDGET_MB, scratch, accel, kernel) as sandboxes:
        with_ram = {setup: sandboxes[setup] for setup in (BURST, NATIVE)}
        warm_up = [f"resize {WORK_MB}", "touch 4"]
        turns.measure(results, with_ram, "pages", warm_up, "touch", ["verify", "resize 0"])

        for sandbox in sandboxes.values():
            start_redis(sandbox, "g")
        warm_up = [f"redis-resize {WORK_MB}", "redis-get 4"]
        turns.measure(results, sandboxes, "redis", warm_up, "redis-get", ["redis-flush"])

        for sandbox in sandboxes.values():
            sandbox.run("g", _START_MEMCACHED)
        warm_up = [f"memcached-resize {WORK_MB}", "memcached-get 4"]
        turns.measure(results, sandboxes, "memcached", warm_up, "memcached-get")

    add_figures(results)
    return results


def add_figures(results):
    for work in WORKS:
        results.compare(f"{work}_vs_native", work, BURST.name, [NATIVE.name])
    lowest = min(results.figures[f"{work}_vs_native"] or 0 for work in WORKS)
    results.figure("vs_native", lowest, [BURST.name, NATIVE.name], at_least=0.9)
    for work, target in (("redis", 4), ("memcached", None)):
        results.compare(f"{work}_vs_disk_swap", work, BURST.name, turns.arms(DISKS), target)
