# SPDX-License-Identifier: Apache-2.0
"""How many ordinary guests one budget carries, as they replay a trace over data that they keep.

All arms run on the same guests in the same emulated host, and replay the same rows in a round.
"""

import random
from statistics import fmean, median

from memlego_plugin.chunks import PAGES_PER_MB
from memlego_plugin.sandbox.dense import (
    DATA_MB,
    FLOOR_MB,
    MEMLEGO,
    RAM_MB,
    STOCK,
    WITH_DAEMON,
    DenseHost,
)
from memlego_plugin.sandbox.plan import KVM_OVERHEAD_MB
from tests.bench import paging
from tests.bench.results import Results

SEED = 0
STATIC_COUNT = 3
ROW_S = 15
ROWS = 5
WARM_UP_ROW_S = 10
TWICE = 2 * STATIC_COUNT
MOST = 8
ROUNDS = {STATIC_COUNT: 1, TWICE: 3, MOST: 2}
KEPT = 0.95
KEEPING = 0.9
# A guest's kernel needs the rest of its floor.
WITHIN_FLOOR_MB = 24
THRASH_ROW_S = 2
THRASH_ROWS = 12
CONTROL = "all resident"

_ISOLATION_ROUNDS = 2
# The huge pages that an idle guest keeps hot.
_SYSTEM_MB = 48


def run(scratch, accel, kernel, machines):
    with DenseHost(scratch / "host", STATIC_COUNT, kernel) as host:
        results, rounds = Results(host.budget_mb), plan_rounds(machines)

        def replay(arms, numbers):
            for number in numbers:
                # Each arm leaves the host warm for the next, so they take turns in going first.
                for arm in arms[:: -1 if number % 2 else 1]:
                    _replay(results, host, arm, number, rounds[number])
                if len(host.loads) == TWICE and not arms[0].has_daemon:
                    _repeat(results, host, number, rounds[number])

        host.grow_to(STATIC_COUNT)
        replay([STOCK[-1]], range(ROUNDS[STATIC_COUNT]))
        host.grow_to(TWICE)
        # Whichever arm came first would also read back all that filling the guests has pushed out.
        host.replay(dict(zip(host.loads, rounds[0], strict=False)), WARM_UP_ROW_S)
        replay([MEMLEGO, *STOCK], [0])
        stock = min(STOCK, key=lambda arm: results.values(_work(TWICE), arm.name, "waited_s")[0])
        replay([MEMLEGO, stock], range(1, ROUNDS[TWICE]))
        _isolate(results, host, stock)
        host.grow_to(MOST)
        replay([MEMLEGO, stock], range(ROUNDS[MOST]))
        replay([WITH_DAEMON], range(ROUNDS[MOST]))
        if not _keeps_up(results.select(_work(MOST), WITH_DAEMON.name)):
            host.shrink_to(TWICE)
            replay([WITH_DAEMON], range(ROUNDS[MOST]))
    _add_figures(results, stock)
    check_model(results, rounds)
    return results


