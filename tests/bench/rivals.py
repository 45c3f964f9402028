# SPDX-License-Identifier: Apache-2.0
"""The minute after the load moves from one guest to another, under each rule."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from statistics import median

from memlego_plugin.conf.options import DEFAULT_OVERHEAD_MB
from memlego_plugin.core.sampler import Sampler
from memlego_plugin.policy.model import Guest, Host, Tuning
from memlego_plugin.sandbox.load import Load
from memlego_plugin.sandbox.meter import Meter
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import up
from tests.bench import hands, rules, shift_load
from tests.bench.shift_load import BUDGET_MB, DATA_MB, FLOOR_MB, GUESTS, RAM_MB
from tests.bench.simulator import Peak, Simulation, Speeds, Vm

ROUNDS = 2
MINUTE_S = 60
ROOM_MB = BUDGET_MB - len(GUESTS) * DEFAULT_OVERHEAD_MB - Tuning.dead_band_mb // 2
BEFORE, BUSY = GUESTS[:2]
# The rivals have the pool's memory as room, and their disks tuned.
PLAIN = shift_load.Arm(
    "rivals", 0, f"ram_mb={RAM_MB},min_mb={FLOOR_MB},daemon=off", shift_load.STATIC.tuning
)

_SETTLE_S = 1800
_POLL_S = 0.25


def settled_sizes(rule):
    """Where the rule leaves the guests after half an hour of the earlier load, in simulation."""
    vms = [Vm(name, RAM_MB, FLOOR_MB, ROOM_MB // len(GUESTS)) for name in GUESTS]
    vms[0].peaks = [Peak(0, _SETTLE_S, DATA_MB)]
    Simulation(rule, ROOM_MB, vms).run(_SETTLE_S)
    return {vm.id: int(vm.size_mb) for vm in vms}


def simulate(rule, sizes_mb, speeds=None):
    """Reads a second in the same minute."""
    vms = [Vm(name, RAM_MB, FLOOR_MB, sizes_mb[name]) for name in GUESTS]
    vms[1].peaks = [Peak(0, MINUTE_S, DATA_MB)]
    room_mb = ROOM_MB - shift_load.POOL_MB * rule.has_daemon
    return Simulation(rule, room_mb, vms, speeds).run(MINUTE_S).reads / MINUTE_S


def measure(results, scratch, accel, kernel, rounds=ROUNDS):
    with ExitStack() as stack:
        ours = _Host(results, stack, scratch / "shift-0", shift_load.MEMLEGO, accel, kernel)
        theirs = _Host(results, stack, scratch / "shift-1", PLAIN, accel, kernel)
        hands.stop_agent(theirs.sandbox)
        for _ in range(rounds):
            for index, key in enumerate(rules.rivals()):
                if index % 4 == 0:
                    ours.under_the_agent()
                theirs.under(rules.rivals()[key], settled_sizes(rules.rivals()[key]))

    name = rules.MemLego.name
    for key, rule in rules.rivals().items():
        results.compare(f"vs_{key}", "shift", name, [rule.name], 2 if key in rules.RIVALS else None)
    results.figure("simulator_error", max(simulator_errors(results.runs).values()), [])


def simulator_errors(runs):
    """For each rule that ran, as a part of what a guest with enough memory does in the minute."""
    runs = [run for run in runs if run["work"] == "shift"]
    full_speed = median(r["last_per_second"] for r in runs if r["arm"] == rules.MemLego.name)
    errors = {}
    for rule in (rules.MemLego(), *rules.rivals().values()):
        own = [run for run in runs if run["arm"] == rule.name]
        if not own:
            continue
        simulated = simulate(rule, own[0]["sizes_mb"]) / Speeds.reads_per_s
        errors[rule.name] = abs(simulated - median(run["per_second"] for run in own) / full_speed)
    return errors


class _Host:
    def __init__(self, results, stack, directory, arm, accel, kernel):
        self._results = results
        self.sandbox = sandbox = Sandbox(directory)
        stack.callback(sandbox.down)
        up(sandbox, arm.plan(f"kernel={kernel}"), accel)
        shift_load.prepare(sandbox, arm)
        self._meter = Meter(sandbox)
        self._loads = {name: stack.enter_context(Load(sandbox, name)) for name in (BEFORE, BUSY)}
        self._handles = {name: stack.enter_context(hands.handle(sandbox, name)) for name in GUESTS}
        for load in self._loads.values():
            load.do(f"redis-resize {DATA_MB}")

    def under_the_agent(self):
        before = self._loads[BEFORE]
        before.do("redis-get 3")
        sizes_mb = {guest["name"]: guest["current_mb"] for guest in self.sandbox.status()["guests"]}
        before.begin("redis-flush")
        self._serve(rules.MemLego.name, sizes_mb)
        before.finish()

    def under(self, rule, sizes_mb):
        """The earlier load has been dropped already, and the rule has forgotten it."""
        hands.set_sizes(self._handles, sizes_mb)
        with self._driven_by(rule, dict(sizes_mb)):
            self._serve(rule.name, sizes_mb)

    def _serve(self, arm, sizes_mb):
        counts, self._meter.peak_mb = [], 0
        with self._meter as meter:
            done = self._loads[BUSY].do(f"redis-serve {MINUTE_S}", counts.append)
        self._loads[BUSY].do("redis-flush")
        self._results.add(
            "shift",
            arm,
            done.per_second,
            meter.peak_mb,
            budget_mb=BUDGET_MB,
            last_per_second=round((counts[-1] - counts[-21]) / 20),
            sizes_mb=sizes_mb,
        )

    @contextmanager
    def _driven_by(self, rule, targets_mb):
        samplers = {name: Sampler(time.monotonic()) for name in GUESTS}

        def look():
            now, guests = time.monotonic(), []
            for name, handle in self._handles.items():
                figures = handle.figures()
                samplers[name].take(now, figures.current_mb, RAM_MB, figures.stats)
                sizes = figures.current_mb, targets_mb[name], targets_mb[name]
                guests.append(
                    Guest(name, RAM_MB, FLOOR_MB, 1000, *sizes, samplers[name].fresh(now))
                )
            return Host(now, ROOM_MB, tuple(guests))

        def drive():
            due = time.monotonic() + rule.period_s / 2
            while not over.wait(_POLL_S):
                host = look()
                if host.now >= due and all(guest.sample for guest in host.guests):
                    due += rule.period_s
                    for name, size_mb in rule.targets(host).items():
                        if size_mb != targets_mb[name]:
                            self._handles[name].set_size(size_mb)
                            targets_mb[name] = size_mb

        hands.until(lambda: all(guest.sample for guest in look().guests))
        over = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            driving = thread.submit(drive)
            try:
                yield
            finally:
                over.set()
                driving.result()
