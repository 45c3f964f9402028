# SPDX-License-Identifier: Apache-2.0
"""How soon memory comes when it is needed, and what that buys. Each part has its own budget."""

from memlego_plugin.sandbox.shift import BUDGET_MB
from tests.bench import prefetch, rivals, spike, working_set
from tests.bench.results import Results


def run(scratch, accel, kernel):
    results = Results(BUDGET_MB)
    for part in (spike, prefetch, working_set, rivals):
        part.measure(results, scratch, accel, kernel)
    return results