def plan_rounds(machines):
    """For each round and each guest, its working set in pages, row by row."""
    dice, length = random.Random(SEED), max(len(machine.active) for machine in machines)
    whole = [machine for machine in machines if len(machine.active) == length]
    chosen = dice.sample(whole * -(-MOST // len(whole)), MOST)
    starts = [dice.randrange(max(1, length - ROWS)) for _ in range(max(ROUNDS.values()))]

    def pages(part):
        return round(min(part * RAM_MB, DATA_MB) * PAGES_PER_MB)

    return [[[*map(pages, m.active[at : at + ROWS + 1])] for m in chosen] for at in starts]


def _work(count):
    return f"{count} guests"


def _replay(results, host, arm, number, rows):
    pages = dict(zip(host.loads, rows, strict=False))
    host.use(arm)
    host.settle(pages, ROW_S)
    _measure(results, host, arm.name, number, pages)


def _repeat(results, host, number, rows):
    """Over the pages that were just touched, and with no agent: what is waited is not memory."""
    host.use(STOCK[-1])
    host.rewind()
    _measure(results, host, CONTROL, number, dict(zip(host.loads, rows, strict=False)))


def _measure(results, host, name, number, pages):
    with host.metered() as measures:
        works = host.replay({name: rows[1:] for name, rows in pages.items()}, ROW_S).values()
    done = [round(work.part_done, 3) for work in works]
    results.record(
        _work(len(pages)),
        name,
        round=number,
        done=done,
        least_done=min(done),
        waited_s=round(sum(work.waited_s for work in works), 2),
        **measures,
    )


def _isolate(results, host, stock):
    """One guest works within its floor. Then its neighbours use all of their data as well."""
    own, *neighbours = host.loads
    alone = {own: [WITHIN_FLOOR_MB * PAGES_PER_MB] * THRASH_ROWS}
    thrash = {name: [DATA_MB * PAGES_PER_MB] * THRASH_ROWS for name in neighbours}
    for arm in (stock, MEMLEGO) * _ISOLATION_ROUNDS:
        host.use(arm)
        host.settle(alone, THRASH_ROW_S)
        for work, pages in (("alone", alone), ("beside thrashing", alone | thrash)):
            with host.metered() as measures:
                mine = host.replay(pages, THRASH_ROW_S)[own]
            waited_s = round(mine.waited_s, 2)
            results.record(work, arm.name, done=mine.part_done, waited_s=waited_s, **measures)


def _keeps_up(runs):
    """All the work offered stands for what an uncontended guest does, which is no more."""
    return bool(runs) and fmean(done >= KEPT for run in runs for done in run["done"]) >= KEEPING


def _density(results, arm, rounds):
    def runs(count):
        return [run for run in results.select(_work(count), arm.name) if run["round"] in rounds]

    kept = [STATIC_COUNT]
    for count in (TWICE, MOST):
        if runs(count) and not _keeps_up(runs(count)):
            break
        kept += [count] * bool(runs(count))
    return kept[-1] / STATIC_COUNT


def _add_figures(results, stock):
    every_round = range(max(ROUNDS.values()))
    for name, arm, target in (
        ("density", MEMLEGO, 2),
        ("density_with_daemon", WITH_DAEMON, 2.5),
        ("density_stock", stock, None),
    ):
        rounds = [_density(results, arm, [number]) for number in range(ROUNDS[MOST])]
        results.figure(name, _density(results, arm, every_round), [arm.name], target, rounds=rounds)

    arms = MEMLEGO.name, stock.name
    ours, theirs = (results.values(_work(TWICE), arm, "waited_s") for arm in arms)
    rounds = [one / other for one, other in zip(ours, theirs, strict=True)]
    results.figure("stall_vs_stock", sum(ours) / sum(theirs), arms, at_most=0.5, rounds=rounds)
    control = results.values(_work(TWICE), CONTROL, "waited_s")
    rounds = [one / other for one, other in zip(control, theirs, strict=True)]
    results.figure("control_vs_stock", sum(control) / sum(theirs), arms[1:], rounds=rounds)

    for name, arm, target in (
        ("floor_isolation", MEMLEGO, 0.95),
        ("floor_isolation_stock", stock, None),
    ):
        beside, alone = (results.values(w, arm.name, "done") for w in ("beside thrashing", "alone"))
        rounds = [one / other for one, other in zip(beside, alone, strict=True)]
        results.figure(name, median(rounds), [arm.name], target, rounds=rounds)


def check_model(results, rounds):
    """The fleet benchmark's model of MemLego plays the same rounds."""

    def predict(pages):
        return paging.predict(
            budget_mb=results.budget_mb,
            ram_mb=RAM_MB,
            floor_mb=FLOOR_MB,
            overhead_mb=KVM_OVERHEAD_MB,
            data_mb=DATA_MB,
            system_mb=_SYSTEM_MB,
            pages=dict(enumerate(pages)),
            row_s=ROW_S,
            costs=paging.Costs(),
        ).values()

    ratios, errors = [], []
    for count in (TWICE, MOST):
        for run in results.select(_work(count), MEMLEGO.name):
            pages = rounds[run["round"]][:count]
            works, settling = predict(pages), predict([rows[:1] for rows in pages])
            read_mb = sum(work.read_mb for work in works) - sum(work.read_mb for work in settling)
            ratios.append(read_mb / max(1, run["from_zswap_mb"] + run["from_disk_mb"]))
            errors.append(abs(min(work.done for work in works) - run["least_done"]))
    results.figure("model_reads_vs_real", median(ratios), [MEMLEGO.name], rounds=ratios)
    results.figure("model_work_error", max(errors), [MEMLEGO.name])
