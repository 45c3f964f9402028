# SPDX-License-Identifier: Apache-2.0
"""A guest suddenly needs 128 MiB more than it has, and two donors hold all the rest."""

import math
import os
import re
import time
from contextlib import ExitStack, contextmanager
from statistics import median

from memlego_plugin import tools
from memlego_plugin.conf.options import DEFAULT_OVERHEAD_MB
from memlego_plugin.host import procfs
from memlego_plugin.policy.model import Split, Tuning
from memlego_plugin.sandbox.load import Load, start_redis
from memlego_plugin.sandbox.meter import Meter
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import up
from tests.bench import hands
from tests.bench.results import percentile

SIZES_MB = {"asker": 160, "large": 330, "small": 300}
DONORS = ("large", "small")
KEYS = "ram_mb=512,min_mb=128,swap_disk_mb=256"
# The policy keeps half its dead band back.
BUDGET_MB = sum(SIZES_MB.values()) + 3 * DEFAULT_OVERHEAD_MB + Tuning.dead_band_mb // 2
REQUEST_MB = 128
RELIEF_MB = round(0.9 * REQUEST_MB)
ROUNDS = 9
LOADED_EVERY = 3
LATENCY_S = 3


def measure(results, scratch, accel, kernel, rounds=ROUNDS):
    sandbox = Sandbox(scratch / "spike")
    with ExitStack() as stack:
        stack.callback(sandbox.down)
        guests = [f"{name}:{KEYS},kernel={kernel}" for name in SIZES_MB]
        up(sandbox, Plan.checked(BUDGET_MB, 0, guests), accel)
        start_redis(sandbox, "large")
        host = _Host(results, sandbox, stack)
        for index in range(rounds):
            for split in Split:
                host.idle_round(split)
                if index % LOADED_EVERY == 0:
                    host.loaded_round(split, "donor")
                    with host.donor_apart():
                        host.loaded_round(split, "donor on its own core")
    _add_figures(results)


