# SPDX-License-Identifier: Apache-2.0
"""One-guest sandboxes that are all up at once, and idle but for their short turns."""

import random
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from memlego_plugin.sandbox.load import Load
from memlego_plugin.sandbox.meter import Meter
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import up
from tests.bench import slow_disk

ROUNDS = 7
TURN_S = 2

# The kernel lays swap out differently on what it takes for an SSD.
_DISK = """
swapoff -a
echo none >/sys/block/{disk}/queue/scheduler
echo {rotational} >/sys/block/{disk}/queue/rotational
swapon /dev/{disk}
"""


@dataclass(frozen=True)
class Setup:
    name: str
    guest: str
    pool_mb: int = 0
    script: str = ""
    prelude: str = ""
    page_clusters: tuple[int, ...] = (0,)
    """Swap readahead settings to try."""
    has_slow_disk: bool = False

    def arm(self, page_cluster):
        return self.name + f", readahead {1 << page_cluster}" * (len(self.page_clusters) > 1)


def disks(name, keys, is_slow=False):
    return [
        Setup(
            f"{name} as {kind}",
            keys,
            script=_DISK.format(rotational=rotational, disk=slow_disk.NAME if is_slow else "vdb"),
            has_slow_disk=is_slow,
            page_clusters=(0, 3),
        )
        for rotational, kind in enumerate(("SSD", "HDD"))
    ]


def arms(setups):
    return [setup.arm(cluster) for setup in setups for cluster in setup.page_clusters]


@contextmanager
def running(setups, budget_mb, scratch, accel, kernel):
    with ExitStack() as stack:
        sandboxes = {}
        for index, setup in enumerate(setups):
            sandbox = sandboxes[setup] = Sandbox(scratch / str(index))
            stack.callback(sandbox.down)
            guest = f"g:{setup.guest},kernel={kernel}"
            up(sandbox, Plan.checked(budget_mb, setup.pool_mb, [guest]), accel)
            if setup.has_slow_disk:
                slow_disk.plug(sandbox, "g")
            sandbox.run("g", setup.script)
        yield sandboxes


def shuffled(arms, rounds):
    """Each arm once in each round, in a seeded order."""
    dice = random.Random(0)
    for _ in range(rounds):
        yield from dice.sample(list(arms), len(arms))


def measure(results, sandboxes, work, warm_up, command, afterwards=(), rounds=ROUNDS):
    """`command` is one of memlego-load's that takes seconds."""
    with ExitStack() as stack:
        loads = {s: stack.enter_context(Load(box, "g", s.prelude)) for s, box in sandboxes.items()}
        for load in loads.values():
            for step in warm_up:
                load.do(step)
        turns = [(setup, cluster) for setup in sandboxes for cluster in setup.page_clusters]
        dice = random.Random(0)
        tuned = {}
        for _ in range(rounds):
            dice.shuffle(turns)
            for setup, cluster in turns:
                if tuned.get(setup) != cluster:
                    tuned[setup] = cluster
                    sandboxes[setup].run("g", f"echo {cluster} >/proc/sys/vm/page-cluster")
                    # That login pushed pages out; let the work have them back first.
                    loads[setup].do(f"{command} 1")
                with Meter(sandboxes[setup]) as meter:
                    done = loads[setup].do(f"{command} {TURN_S}")
                results.add(work, setup.arm(cluster), done.per_second, meter.peak_mb)
        for load in loads.values():
            for step in afterwards:
                load.do(step)
