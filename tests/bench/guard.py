# SPDX-License-Identifier: Apache-2.0
"""Redis on the guarded heap: what each N costs, and how many overflows it catches at once."""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from memlego_plugin.sandbox.meter import Meter
from tests.bench import turns
from tests.bench.results import Results
from tests.guards import building

BUDGET_MB = 850
ROUNDS = 3
PLOT = Path("build/bench/guard.png")
STOCK = "jemalloc"
DIAL = {"canaries": 0} | {f"1 in {n}": n for n in (256, 64, 16, 4, 2, 1)}

# 20,000 values of 1 to 500 bytes.
_START = """
echo never >/sys/kernel/mm/transparent_hugepage/enabled; sysctl -q vm.max_map_count=1000000
{settings} redis-server --port 0 --unixsocket /run/redis.sock --save '' --daemonize yes >/dev/null
until redis-cli -s /run/redis.sock ping >/dev/null 2>&1; do sleep 0.1; done
redis-cli -s /run/redis.sock eval "for n = 0, 19999 do redis.call('set',
    string.format('key:%012d', n), string.rep('v', math.random(500))) end" 0 >/dev/null
"""
_MEASURE = """
awk '/^Vm(RSS|PTE)/ { kb += $2 } END { print kb }' /proc/$(pidof redis-server)/status
redis-benchmark -s /run/redis.sock -t get,set -d 250 -r 20000 -n 20000 -P 16 -c 4 --csv |
    awk -F '"' '/[GS]ET/ { seconds += 1 / $4 } END { print 2 / seconds }'
"""
_OVERFLOW = """
rm -f /run/trials; redis=$(pidof redis-server); kill -USR2 $redis
until [ -e /run/trials ]; do kill -0 $redis; sleep 0.5; done; cat /run/trials
[ "$(redis-cli -s /run/redis.sock dbsize)" = 20000 ]
"""
_STOP = """
redis-cli -s /run/redis.sock shutdown nosave
while pidof redis-server >/dev/null; do sleep 0.1; done
"""


def run(scratch, accel, kernel):
    results, setup = Results(BUDGET_MB), turns.Setup("guard", "ram_mb=768")
    source = Path(__file__).with_name("guard_shim.c")
    shim = building.cc(scratch / "shim.so", "-shared", "-fPIC", "-fno-builtin", source)
    with turns.running([setup], BUDGET_MB, scratch, accel, kernel) as sandboxes:
        sandbox = sandboxes[setup]
        sandbox.push("g", shim, "/usr/lib")

        def on_redis(arm, script, *preloads):
            preloads += ("libmemlego-guard.so",) * (arm != STOCK)
            settings = f"MEMLEGO_GUARD={DIAL.get(arm, '')} LD_PRELOAD={':'.join(preloads)}"
            with Meter(sandbox, period_s=1) as meter:
                printed = sandbox.run("g", _START.format(settings=settings) + script + _STOP, 500)
            return meter.peak_mb, *map(float, printed.split())

        for arm in turns.shuffled([STOCK, *DIAL], ROUNDS):
            held_mb, kb, per_second = on_redis(arm, _MEASURE)
            results.add("redis", arm, per_second, held_mb, memory_mb=round(kb / 1024, 1))
            held_mb, *counts = on_redis(arm, _OVERFLOW, shim.name)
            for work, (at_once, later, never) in (("1 byte", counts[:3]), ("16 bytes", counts[3:])):
                trials = at_once + later + never
                shares = {"at_once": at_once / trials, "caught": (at_once + later) / trials}
                results.record(work, arm, held_mb, trials=trials, **shares)

    def middle(work, arm, measure):
        return median(results.values(work, arm, measure))

    for arm, n in DIAL.items():
        memory = middle("redis", arm, "memory_mb") / middle("redis", STOCK, "memory_mb")
        results.figure(f"memory_{n}", memory, [arm, STOCK])
        results.compare(f"speed_{n}", "redis", arm, [STOCK])
        results.figure(f"at_once_{n}", middle("16 bytes", arm, "at_once"), [arm])
    plot(middle)
    return results


def plot(middle):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    memory = [middle("redis", arm, "memory_mb") for arm in DIAL]
    for work in ("16 bytes", "1 byte"):
        caught = [100 * middle(work, arm, "at_once") for arm in DIAL]
        axes.plot(memory, caught, "o-", label=f"overflows of {work}")
    for arm, mb in list(zip(DIAL, memory, strict=True))[3:]:
        spot = mb, 100 * middle("16 bytes", arm, "at_once")
        axes.annotate(arm, spot, xytext=(-6, 4), textcoords="offset points", ha="right")
    axes.axvline(middle("redis", STOCK, "memory_mb"), color="grey", ls=":", label=f"on {STOCK}")
    axes.set(xlabel="Redis's memory, MiB", ylabel="caught at once, %", xlim=(0, None))
    axes.legend()
    PLOT.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(PLOT, dpi=100)
