# SPDX-License-Identifier: Apache-2.0
"""The simulator, and the other systems' rules that run in it."""

import json
from pathlib import Path

import pytest

from memlego_plugin.policy.model import Guest, Host, Sample
from tests.bench import fleet, rivals, rules
from tests.bench.simulator import TICK_S, Simulation

REAL_RUN = Path(rivals.__file__).with_name("real_shift.json")


def view(name, size_mb, free_mb, cache_mb=0, shares=1000):
    sample = Sample(0, size_mb, free_mb + cache_mb, free_mb)
    return Guest(name, 4000, 100, shares, size_mb, size_mb, size_mb, sample)


def targets(rule, room_mb, **guests):
    """Each guest is its size and its free memory, and perhaps its cache and its shares."""
    views = (view(name, *figures) for name, figures in guests.items())
    return rule.targets(Host(0, room_mb, tuple(views)))


def test_the_rules_run_at_their_own_systems_periods():
    periods_s = {key: rule().period_s for key, rule in rules.RIVALS.items()}
    assert periods_s == {"mom": 15, "proxmox": 10, "self_ballooning": 5}


def test_mom_moves_by_five_percent_and_keeps_a_cushion_as_large_as_the_hosts():
    guests = {"idle": (1000, 800), "full": (1000, 0)}
    assert targets(rules.Mom(), 2000, **guests) == {"idle": 950, "full": 1000}
    # The host has 9,500 MiB, and 79% of it is free.
    assert targets(rules.Mom(), 8000, **guests) == {"idle": 1050, "full": 1789}


def test_mom_counts_a_guests_cache_as_used():
    found = targets(rules.Mom(), 2000, idle=(1000, 800), cached=(1000, 0, 800))
    assert found == {"idle": 950, "cached": 1000}


def test_mom_makes_guests_swap_when_the_host_has_under_five_percent_free():
    # The host has 1,900 MiB.
    assert targets(rules.Mom(), 1600, full=(1786, 0)) == {"full": 1786}
    assert targets(rules.Mom(), 1600, full=(1862, 0)) == {"full": 1806}


def test_mom_averages_the_hosts_free_memory_over_ten_periods():
    rule = rules.Mom()
    targets(rule, 1600, idle=(1600, 1500))
    # That left 15.8% free. This leaves 20.3%, just above the line.
    sizes_mb = [targets(rule, 1600, idle=(1515, 1415))["idle"] for _ in range(10)]
    assert sizes_mb == [1439] * 9 + [1591]


def test_mom_averages_a_guests_use_over_ten_periods():
    rule = rules.Mom()
    for _ in range(10):
        targets(rule, 1000, guest=(1000, 0))
    sizes_mb = [targets(rule, 1000, guest=(1000, 200))["guest"] for _ in range(11)]
    assert sizes_mb == [1000] * 8 + [978, 958, 958]


def test_proxmox_moves_100_mib_for_the_hosts_sake_and_not_for_a_guests():
    guests = {"idle": (1000, 800), "full": (1000, 0)}
    assert targets(rules.Proxmox(), 1210, **guests) == {"idle": 1000, "full": 1000}
    assert targets(rules.Proxmox(), 1211, **guests) == {"idle": 1000, "full": 1011}
    assert targets(rules.Proxmox(), 1700, **guests) == {"idle": 1000, "full": 1100}
    assert targets(rules.Proxmox(), 700, **guests) == {"idle": 900, "full": 1000}


def test_proxmox_gives_out_again_what_guests_have_free():
    guests = {"one": (1000, 800), "two": (1000, 800)}
    assert targets(rules.Proxmox(), 2000, **guests) == {"one": 1100, "two": 1100}
    assert set(rivals.settled_sizes(rules.Proxmox()).values()) == {rivals.RAM_MB}


def test_proxmox_counts_a_guests_cache_as_used():
    assert targets(rules.Proxmox(), 1000, cached=(1000, 0, 800)) == {"cached": 1000}


def test_proxmox_shares_by_weight_what_is_above_the_floors():
    found = targets(rules.Proxmox(), 680, light=(200, 0), heavy=(400, 0, 0, 3000))
    assert found == {"light": 220, "heavy": 460}


def test_proxmox_shares_again_without_a_guest_that_cannot_move():
    found = targets(rules.Proxmox(), 1110, small=(150, 0), large=(1000, 0))
    assert found == {"small": 150, "large": 960}


def test_proxmox_turns_to_all_guests_when_the_first_cannot_move():
    found = targets(rules.Proxmox(), 9000, full=(4000, 0), idle=(3950, 800))
    assert found["idle"] == 4000


def test_a_self_ballooning_guest_returns_a_third_and_takes_only_what_is_free():
    found = targets(rules.SelfBallooning(), 2050, idle=(1000, 680), full=(1000, 0))
    assert found == {"idle": 800, "full": 1050}


@pytest.mark.parametrize("name", ["memlego", *rules.RIVALS])
def test_a_seeded_trace_repeats_and_every_rule_keeps_floors_and_the_budget(name):
    def simulate():
        rule = rules.RIVALS.get(name, rules.MemLego)()
        simulation = Simulation(rule, *fleet.trace(seed=1, guests=20, seconds=120))
        while simulation.now < 120:
            simulation.run(TICK_S)
            assert sum(held_mb(simulation, vm) for vm in simulation.vms) <= simulation.room_mb
        return simulation

    def held_mb(simulation, vm):
        used_mb = simulation.speeds.system_mb + vm.resident_mb
        return used_mb if simulation.rule.reports_free_pages else vm.size_mb

    first = simulate()
    assert first.floors_held
    assert 0 < first.reads == simulate().reads


def test_the_simulator_agrees_with_a_run_on_real_guests():
    # The recording's MOM and Proxmox arms followed other rules than these.
    runs = json.loads(REAL_RUN.read_text())
    runs = [run for run in runs if not run["arm"].startswith((rules.Mom.name, rules.Proxmox.name))]
    errors = rivals.simulator_errors(runs)
    assert errors["MemLego"] < 0.1
    assert max(errors.values()) < 0.3, errors

    last = {run["arm"]: run for run in runs}
    recorded = [rules.MemLego(), rules.SelfBallooning(), rules.SelfBallooning(1.0)]
    real = sorted(recorded, key=lambda rule: last[rule.name]["per_second"])
    assert sorted(recorded, key=lambda r: rivals.simulate(r, last[r.name]["sizes_mb"])) == real
