# SPDX-License-Identifier: Apache-2.0
"""How soon memory comes when it is needed, and what that buys. Each part has its own budget."""

from tests.bench import growth, prefetch, rivals, spike, working_set
from tests.bench.results import Results
from tests.bench.shift_load import BUDGET_MB


def run(scratch, accel, kernel):
    results = Results(BUDGET_MB)
    for part in (spike, growth, prefetch, working_set, rivals):
        part.measure(results, scratch, accel, kernel)
    return results
