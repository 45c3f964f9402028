# SPDX-License-Identifier: Apache-2.0
"""A squeezed Redis regains its RAM, with proactive swap-in and without."""

import threading
from contextlib import ExitStack
from statistics import fmean, median

from memlego_plugin.conf.options import DEFAULT_OVERHEAD_MB
from memlego_plugin.sandbox.load import Load, start_redis
from memlego_plugin.sandbox.meter import Meter
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import up
from tests.bench import hands

RAM_MB = 640
FLOOR_MB = 192
POOL_MB = 320
DATA_MB = 380
BUDGET_MB = RAM_MB + 128 + POOL_MB + 2 * DEFAULT_OVERHEAD_MB + 16
# With no swap, the neighbour's memory is never cold.
NEIGHBOUR = "neighbour:ram_mb=576,min_mb=128,shares=1000000"
GUESTS = {"pool": f"swap_mb={POOL_MB}", "disk": "swap_mb=0"}
ROUNDS = 3
TRACE_S = 18

_SMOOTHED_TENTHS = 5
_LAST_TENTHS = 30


def measure(results, scratch, accel, kernel, rounds=ROUNDS):
    for tier, keys in GUESTS.items():
        sandbox = Sandbox(scratch / f"prefetch-{tier}")
        guest = f"g:ram_mb={RAM_MB},min_mb={FLOOR_MB},swap_disk_mb=640,{keys}"
        plan = Plan.checked(
            BUDGET_MB, POOL_MB, [f"{g},kernel={kernel}" for g in (guest, NEIGHBOUR)]
        )
        with ExitStack() as stack:
            stack.callback(sandbox.down)
            up(sandbox, plan, accel)
            start_redis(sandbox, "g")
            loads = [stack.enter_context(Load(sandbox, name)) for name in ("g", "neighbour")]
            loads[0].do(f"redis-resize {DATA_MB}")
            loads[0].do("redis-get 1")
            for _ in range(rounds):
                for arm, on in (("with", True), ("without", False)):
                    hands.restart_agent(sandbox, prefetch=on)
                    held_mb, measures = _regain(sandbox, *loads)
                    results.record(f"regain from {tier}", arm, held_mb, **measures)
        seconds = [
            median(results.values(f"regain from {tier}", a, "s")) for a in ("without", "with")
        ]
        name, target = (
            ("prefetch_speedup", 3) if tier == "pool" else ("disk_prefetch_speedup", None)
        )
        results.figure(name, seconds[0] / seconds[1], ["with", "without"], target)


def _regain(sandbox, load, neighbour):
    for held_mb in range(40, 441, 20):
        hands.until(lambda: neighbour.do("available").count > 26)
        neighbour.do(f"resize {held_mb}")
    hands.until(lambda: hands.status(sandbox, "g")["current_mb"] < FLOOR_MB + 32)
    with Meter(sandbox) as meter:
        release = threading.Timer(1, neighbour.do, ["resize 0"])
        release.start()
        rates = load.do(f"redis-trace {TRACE_S}").notes["after"]
        release.join()
    settled = median(rates[-_LAST_TENTHS:])
    smoothed = (fmean(rates[at : at + _SMOOTHED_TENTHS]) for at in range(len(rates)))
    tenths = next(at for at, rate in enumerate(smoothed, 1) if rate >= 0.9 * settled)
    measures = {"s": tenths / 10, "settled_per_second": settled, "rates": rates}
    return meter.peak_mb, {"budget_mb": BUDGET_MB, **measures}
