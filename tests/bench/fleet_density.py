# SPDX-License-Identifier: Apache-2.0
"""Simulated: how much RAM hosts can sell to the machines of a whole trace. No guest runs."""

import bisect
import random
from dataclasses import dataclass
from statistics import median

from memlego_plugin.conf.options import DEFAULT_OVERHEAD_MB
from memlego_plugin.errors import NoRoomError
from memlego_plugin.policy import admission
from tests.bench import paging
from tests.bench.trace import ROW_S

TARGET = 2.5
MOST_SHORT = 0.001
SEEDS = 3
HOST_MB = 256 << 10
"""At the target density, on average."""
FLOOR_ONE_IN = 4
COSTS = paging.Costs()
_RESERVED_MB = 2048
# The kernel's own record of each page.
_PAGE_MAP_ONE_IN = 64
_DENSITIES = [tenths / 10 for tenths in range(5, 161)]


@dataclass(frozen=True)
class Arm:
    name: str
    host: type[paging.Host]
    zswap_part: float = paging.ZSWAP_PART


MEMLEGO = Arm("MemLego", paging.MemLego)
STOCK = (Arm("stock", paging.Stock), Arm("stock without zswap", paging.Stock, 0))


@dataclass(frozen=True)
class Short:
    """Parts of all guests' time. They do not overlap."""

    unfit: float
    waiting: float

    @property
    def total(self):
        return self.unfit + self.waiting


def place(machines, seed):
    """In a seeded order, each goes to the host that has sold the least, as by nova's weigher."""
    count = max(1, round(_sold_mb(machines) / TARGET / HOST_MB))
    hosts = [[] for _ in range(count)]
    for machine in random.Random(seed).sample(machines, len(machines)):
        min(hosts, key=_sold_mb).append(machine)
    return [host for host in hosts if host]


def _sold_mb(machines):
    return sum(machine.ram_mb for machine in machines)


def _budget_mb(machines, density):
    installed_mb = int(_sold_mb(machines) / density)
    return installed_mb - installed_mb // _PAGE_MAP_ONE_IN - _RESERVED_MB


def is_admitted(hosts, density):
    """Each host has as much swap as it has sold RAM."""
    try:
        for machines in hosts:
            capacity = admission.Capacity(
                _budget_mb(machines, density), 0, DEFAULT_OVERHEAD_MB, _sold_mb(machines), True
            )
            guests = [admission.Commitment(m.ram_mb, m.ram_mb // FLOOR_ONE_IN) for m in machines]
            admission.check_budget(capacity, guests)
            admission.check_backstop(capacity, guests)
    except NoRoomError:
        return False
    return True


def simulate(arm, hosts, density, costs=COSTS, is_enough=lambda short: False, is_coarse=True):
    """Each host has the RAM that gives it this density. It stops early once `is_enough`."""
    models = [
        arm.host(
            _budget_mb(machines, density),
            _sold_mb(machines) / density * arm.zswap_part,
            [*map(_guest, machines)],
            ROW_S,
            costs,
            is_coarse,
        )
        for machines in hosts
    ]
    lengths = [len(machine.active) for machines in hosts for machine in machines]
    all_s, short = sum(lengths) * ROW_S, Short(0.0, 0.0)
    for row in range(max(lengths)):
        for model in models:
            model.play(row)
        unfit_s, waiting_s = sum(m.unfit_s for m in models), sum(m.waiting_s for m in models)
        if is_enough(short := Short(unfit_s / all_s, waiting_s / all_s)):
            break
    return short


def _guest(machine):
    ram_mb, rows_mb = machine.ram_mb, [part * machine.ram_mb for part in machine.active]
    return paging.Guest(ram_mb, ram_mb // FLOOR_ONE_IN, DEFAULT_OVERHEAD_MB, ram_mb, rows_mb)


def _can_start(arm, hosts, density):
    """A stock host has no admission rule, and needs room only for what cannot be paged out."""
    if arm is MEMLEGO:
        return is_admitted(hosts, density)
    return all(
        sum(_guest(machine).fixed_mb for machine in machines) < _budget_mb(machines, density)
        for machines in hosts
    )


def highest(arm, hosts, measure, costs=COSTS, above=0.0, below=_DENSITIES[-1] + 1):
    """The highest density at which that part of `Short` is low enough, and what limits it.

    It passes at `above` and fails at `below`. The search takes it that higher is never better.
    """

    def is_too_much(short):
        return getattr(short, measure) >= MOST_SHORT

    def fails(density):
        return is_too_much(simulate(arm, hosts, density, costs, is_too_much))

    densities = [density for density in _DENSITIES if above < density < below]
    starting = bisect.bisect(densities, False, key=lambda d: not _can_start(arm, hosts, d))
    passing = bisect.bisect(densities, False, hi=starting, key=fails)
    limit = "admission" if passing == starting < len(densities) else "memory"
    return densities[passing - 1] if passing else above, limit


def _measure(results, arm, hosts, seed):
    def record(work, density, **measures):
        # Guests keep all that they have touched, so the hosts are full.
        budget_mb = sum(_budget_mb(machines, density or 1) for machines in hosts)
        results.record(work, arm.name, budget_mb, budget_mb=budget_mb, seed=str(seed), **measures)

    bounds = {"total": {}, "unfit": {}}
    if _can_start(arm, hosts, TARGET):
        short = simulate(arm, hosts, TARGET)
        percents = {f"{key}_percent": round(100 * part, 4) for key, part in vars(short).items()}
        record("trace at target", TARGET, short_percent=round(100 * short.total, 4), **percents)
        for measure, known in bounds.items():
            known["above" if getattr(short, measure) < MOST_SHORT else "below"] = TARGET
    for measure, work in (("total", "trace"), ("unfit", "trace, fit only")):
        density, limit = highest(arm, hosts, measure, **bounds[measure])
        record(work, density, sold_over_installed=density, limited_by=limit)
        if limit == "admission":
            print(f"  {work}, {arm.name}: admission sets this limit, and not memory")
        bounds["unfit"]["above"] = max(density, bounds["unfit"].get("above", 0))


def add_to(results, machines, seeds=SEEDS):
    for seed in range(seeds):
        hosts = place(machines, seed)
        for arm in (MEMLEGO, *STOCK):
            _measure(results, arm, hosts, seed)
        admitted = [density for density in _DENSITIES if is_admitted(hosts, density)]
        results.record(
            "trace",
            "admission rule",
            0,
            seed=str(seed),
            sold_over_installed=max(admitted, default=0),
        )

    def figure(name, work, arms, measure="sold_over_installed", best=max, target=None):
        found = {arm: results.values(work, arm, measure) for arm in arms}
        if medians := [median(values) for values in found.values() if values]:
            results.figure(name, best(medians), arms, at_least=target)

    ours, stock = [MEMLEGO.name], [arm.name for arm in STOCK]
    figure("fleet_density", "trace", ours, target=TARGET)
    figure("fleet_density_stock", "trace", stock)
    figure("fleet_density_fit", "trace, fit only", ours)
    figure("fleet_density_fit_stock", "trace, fit only", stock)
    figure("fleet_density_admitted", "trace", ["admission rule"])
    for part in ("short", "unfit", "waiting"):
        figure(f"fleet_{part}_percent", "trace at target", ours, f"{part}_percent")
        figure(f"fleet_{part}_percent_stock", "trace at target", stock, f"{part}_percent", min)
