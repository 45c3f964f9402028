# SPDX-License-Identifier: Apache-2.0
"""What the real agent costs on a host of simulated guests."""

import os
import random
import time
from pathlib import Path
from statistics import median

from memlego_plugin.conf.options import DEFAULT_METRICS_PORT
from tests.bench.results import Results
from tests.crowd import crowd as crowds

ROUNDS = 3
SIZE_MB = crowds.RAM_MB * 2 // 3
SPIKE_MB = 3400
SPIKE_EVERY_S = 10
SPIKE_S = 30
SCRAPE_EVERY_S = 15
SETTLE_S = 10
ARMS = {
    "200 guests": (200, True, 60),
    "2,000 guests": (2000, True, 30),
    "200 without daemons": (200, False, 30),
}


def _cpu_s(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _peak_rss_mb(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def measure(crowd, seconds, seed):
    """Now and then a guest needs more than it has, and Prometheus scrapes."""
    spiking = random.Random(seed).sample(range(crowd.count), seconds // SPIKE_EVERY_S)
    before, pid = crowd.status()["host"]["decisions"], crowd.agent_pid
    began, cpu_s = time.monotonic(), _cpu_s(pid)
    for second in range(seconds):
        for turn, index in enumerate(spiking):
            is_on = 0 <= second - turn * SPIKE_EVERY_S < SPIKE_S
            crowd.use_mb[index] = SPIKE_MB if is_on else crowds.IDLE_MB
        if second % SCRAPE_EVERY_S == 1:
            crowd.fetch(f"http://127.0.0.1:{DEFAULT_METRICS_PORT}/metrics")
        time.sleep(max(0, began + second + 1 - time.monotonic()))
    cores = (_cpu_s(pid) - cpu_s) / (time.monotonic() - began)
    status = crowd.status()
    ended = time.monotonic()

    def is_served(status):
        sizes = {guest["name"]: guest["current_mb"] for guest in status["guests"]}
        return sizes[f"g{spiking[-1]}"] > SPIKE_MB

    late_s = 0
    if not is_served(status):
        crowd.until(lambda: is_served(crowd.status()), pause_s=2)
        late_s = round(time.monotonic() - ended)
    assert not [guest["name"] for guest in status["guests"] if not guest["bricks"]]
    count, decided_s = (status["host"]["decisions"][key] - before[key] for key in before)
    return status["host"]["used_mb"], {
        "cores": round(cores, 4),
        "rss_mb": round(_peak_rss_mb(pid), 1),
        "decision_ms": round(1000 * decided_s / count, 2),
        "decisions": count,
        "last_spike_late_s": late_s,
    }


def run(scratch, accel, kernel):
    results = Results(0)
    small, large, stock = ARMS
    # The large host takes minutes to bring up, so its rounds come together, between the others.
    pair = (small, 1), (stock, 1)
    order = *pair, *pair, (large, ROUNDS), *pair
    for number, (arm, rounds) in enumerate(order):
        count, with_daemons, seconds = ARMS[arm]
        with crowds.running(scratch / str(number), count, SIZE_MB, with_daemons) as crowd:
            time.sleep(SETTLE_S)
            for turn in range(rounds):
                used_mb, measures = measure(crowd, seconds, f"{number} {turn}")
                results.record("simulated", arm, used_mb, budget_mb=crowd.budget_mb, **measures)

    def of(arm, measure):
        return median(results.values("simulated", arm, measure))

    results.figure("agent_cpu_200", of(small, "cores"), [small], at_most=0.05)
    results.figure("agent_rss_mb_200", of(small, "rss_mb"), [small], at_most=150)
    growth = of(large, "decision_ms") / of(small, "decision_ms")
    results.figure("tick_growth_10x", growth, [small, large], at_most=12)
    results.figure("agent_cpu_200_without_daemons", of(stock, "cores"), [stock], at_most=0.05)
    return results
