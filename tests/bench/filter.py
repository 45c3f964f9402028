# SPDX-License-Identifier: Apache-2.0
"""What the filter and the weigher add to one scheduling decision, on nova's own objects."""

import logging
import os
import random
import time
from dataclasses import dataclass, field
from statistics import median

from nova.scheduler import filters, weights
from rich import box
from rich.console import Console
from rich.table import Table

from memlego_plugin.nova.scheduler import MemLegoFilter, MemLegoWeigher
from tests.openstack.hosts import arrive, flavor, host, request

HOSTS, INSTANCES, ROUNDS = 1000, 50, 21
TARGET_MS = 50
# The shares of hosts on which an instance has come and one has gone since their last
# report, and of those that are too full. Placement leaves out most of the latter.
CLOUDS = {
    "filter_ms": (0.2, 0.1),
    "filter_ms_all_changed": (1.0, 0.0),
    "filter_ms_all_full": (0.0, 1.0),
}


@dataclass
class Timings:
    runs: list[dict] = field(default_factory=list)

    @property
    def figures(self):
        arms = dict.fromkeys(run["arm"] for run in self.runs)
        return {
            arm: round(median(r["ms"] for r in self.runs if r["arm"] == arm), 1) for arm in arms
        }

    def void_arms(self):
        return []

    def to_json(self):
        return {"figures": self.figures, "targets": {"filter_ms": TARGET_MS}, "runs": self.runs}

    def show(self):
        table = Table("figure", "median", "highest", "target", box=box.SIMPLE_HEAD)
        for arm, ms in self.figures.items():
            highest = max(run["ms"] for run in self.runs if run["arm"] == arm)
            goal = f"< {TARGET_MS}: {'met' if ms < TARGET_MS else 'MISSED'}"
            table.add_row(arm, f"{ms:g}", f"{highest:g}", goal if arm == "filter_ms" else "report")
        Console(width=100).print(table)


def cloud(dice, flavors, changed, full):
    budgets_mb = [50_000 if n < full * HOSTS else 500_000 for n in range(HOSTS)]
    hosts = [
        host(f"h{n}", dice.choices(flavors, k=INSTANCES), mb) for n, mb in enumerate(budgets_mb)
    ]
    for each in dice.sample(hosts, round(changed * HOSTS)):
        del each.instances[dice.choice(list(each.instances))]
        each.num_instances -= 1
        arrive(each, flavor=dice.choice(flavors))
    return hosts


def run(*_):
    # As in production: the filter's summary is written, and its line for each host is not.
    logging.basicConfig(level=logging.INFO, filename=os.devnull)
    dice = random.Random(1)
    sizes = [1024 * n for n in (1, 2, 3, 4, 6, 8, 12, 16)]
    flavors = [flavor(mb, min_mb=mb // part, swap_mb=512) for mb in sizes for part in (2, 4)]
    flavors += [flavor(mb) for mb in sizes]
    clouds = {arm: cloud(dice, flavors, *shares) for arm, shares in CLOUDS.items()}
    filtering, weighing = filters.HostFilterHandler(), weights.HostWeightHandler()
    timings = Timings()

    def measure(arm, step, plugins, hosts):
        wanted = request(flavors[4])
        began = time.perf_counter()
        left = step(plugins, hosts, wanted)
        ms = round((time.perf_counter() - began) * 1000, 2)
        timings.runs.append({"arm": arm, "ms": ms, "hosts_left": len(left)})

    for _ in range(ROUNDS):
        for arm, hosts in clouds.items():
            measure(arm, filtering.get_filtered_objects, [MemLegoFilter()], hosts)
        measure("weigher_ms", weighing.get_weighed_objects, [MemLegoWeigher()], clouds["filter_ms"])
    return timings
