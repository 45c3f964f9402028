# SPDX-License-Identifier: Apache-2.0
"""The shifting load, repeated: a static split, free page reporting and MemLego on one budget."""

from contextlib import ExitStack

from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import up
from tests.bench import shift_load
from tests.bench.results import Results

ROUNDS = 3


def run(scratch, accel, kernel):
    results = Results(shift_load.BUDGET_MB)
    with ExitStack() as stack:
        sandboxes = {}
        for index, arm in enumerate((shift_load.STATIC, shift_load.STOCK, shift_load.MEMLEGO)):
            sandbox = sandboxes[arm] = Sandbox(scratch / str(index))
            stack.callback(sandbox.down)
            up(sandbox, arm.plan(f"kernel={kernel}"), accel)
            shift_load.prepare(sandbox, arm)
        for _ in range(ROUNDS):
            for arm, sandbox in sandboxes.items():
                result = shift_load.run(sandbox, arm)
                details = {"operations": result.operations, "seconds": round(result.seconds, 1)}
                results.add("redis", arm.name, result.per_second, result.held_mb, **details)
    results.compare(
        "vs_static", "redis", shift_load.MEMLEGO.name, [shift_load.STATIC.name], target=3
    )
    results.compare("vs_stock", "redis", shift_load.MEMLEGO.name, [shift_load.STOCK.name])
    return results
