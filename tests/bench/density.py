# SPDX-License-Identifier: Apache-2.0
"""How many guests one budget carries, if one is busy at a time; and what if all are.

A turn is that of the shift benchmark. The budget is exactly that of three static guests
which are just large enough for it.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

from memlego_plugin.conf.options import DEFAULT_OVERHEAD_MB
from memlego_plugin.sandbox.load import Load, start_redis
from memlego_plugin.sandbox.meter import Meter
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.shift import STATIC
from memlego_plugin.sandbox.up import up
from tests.bench import hands, overcommit
from tests.bench.results import Results

DATA_MB = 520
RAM_MB = 640
FLOOR_MB = 112
POOL_MB = 64
STATIC_COUNT = 3
BUDGET_MB = STATIC_COUNT * (RAM_MB + DEFAULT_OVERHEAD_MB)
# As many as admission allows.
COUNT = (BUDGET_MB - POOL_MB - (RAM_MB - FLOOR_MB)) // (FLOOR_MB + DEFAULT_OVERHEAD_MB)
TURN_S = 45
KEPT = 0.9

ALL = "all bricks"
# The daemon, swap_mb and burst_mb. Each arm adds one brick to the one before.
BRICKS = {
    "balloon": (False, 0, 0),
    "demand": (True, 0, 0),
    "swap": (True, POOL_MB, 0),
    ALL: (True, POOL_MB, 128),
}
UNCONTENDED = f"one of {STATIC_COUNT} static"
ONE_MORE = f"one of {STATIC_COUNT + 1} static"


class _Host:
    def __init__(self, results, stack, directory, accel, pool_mb, guests):
        self._results = results
        self.sandbox = sandbox = Sandbox(directory)
        stack.callback(sandbox.down)
        texts = [f"{name}:{keys},swap_disk_mb=640" for name, keys in guests.items()]
        up(sandbox, Plan.checked(BUDGET_MB, pool_mb, texts), accel)
        self.loads = {}
        for name in guests:
            start_redis(sandbox, name, "" if pool_mb else STATIC.tuning)
            self.loads[name] = stack.enter_context(Load(sandbox, name))
            self.loads[name].do(f"redis-resize {DATA_MB}")
        self.last = None

    def turn(self, arm, name):
        """It begins as the last busy guest drops its data, and does not wait for that."""
        last, self.last = self.last, self.loads[name]
        if last is self.last:
            last.do("redis-flush")
            last = None
        with Meter(self.sandbox) as meter:
            if last:
                last.begin("redis-flush")
            done = self.last.do(f"redis-serve {TURN_S}")
            if last:
                last.finish()
        self._results.add("turn", arm, done.per_second, meter.peak_mb, guest=name)

    def refresh(self):
        """Make the last guest busy again, so that a pause for other arms does not help the next."""
        self.last.do("redis-get 4")

    def use(self, daemon, swap_mb, burst_mb):
        off = "/etc/memlego-guestd.off"
        script = f"rm -f {off}" if daemon else f"touch {off}; pkill -x memlego-guestd || true"
        for name in self.loads:
            self.sandbox.run(name, script)
            keys = {"swap_mb": str(swap_mb), "burst_mb": str(burst_mb)}
            self.sandbox.agent.call("set_spec", name=name, keys=keys)
        for name in self.loads:
            hands.until(
                lambda n=name: ("demand" in hands.status(self.sandbox, n)["bricks"]) == daemon
            )


def run(scratch, accel, kernel):
    results = Results(BUDGET_MB)
    _measure_turns(results, scratch, accel, kernel)
    for each in overcommit.measure(scratch, kernel):
        results.add("overlap", **each)
    results.compare("vs_overcommit", "overlap", "MemLego", ["today"], target=1.5)
    return results


def _measure_turns(results, scratch, accel, kernel):
    names = [f"g{index}" for index in range(COUNT)]
    keys = f"ram_mb={RAM_MB},min_mb={FLOOR_MB},swap_mb={POOL_MB},burst_mb=128,kernel={kernel}"
    one_more_mb = BUDGET_MB // (STATIC_COUNT + 1) - DEFAULT_OVERHEAD_MB
    static = {UNCONTENDED: RAM_MB, ONE_MORE: one_more_mb}
    with ExitStack() as stack:
        dense = _Host(results, stack, scratch / "dense", accel, POOL_MB, dict.fromkeys(names, keys))
        guests = {f"s{mb}": f"ram_mb={mb},kernel={kernel}" for mb in static.values()}
        plain = _Host(results, stack, scratch / "static", accel, 0, guests)

        # A round has half of the guests with all bricks, and each lesser set of bricks once.
        dense.last = dense.loads[names[-1]]
        for half in (names[: COUNT // 2], names[COUNT // 2 :]):
            dense.use(*BRICKS[ALL])
            for index, name in enumerate(half):
                if index % 2 == 0:
                    plain.turn(UNCONTENDED, f"s{RAM_MB}")
                    dense.refresh()
                dense.turn(ALL, name)
            for arm, name in zip(("swap", "demand", "balloon"), half, strict=False):
                dense.use(*BRICKS[arm])
                dense.refresh()
                dense.turn(arm, name)
            plain.turn(ONE_MORE, f"s{one_more_mb}")
        dense.use(*BRICKS[ALL])
        _all_at_once(results, dense)

    line = KEPT * median(results.rates("turn", UNCONTENDED))
    static_count = STATIC_COUNT + (median(results.rates("turn", ONE_MORE)) >= line)
    keeping = sum(rate >= line for rate in results.rates("turn", ALL))
    results.figure("density", keeping / static_count, [ALL, UNCONTENDED], at_least=2)
    # Unlike the others, this one does not depend on the length of a turn.
    kept = median(results.rates("turn", ALL)) / median(results.rates("turn", UNCONTENDED))
    results.figure("turn_loss_s", TURN_S * (1 - kept), [ALL, UNCONTENDED])
    for arm in BRICKS:
        name = "kept_with_" + ("burst" if arm == ALL else arm)
        results.compare(name, "turn", arm, [UNCONTENDED])
    results.compare("kept_by_one_more_static", "turn", ONE_MORE, [UNCONTENDED])


def _all_at_once(results, dense):
    sandbox, least_mb = dense.sandbox, RAM_MB
    with Meter(sandbox) as meter, ThreadPoolExecutor(COUNT) as threads:
        # Each checks what it reads, and fails if its Redis is killed.
        peaks = [threads.submit(load.do, "redis-get 10") for load in dense.loads.values()]
        while not all(peak.done() for peak in peaks):
            least_mb = min(least_mb, *(guest["current_mb"] for guest in sandbox.status()["guests"]))
            time.sleep(0.2)
    per_second = sum(peak.result().count for peak in peaks) / 10
    kills = "awk '/^oom_kill/ { print $2 }' /proc/vmstat"
    killed = sum(int(sandbox.run(name, kills)) for name in dense.loads)
    results.add(
        "all at once", "all peaking", per_second, meter.peak_mb, least_mb=least_mb, killed=killed
    )
    results.figure("all_peak_killed", killed, ["all peaking"])
    results.figure("all_peak_least_over_floor", least_mb / FLOOR_MB, ["all peaking"], at_least=1)
