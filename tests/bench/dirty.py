# SPDX-License-Identifier: Apache-2.0
"""What each method of tracking costs a process that writes some of its 128 MiB."""

from pathlib import Path
from statistics import median

from memlego_plugin.sandbox.meter import Meter
from tests.bench import turns
from tests.bench.results import Results
from tests.guards import building

BUDGET_MB = 400
METHODS = {"untracked": 0, "scan": 1, "soft": 2}
STEPS = {"1%": 100, "10%": 10, "100%": 1}


def run(scratch, accel, kernel):
    results, setup = Results(BUDGET_MB), turns.Setup("dirty", "ram_mb=320")
    source = Path(__file__).with_name("dirty_rounds.c")
    program = building.cc(scratch / "dirty_rounds", source, "-lmemlego")
    with turns.running([setup], BUDGET_MB, scratch, accel, kernel) as sandboxes:
        sandbox = sandboxes[setup]
        sandbox.push("g", program, "/usr/bin")
        for work, arm in turns.shuffled([(w, a) for w in STEPS for a in METHODS], turns.ROUNDS):
            with Meter(sandbox, period_s=1) as meter:
                printed = sandbox.run("g", f"dirty_rounds {METHODS[arm]} {STEPS[work]}")
            write_us, collect_ms = map(float, printed.split())
            results.record(work, arm, meter.peak_mb, write_us=write_us, collect_ms=collect_ms)

    for measure in ("collect_ms", "write_us"):
        for arm in ("scan", "soft"):
            value = median(results.values("10%", arm, measure))
            results.figure(f"{arm}_{measure}", value, [arm])
    return results
