# SPDX-License-Identifier: Apache-2.0
"""Known hot sets of anonymous and of file pages, among as many cold ones."""

from contextlib import ExitStack
from statistics import median

from memlego_plugin.bricks.demand.brick import CALM_SCAN_MS
from memlego_plugin.sandbox.load import Load
from memlego_plugin.sandbox.meter import Meter
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import up
from tests.bench import hands

RAM_MB = 768
BUDGET_MB = RAM_MB + 80
HELD_MB = 256
# Hot anonymous MiB, hot file MiB, and how the file is used.
CASES = ((48, 160, "read"), (160, 48, "read"), (96, 96, "map"))
# A page is cold after two whole periods, and the load begins in the middle of one.
# A fourth allows for the scans themselves, which wait for the load.
SETTLE_S = 4 * CALM_SCAN_MS // 1000


def measure(results, scratch, accel, kernel):
    sandbox = Sandbox(scratch / "working-set")
    with ExitStack() as stack:
        stack.callback(sandbox.down)
        guest = f"g:ram_mb={RAM_MB},min_mb={RAM_MB},swap_disk_mb=512,kernel={kernel}"
        up(sandbox, Plan.checked(BUDGET_MB, 0, [guest]), accel)
        pages, file = (stack.enter_context(Load(sandbox, "g")) for _ in range(2))
        pages.do(f"resize {HELD_MB}")
        file.do(f"file-resize {HELD_MB}")
        for anon_mb, file_mb, how in CASES:
            pages.do(f"focus {anon_mb}")
            file.do(f"file-focus {file_mb}")
            with Meter(sandbox) as meter:
                pages.begin(f"touch {SETTLE_S + 2}")
                file.do(f"file-{how} {SETTLE_S}")
                found = hands.status(sandbox, "g")["working_set"]
                pages.finish()
            for kind, true_mb in (("anon", anon_mb), ("file", file_mb)):
                found_mb = found[f"{kind}_mb"]
                measures = {"found_mb": found_mb, "error": abs(found_mb / true_mb - 1)}
                measures |= {"true_mb": true_mb, "file_use": how, "budget_mb": BUDGET_MB}
                results.record("working set", kind, meter.peak_mb, **measures)

    errors = {kind: results.values("working set", kind, "error") for kind in ("anon", "file")}
    results.figure("wss_error", max(map(median, errors.values())), errors, at_most=0.1)
    results.figure("wss_error_worst", max(map(max, errors.values())), errors)
