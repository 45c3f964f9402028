# SPDX-License-Identifier: Apache-2.0
"""memlegofs against tmpfs, in an emulated host: access to granted memory, grants and revokes."""

import json
from statistics import median

from memlego_plugin.sandbox import emulator
from tests import host_module
from tests.bench.hostfs_arms import ARMS, GRANT_MB
from tests.bench.results import Results


def run(_scratch, _accel, kernel):
    results = Results(GRANT_MB)
    with host_module.booted(emulator.kernel(kernel), ram_mb=1024, swap_mb=1) as host:
        for line in host.run_module("tests.bench.hostfs_arms").splitlines():
            results.record(**json.loads(line))
    results.compare("touch_vs_tmpfs", "touch", "memlegofs", ["tmpfs"], target=0.95)
    results.compare("first_touch_vs_tmpfs", "first touch", "memlegofs", ["tmpfs"])
    for work in ("grant", "revoke"):
        for arm in ARMS:
            results.figure(f"{arm}_{work}_ms", median(results.values(work, arm, "ms")), [arm])
    return results
