# SPDX-License-Identifier: Apache-2.0
"""A squeezed Redis regains its RAM, with proactive swap-in and without."""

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
NEIGHBOUR_MB = 400
BUDGET_MB = RAM_MB + 128 + POOL_MB + 2 * DEFAULT_OVERHEAD_MB + 16
# With no swap, the neighbour's memory is never cold.
NEIGHBOUR = "neighbour:ram_mb=576,min_mb=128,shares=1000000"
# Where it swaps to: its swap_mb, the figure and the target.
TIERS = {"pool": (POOL_MB, "prefetch_speedup", 3), "disk": (0, "disk_prefetch_speedup", None)}
ROUNDS = 3
LONGEST_S = 60

_SMOOTHED = 3  # tenths of a second


def measure(results, scratch, accel, kernel, rounds=ROUNDS):
    for tier, (swap_mb, figure, target) in TIERS.items():
        work = f"regain from {tier}"
        sandbox = Sandbox(scratch / f"prefetch-{tier}")
        guest = f"g:ram_mb={RAM_MB},min_mb={FLOOR_MB},swap_disk_mb=640,swap_mb={swap_mb}"
        plan = Plan.checked(
            BUDGET_MB, POOL_MB, [f"{g},kernel={kernel}" for g in (guest, NEIGHBOUR)]
        )
        with ExitStack() as stack:
            stack.callback(sandbox.down)
            up(sandbox, plan, accel)
            start_redis(sandbox, "g")
            loads = [stack.enter_context(Load(sandbox, name)) for name in ("g", "neighbour")]
            loads[0].do(f"redis-resize {DATA_MB}")
            for _ in range(rounds):
                for arm, on in (("with", True), ("without", False)):
                    hands.restart_agent(sandbox, prefetch=on)
                    held_mb, measures = _regain(sandbox, *loads)
                    results.record(work, arm, held_mb, **measures)
        without_s, with_s = (median(results.values(work, arm, "s")) for arm in ("without", "with"))
        results.figure(figure, without_s / with_s, ["with", "without"], target)


def _regain(sandbox, load, neighbour):
    """Timed from the first RAM that it gets back."""
    # New data each time, or pages would keep their old slots on the disk.
    load.do("redis-flush")
    load.do("redis-get 0")
    full_speed = median(_joined(load.do("redis-trace 3").notes))
    for held_mb in range(40, NEIGHBOUR_MB + 1, 20):
        hands.until(lambda: neighbour.do("available").count > 26)
        neighbour.do(f"resize {held_mb}")
    hands.until(lambda: hands.status(sandbox, "g")["current_mb"] < FLOOR_MB + 48)
    pooled_mb = (hands.status(sandbox, "g")["swap"] or {}).get("stored_mb", 0)

    def tenths():
        smoothed = (fmean(rates[at : at + _SMOOTHED]) for at in range(len(rates) - _SMOOTHED))
        return next((at for at, rate in enumerate(smoothed, 1) if rate >= 0.9 * full_speed), None)

    rates = []
    with Meter(sandbox) as meter:
        neighbour.begin("resize 0")
        while not tenths() and len(rates) < LONGEST_S * 10:
            notes = load.do("redis-trace 4").notes
            rates += _joined(notes) if rates else notes.get("after", [])
        neighbour.finish()
    measures = {"s": (tenths() or len(rates)) / 10, "pooled_mb": pooled_mb, "rates": rates}
    return meter.peak_mb, {"budget_mb": BUDGET_MB, "full_speed": full_speed, **measures}


def _joined(notes):
    return notes.get("before", []) + notes.get("after", [])
