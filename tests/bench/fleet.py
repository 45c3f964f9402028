# SPDX-License-Identifier: Apache-2.0
"""Simulated: hundreds of guests on one host under each rule, then a whole trace. No guest runs."""

import random
import time

from tests.bench import fleet_density, rules
from tests.bench.results import Results
from tests.bench.simulator import Peak, Simulation, Speeds, Vm

GUESTS = 300
SECONDS = 600
SEEDS = 3
OVERCOMMIT = 2
_RAM_MB = (1024, 2048, 4096)
_MEAN_REST_S = 300
_PEAK_S = (45, 180)


def trace(seed, guests=GUESTS, seconds=SECONDS):
    """The room, and guests that start with an even part of it. Half keep their data at rest."""
    dice = random.Random(seed)
    vms = []
    for index in range(guests):
        ram_mb, keeps_data, peaks, now = dice.choice(_RAM_MB), dice.random() < 0.5, [], 0.0
        data_mb = round(ram_mb * dice.uniform(0.4, 0.85))
        while (start_s := now + dice.expovariate(1 / _MEAN_REST_S)) < seconds:
            now = start_s + dice.uniform(*_PEAK_S)
            peaks.append(Peak(start_s, now, data_mb, keeps_data))
        vms.append(Vm(f"g{index}", ram_mb, ram_mb // 8, ram_mb // OVERCOMMIT, peaks))
    return sum(vm.ram_mb for vm in vms) // OVERCOMMIT, vms


def _uncontended_reads(seed):
    _, vms = trace(seed)
    for vm in vms:
        vm.size_mb = vm.target_mb = vm.ram_mb
    return Simulation(rules.Static(), sum(vm.ram_mb for vm in vms), vms).run(SECONDS).reads


def run(scratch, accel, kernel, machines):
    results = Results(0)
    for seed in range(SEEDS):
        best = _uncontended_reads(seed)
        arms = {"memlego": rules.MemLego(), "static": rules.Static(), **rules.rivals()}
        for rule in arms.values():
            room_mb, vms = trace(seed)
            began = time.process_time()
            simulation = Simulation(rule, room_mb, vms, Speeds()).run(SECONDS)
            assert simulation.floors_held, rule.name
            results.add(
                "simulated",
                rule.name,
                simulation.reads / SECONDS,
                round(simulation.peak_mb),
                budget_mb=room_mb,
                of_uncontended=round(simulation.reads / best, 3),
                cpu_s=round(time.process_time() - began, 1),
            )
    for key, rule in arms.items():
        if key != "memlego":
            results.compare(f"simulated_vs_{key}", "simulated", rules.MemLego.name, [rule.name])
    fleet_density.add_to(results, machines)
    return results
