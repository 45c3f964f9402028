# SPDX-License-Identifier: Apache-2.0
"""Simulated: fifty hosts that replay a trace, with the real planner and without. No guest runs."""

import bisect
import random
import time
from statistics import median

from memlego_plugin.policy import rebalance
from memlego_plugin.policy.needs import GuestNeed, HostNeed
from tests.bench import cluster_model
from tests.bench.cluster_model import Cluster
from tests.bench.results import Results

HOSTS = 50
SEEDS = 3
SHORT_WITHOUT = 0.01
LARGE_HOSTS, GUESTS_A_HOST = 1000, 50
_MOST_GUESTS = 12_800
_STEP = 50
# The search tries only these rows of the trace. It does not divide an hour's.
_ONE_ROW_IN = 11


def count_for(guests, short):
    """The fewest guests that are short for that part of their time, with no rebalancing."""

    def is_enough(count):
        return (
            Cluster(guests, HOSTS, count, _ONE_ROW_IN).run(False, most_short=short).short >= short
        )

    counts = range(_STEP, _MOST_GUESTS, _STEP)
    return counts[bisect.bisect(counts, False, key=is_enough)]


def large_cloud(seed, starved_part, floors_part):
    """`floors_part` of the hosts that have RAM to spare have no room for another floor."""
    dice, hosts = random.Random(seed), []
    for index in range(LARGE_HOSTS):
        is_starved, guests = dice.random() < starved_part, []
        for number in range(GUESTS_A_HOST):
            ram_mb = 512 << dice.randrange(6)
            need_mb = round(ram_mb * dice.uniform(0.1, 0.5))
            request, need = (
                cluster_model.request_of(ram_mb),
                GuestNeed(need_mb, 2 * need_mb, need_mb),
            )
            guests.append(rebalance.Guest(f"{index}-{number}", request, need, ram_mb))
        peak_mb = sum(guest.need.at_host_peak_mb for guest in guests)
        room_mb = round(peak_mb * (dice.uniform(0.7, 1) if is_starved else dice.uniform(1.1, 1.8)))
        budget_mb = 0 if dice.random() < floors_part else room_mb
        offer = cluster_model.offer_of(budget_mb, [guest.request for guest in guests])
        need = HostNeed(room_mb, peak_mb, peak_mb, is_starved, is_starved)
        hosts.append(rebalance.Host(str(index), need, offer, guests))
    return hosts


def _time_plans(results):
    clouds = {"3 in 10 starved": (0.3, 0), "and no room for floors": (0.3, 1)}
    for seed in range(SEEDS):
        for arm, parts in clouds.items():
            hosts = large_cloud(seed, *parts)
            began = time.process_time()
            plan = rebalance.plan(hosts)
            seconds = round(time.process_time() - began, 3)
            results.record("plan", arm, 0, plan_s=seconds, moves=len(plan.moves))
    times = [results.values("plan", arm, "plan_s") for arm in clouds]
    slower = max(times, key=median)
    results.figure("plan_s", median(slower), [], at_most=2, rounds=slower)


def run(scratch, accel, kernel, machines):
    results, ratios = Results(0), []
    for seed in range(SEEDS):
        guests = cluster_model.population(machines, _MOST_GUESTS, seed)
        count, shorts = count_for(guests, SHORT_WITHOUT), []
        for arm, rebalances in (("no rebalance", False), ("rebalance", True)):
            cluster = Cluster(guests, HOSTS, count)
            outcome, budget_mb = cluster.run(rebalances), cluster_model.HOST_MB * HOSTS
            shorts.append(outcome.short)
            results.record(
                "trace",
                arm,
                budget_mb,
                budget_mb=budget_mb,
                guests=count,
                sold_over_budget=round(cluster.density, 2),
                short_percent=round(100 * outcome.short, 4),
                migrations_per_guest_day=round(outcome.migrations_per_guest_day, 4),
            )
        ratios.append(shorts[1] / shorts[0])
    results.figure("starved_vs_no_rebalance", median(ratios), [], at_most=0.1, rounds=ratios)
    moves = results.values("trace", "rebalance", "migrations_per_guest_day")
    results.figure("migrations_per_guest_day", median(moves), [], at_most=0.2, rounds=moves)
    _time_plans(results)
    return results