class _Host:
    def __init__(self, results, sandbox, stack):
        self._results, self._sandbox = results, sandbox
        self._loads = {name: stack.enter_context(Load(sandbox, name)) for name in SIZES_MB}
        self._watch = stack.enter_context(Load(sandbox, "asker"))
        self._handles = {n: stack.enter_context(hands.handle(sandbox, n)) for n in SIZES_MB}
        self._meter = Meter(sandbox)
        self._loads["large"].do("redis-resize 8")
        self._loads["large"].do("redis-get 1")

    def idle_round(self, split):
        self._reset()
        self._record("inflate", "one idle donor", self._meter.held_mb(), ms=self._inflate_ms())
        self._ready(split)
        with Meter(self._sandbox) as meter:
            times = self._spike()
        self._record("spike", split, meter.peak_mb, **times)

    def loaded_round(self, split, work):
        self._reset()
        by_hand_us = self._latencies_by_hand()
        self._ready(split)
        donor = self._loads["large"]
        with Meter(self._sandbox) as meter:
            donor.begin(f"redis-latency {LATENCY_S}")
            self._spike()
            notes = donor.finish().notes
            # Alone means that the asker is at rest as well.
            self._loads["asker"].do("grab 0")
            notes["alone"] = donor.do("redis-latency 2").notes["alone"]
        notes["by_hand"] = by_hand_us
        measures = {f"{key}_p50_us": median(values) for key, values in notes.items()}
        self._record(work, split, meter.peak_mb, **measures, latencies_us=notes)

    @contextmanager
    def donor_apart(self):
        """As on a host with a core for each vCPU. An agent that is started inherits ours."""
        cores = sorted(os.sched_getaffinity(0))
        qemus = {g["name"]: procfs.find_qemu(g["uuid"]) for g in self._sandbox.status()["guests"]}
        donor = qemus.pop("large")
        others = [
            *qemus.values(),
            self._sandbox.paths.libvirtd_pid.read_text().strip(),
            os.getpid(),
        ]

        def pin(pids, allowed):
            for pid in pids:
                tools.run("taskset", "-apc", ",".join(map(str, allowed)), str(pid))

        pin([donor], cores[:1])
        pin(others, cores[1:])
        try:
            yield
        finally:
            pin([donor, *others], cores)

    def _record(self, work, arm, held_mb, **measures):
        self._results.record(work, str(arm), held_mb, budget_mb=BUDGET_MB, **measures)

    def _reset(self):
        hands.stop_agent(self._sandbox)
        self._loads["asker"].do("grab 0")
        hands.set_sizes(self._handles, SIZES_MB)
        # The host has real work in freeing only what a guest has touched.
        for name in DONORS:
            self._loads[name].begin(f"grab {self._available_mb(name) - 16}")
        for name in DONORS:
            self._loads[name].finish()
            self._loads[name].do("grab 0")
        # That pushed some of Redis out, and its faults are no cost of giving.
        self._loads["large"].do("redis-get 1")

    def _ready(self, split):
        self._reset()
        hands.restart_agent(self._sandbox, split=split)
        hands.until(lambda: all(g["pressure"] for g in self._sandbox.status()["guests"]))
        assert hands.status(self._sandbox, "asker")["target_mb"] == SIZES_MB["asker"]

    def _available_mb(self, name):
        return self._loads[name].do("available").count

    def _inflate_ms(self):
        donor, began = self._handles["small"], time.monotonic()
        donor.set_size(SIZES_MB["small"] - REQUEST_MB)
        hands.until(lambda: donor.figures().current_mb <= SIZES_MB["small"] - RELIEF_MB, 0.01)
        return round((time.monotonic() - began) * 1000)

    def _latencies_by_hand(self):
        """What giving costs a donor with no agent, and with nothing else running."""
        self._loads["large"].begin("redis-latency 1")
        hands.set_sizes(self._handles, {"large": SIZES_MB["large"] - REQUEST_MB})
        return self._loads["large"].finish().notes["giving"]

    def _spike(self):
        asker = self._loads["asker"]
        grab = f"grab {self._available_mb('asker') + REQUEST_MB}"
        watched = self._watch.do(f"watch {RELIEF_MB}", lambda _: asker.begin(grab))
        asker.finish()
        assert watched.count >= RELIEF_MB, "the memory never came"
        at = {key: values[0] / 1000 for key, values in watched.notes.items()}
        phases = hands.until(self._first_request)
        # The request began with a stall, or else with the ask that led to the first grant.
        asked = min(at["stall"] or math.inf, at["first"] - phases.get("first_grant", 0))
        return {
            # No stall can come before the spike does, and often none comes at all.
            "first_grant_ms": round(at["first"] - at["begun"]),
            "relief_ms": round(at["all"] - asked),
            "stalled_first": int(0 < at["stall"] < at["first"]),
            **{f"agent_{phase}_ms": ms for phase, ms in phases.items()},
        }

    def _first_request(self):
        """The phases of the first one that this agent has logged."""
        log = (self._sandbox.paths.logs / "agent.log").read_text().rpartition("Following the")[2]
        found = re.search(r"'asker' asked.*\(ms: (.*)\)", log)
        return found and {key: int(ms) for key, ms in map(str.split, found[1].split(", "))}


def _p99s(runs):
    keys = "giving", "alone", "by_hand"
    return [percentile([us for run in runs for us in run.get(key, ())], 99) for key in keys]


def _add_figures(results):
    inflate_ms = median(results.values("inflate", "one idle donor", "ms"))
    for split in Split:
        is_default = split is Tuning.split
        arms, prefix = [str(split), "one idle donor"], "" if is_default else f"{split}_"
        first_ms, relief_ms = (
            results.values("spike", split, f"{measure}_ms") for measure in ("first_grant", "relief")
        )
        giving, alone, by_hand = _p99s(results.values("donor", split, "latencies_us"))
        apart = _p99s(results.values("donor on its own core", split, "latencies_us"))
        for name, value, limit in (
            ("first_grant_ms_p50", median(first_ms), 250),
            ("relief_vs_inflate", median(relief_ms) / inflate_ms, 1.25),
            ("relief_vs_inflate_p99", percentile(relief_ms, 99) / inflate_ms, None),
            ("balloon_donor_p99", giving / alone, 1.5),
            ("balloon_donor_p99_own_core", apart[0] / apart[1], None),
            ("balloon_donor_p99_by_hand", by_hand / alone, None),
        ):
            results.figure(prefix + name, value, arms, at_most=limit if is_default else None)
