# SPDX-License-Identifier: Apache-2.0
"""The shifting load: three Redis guests on one budget take turns being busy.

In its turn a guest fills Redis, serves random reads, and then drops the data.
The clock runs throughout, so the time that memory takes to follow is counted.
"""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from memlego_plugin.conf.options import DEFAULT_OVERHEAD_MB
from memlego_plugin.sandbox.load import Load, start_redis
from memlego_plugin.sandbox.meter import Meter
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.sandbox import Sandbox

GUESTS = ("ash", "beech", "cedar")
BUDGET_MB = 1280
POOL_MB = 64
RAM_MB = 736
FLOOR_MB = 144
STATIC_MB = BUDGET_MB // len(GUESTS) - DEFAULT_OVERHEAD_MB
DATA_MB = 520
TURN_S = 45

_SWAP_DISK_MB = 1024


@dataclass(frozen=True)
class Arm:
    name: str
    pool_mb: int
    keys: str
    tuning: str = ""
    """Shell to run in each guest."""
    admitted_mb: int = BUDGET_MB
    """What the agent is told. Every arm is metered against the budget."""

    def plan(self, extra_keys: str = "") -> Plan:
        keys = f"{self.keys},swap_disk_mb={_SWAP_DISK_MB},{extra_keys}"
        return Plan.checked(self.admitted_mb, self.pool_mb, [f"{name}:{keys}" for name in GUESTS])


# Readahead only wastes I/O on reads as random as these.
STATIC = Arm("static split", 0, f"ram_mb={STATIC_MB}", "echo 0 >/proc/sys/vm/page-cluster")
# A guest whose floor is all of its RAM has free page reporting, and its balloon never moves.
# Redis leaves a page in use in most blocks of 2 MiB, so smaller ones must be reported too.
STOCK = Arm(
    "stock",
    0,
    f"ram_mb={RAM_MB},min_mb={RAM_MB},daemon=off",
    "echo 4 >/sys/module/page_reporting/parameters/page_reporting_order\n",
    admitted_mb=len(GUESTS) * (RAM_MB + DEFAULT_OVERHEAD_MB),
)
MEMLEGO = Arm("MemLego", POOL_MB, f"ram_mb={RAM_MB},min_mb={FLOOR_MB},swap_mb={POOL_MB}")


@dataclass
class Result:
    arm: Arm
    operations: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    held_mb: int = 0
    """The most that the QEMUs and the pool held at once."""

    @property
    def per_second(self) -> float:
        return sum(self.operations.values()) / self.seconds


def prepare(sandbox: Sandbox, arm: Arm) -> None:
    for name in GUESTS:
        start_redis(sandbox, name, arm.tuning)


def run(sandbox: Sandbox, arm: Arm) -> Result:
    """Give each guest one turn."""
    result = Result(arm)
    with ExitStack() as stack:
        loads = {name: stack.enter_context(Load(sandbox, name)) for name in GUESTS}
        for load in loads.values():
            load.do(f"redis-resize {DATA_MB}")
        meter = stack.enter_context(Meter(sandbox))
        began = time.monotonic()

        # The next guest does not wait while the last one drops its data.
        for busy in GUESTS:
            result.operations[busy] = loads[busy].do(f"redis-serve {TURN_S}").count
            loads[busy].begin("redis-flush")
        result.seconds = time.monotonic() - began
        for load in loads.values():
            load.finish()
    result.held_mb = meter.peak_mb
    return result
