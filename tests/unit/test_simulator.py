# SPDX-License-Identifier: Apache-2.0
"""The simulator, and the other systems' rules that run in it."""

import json
from pathlib import Path

import pytest

from memlego_plugin.policy.model import Guest, Host, Sample
from tests.bench import fleet, rivals, rules
from tests.bench.simulator import Simulation

REAL_RUN = Path(rivals.__file__).with_name("real_shift.json")


def targets(rule, room_mb, **guests):
    """Each guest is its size and its free memory."""
    views = (
        Guest(name, 4000, 100, 1000, size, size, size, Sample(0, size, free, free))
        for name, (size, free) in guests.items()
    )
    return rule.targets(Host(0, room_mb, tuple(views)))


def test_mom_moves_by_five_percent_and_keeps_a_cushion():
    assert targets(rules.Mom(), 2000, idle=(1000, 800), full=(1000, 0)) == {
        "idle": 950,
        "full": 1000,
    }
    assert targets(rules.Mom(), 9000, idle=(1000, 800), full=(1000, 0)) == {
        "idle": 1050,
        "full": 1200,
    }


def test_proxmox_moves_100_mib_for_the_hosts_sake_and_not_for_a_guests():
    guests = {"idle": (1000, 800), "full": (1000, 0)}
    assert targets(rules.Proxmox(), 2010, **guests) == {"idle": 1000, "full": 1000}
    assert targets(rules.Proxmox(), 2500, **guests) == {"idle": 1000, "full": 1100}
    assert targets(rules.Proxmox(), 1500, **guests) == {"idle": 900, "full": 1000}


def test_a_self_ballooning_guest_returns_a_third_and_takes_only_what_is_free():
    found = targets(rules.SelfBallooning(), 2050, idle=(1000, 680), full=(1000, 0))
    assert found == {"idle": 800, "full": 1050}


@pytest.mark.parametrize("name", ["memlego", *rules.RIVALS])
def test_a_seeded_trace_repeats_and_every_rule_keeps_floors_and_the_budget(name):
    def simulate():
        rule = rules.RIVALS.get(name, rules.MemLego)()
        return Simulation(rule, *fleet.trace(seed=1, guests=20, seconds=120)).run(120)

    first = simulate()
    assert first.floors_held
    assert first.peak_mb <= first.room_mb
    assert 0 < first.reads == simulate().reads


def test_the_simulator_agrees_with_a_run_on_real_guests():
    runs = json.loads(REAL_RUN.read_text())
    errors = rivals.simulator_errors(runs)
    assert errors["MemLego"] < 0.1
    assert max(errors.values()) < 0.3, errors

    last = {run["arm"]: run for run in runs}
    published = [rules.MemLego(), *(rule() for rule in rules.RIVALS.values())]
    real = sorted(published, key=lambda rule: last[rule.name]["per_second"])
    assert sorted(published, key=lambda r: rivals.simulate(r, last[r.name]["sizes_mb"])) == real
