# SPDX-License-Identifier: Apache-2.0
"""The model of a host that pages, on cases whose answers can be worked out by hand."""

import random
from dataclasses import replace

import pytest

from tests.bench import fleet_density, paging
from tests.bench.fleet_density import COSTS, MEMLEGO, STOCK, highest, simulate
from tests.bench.results import Results
from tests.bench.trace import ROW_S, Machine

RAM_MB = 16384
each_arm = pytest.mark.parametrize("arm", [MEMLEGO, *STOCK], ids=lambda arm: arm.name)


def alike(*active):
    return [[Machine(RAM_MB, active)] * 16]


def restless(seed, rows, count=12):
    dice = random.Random(seed)
    return [
        Machine(dice.choice([4096, 16384]), tuple(dice.uniform(0.02, 0.06) for _ in range(rows)))
        for _ in range(count)
    ]


@each_arm
def test_guests_with_small_steady_working_sets_are_never_short(arm):
    assert simulate(arm, alike(*[0.05] * 10), 2.5).total == 0


@each_arm
def test_nobody_waits_on_a_host_with_room_for_all(arm):
    assert simulate(arm, alike(0.1, 0.9, 0.1, 0.9), 0.8).total == 0


@each_arm
def test_working_sets_that_are_larger_than_the_host_do_not_fit(arm):
    assert simulate(arm, alike(*[0.6] * 4), 2.5).unfit > 0.9


@each_arm
def test_a_working_set_that_fits_is_still_short_while_it_is_read_back(arm):
    short = simulate(arm, alike(0.01, 0.06), 2.5)
    # A sixteenth is the evidence. Then come the kernel's count, and half of all the scans.
    faulted = 1 / 16 + (2 + 7.4 * 0.839) / ROW_S
    page_s = faulted * COSTS.disk_fault_s + (1 - faulted) * COSTS.prefetched_s
    assert short.unfit == 0
    assert short.waiting == pytest.approx(0.05 * RAM_MB * 256 * page_s / (2 * ROW_S), rel=1e-3)


def test_a_machine_whose_rows_have_ended_adds_no_time():
    (machines,) = alike(0.01, 0.06, 0.06, 0.06)
    long = simulate(MEMLEGO, [machines], 2.5)
    mixed = simulate(MEMLEGO, [machines[:8] + alike(0.01, 0.06)[0][8:]], 2.5)
    assert mixed.waiting == pytest.approx(long.waiting * 4 / 3)


@pytest.mark.parametrize("kind", [paging.MemLego, paging.Stock])
@pytest.mark.parametrize("seed", range(3))
def test_no_data_is_lost_and_the_budget_and_zswaps_limit_hold(kind, seed):
    dice, budget_mb, zswap_mb = random.Random(seed), 12000, 2000
    rows = ([dice.uniform(0, 4096) * dice.random() for _ in range(20)] for _ in range(8))
    guests = [paging.Guest(4096, 1024, 64, 4096, each) for each in rows]
    host = kind(budget_mb, zswap_mb, guests, ROW_S, COSTS, is_coarse=True)
    for row in range(20):
        host.play(row)
        assert sum(map(host.held_mb, guests)) == pytest.approx(budget_mb - host.free_mb)
        assert host.free_mb >= 0
        assert sum(guest.zswap_mb for guest in guests) / COSTS.compression <= zswap_mb + 0.01
        for guest in guests:
            assert guest.resident_mb + guest.zswap_mb + guest.disk_mb == pytest.approx(4096)


@each_arm
def test_coarse_steps_find_the_waits_that_fine_ones_do(arm):
    hosts = [restless(seed=1, rows=6)]
    fine = simulate(arm, hosts, 2.5, is_coarse=False)
    assert simulate(arm, hosts, 2.5).waiting == pytest.approx(fine.waiting, rel=0.05)


def test_the_search_says_whether_admission_or_memory_is_the_limit():
    assert highest(MEMLEGO, alike(0.01, 0.01), "total") == (3.7, "admission")
    density, limit = highest(MEMLEGO, alike(0.5, 0.5), "total")
    assert 1 < density < 2
    assert limit == "memory"
    assert highest(STOCK[1], alike(0.5, 0.5), "total") == (1.9, "memory")
    assert highest(STOCK[0], alike(0.01, 0.01), "total")[0] > 4


def test_placement_depends_on_the_seed_and_on_sizes_but_not_on_use():
    machines = restless(seed=0, rows=1, count=200)
    idle = [replace(machine, active=(0,)) for machine in machines]

    def sizes(machines, seed):
        return [[each.ram_mb for each in host] for host in fleet_density.place(machines, seed)]

    assert sizes(machines, 0) == sizes(idle, 0) != sizes(machines, 1)
    assert sum(map(len, sizes(machines, 0))) == 200
    assert len(sizes(machines, 0)) > 1


@pytest.mark.parametrize("machines", [restless(2, rows=4), [Machine(128, (0.5,))]])
def test_the_figures_are_reported_for_both_arms_even_of_a_tiny_trace(machines):
    results = Results(0)
    fleet_density.add_to(results, machines, seeds=1)
    assert results.targets == {"fleet_density": 2.5}
    assert results.figures["fleet_density"] <= results.figures["fleet_density_fit"]
    assert results.figures["fleet_density_stock"] <= results.figures["fleet_density_fit_stock"]


def predict(budget_mb, rows_mb, costs=COSTS, **more):
    sizes = {"ram_mb": 256, "floor_mb": 64, "overhead_mb": 64, "data_mb": 160, "system_mb": 30}
    pages = {f"g{index}": [mb * paging.PAGES_PER_MB for mb in rows_mb] for index in range(6)}
    work = paging.predict(budget_mb=budget_mb, pages=pages, row_s=10, costs=costs, **sizes, **more)
    return work.values()


@pytest.mark.parametrize("arm", [{}, {"kswapd_ahead_mb": 32}], ids=["MemLego", "stock"])
def test_work_is_dropped_only_if_reading_back_makes_it_late(arm):
    rows_mb, slow = [10, 40, 10, 40], paging.Costs(zswap_fault_s=0.02, disk_fault_s=0.02)
    assert set(predict(2048, rows_mb, slow, **arm)) == {paging.Work(1, 0)}
    assert all(each.done == 1 and each.read_mb > 60 for each in predict(960, rows_mb, **arm))
    assert all(each.done < 0.9 for each in predict(960, rows_mb, slow, **arm))


def test_a_guest_that_needs_twice_its_time_does_half_of_its_work_and_a_second_more():
    costs = paging.Costs(touch_s=20 / (100 * paging.PAGES_PER_MB))
    for each in predict(2048, [100] * 4, costs):
        assert each.done == pytest.approx((40 + paging.DEADLINE_S) / 80)


def test_a_row_that_is_larger_than_the_data_is_refused():
    with pytest.raises(ValueError, match="g0 has a row"):
        predict(960, [161])
