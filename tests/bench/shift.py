# SPDX-License-Identifier: Apache-2.0
"""The demo's load, repeated: a static split of the budget against MemLego on the same."""

from contextlib import ExitStack

from memlego_plugin.sandbox import shift
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import up
from tests.bench.results import Results

ROUNDS = 3


def run(scratch, accel, kernel):
    results = Results(shift.BUDGET_MB)
    with ExitStack() as stack:
        sandboxes = {}
        for index, arm in enumerate((shift.STATIC, shift.MEMLEGO)):
            sandbox = sandboxes[arm] = Sandbox(scratch / str(index))
            stack.callback(sandbox.down)
            up(sandbox, arm.plan(f"kernel={kernel}"), accel)
            shift.prepare(sandbox, arm)
        for _ in range(ROUNDS):
            for arm, sandbox in sandboxes.items():
                result = shift.run(sandbox, arm)
                details = {"operations": result.operations, "seconds": round(result.seconds, 1)}
                results.add("redis", arm.name, result.per_second, result.held_mb, **details)
    results.compare("vs_static", "redis", shift.MEMLEGO.name, [shift.STATIC.name], target=3)
    return results
