# SPDX-License-Identifier: Apache-2.0
"""A guest fills 256 MiB: within the headroom of a full host, and on an empty one.

Both hosts are emulated and alike, and one idles while the other is measured.
"""

from contextlib import ExitStack
from statistics import median

from memlego_plugin.policy import cold
from memlego_plugin.sandbox.load import Load
from memlego_plugin.sandbox.meter import CgroupMeter
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import up
from tests.bench import hands

FILL_MB = 256
BUDGET_MB = 4608
"""Its least headroom has room for that."""
ROUNDS = 5
FULL, EMPTY = "full host", "empty host"

_GUESTS = {"grower": 512, "neighbour": 6144}
_STEP_MB = 64


def measure(results, scratch, accel, kernel):
    guests = [f"{n}:ram_mb={mb},min_mb=128,daemon=off,kernel={kernel}" for n, mb in _GUESTS.items()]
    with ExitStack() as stack:
        hosts = {}
        for arm in (EMPTY, FULL):
            sandbox = Sandbox(scratch / f"growth-{len(hosts)}")
            stack.callback(sandbox.down)
            up(sandbox, Plan.checked(BUDGET_MB, 0, guests, sum(_GUESTS.values())))
            hosts[arm] = sandbox, {n: stack.enter_context(Load(sandbox, n)) for n in _GUESTS}
        held_mb = 0
        for _ in range(ROUNDS):
            held_mb = _fill_up(*hosts[FULL], held_mb)
            for arm, (sandbox, loads) in hosts.items():
                _grow(results, arm, sandbox, loads["grower"])
    full, empty = (results.rates("growth", arm) for arm in (FULL, EMPTY))
    rounds = [one / other for one, other in zip(full, empty, strict=True)]
    results.figure("growth_vs_native", median(full) / median(empty), hosts, 0.9, rounds=rounds)


def _spare_mb(sandbox):
    host = sandbox.status()["host"]
    return BUDGET_MB - host["used_mb"] - host["headroom_mb"]


def _fill_up(sandbox, loads, held_mb):
    """Until nothing but the headroom is free. Returns what the neighbour holds then."""
    assert cold.headroom_mb(BUDGET_MB) >= FILL_MB
    if (spare_mb := _spare_mb(sandbox)) > 0:
        held_mb += spare_mb
        loads["neighbour"].do(f"resize {held_mb}")
    hands.until(lambda: _spare_mb(sandbox) > -_STEP_MB // 2, pause_s=2)
    return held_mb


def _grow(results, arm, sandbox, load):
    before_mb = hands.status(sandbox, "grower")["resident_mb"]
    with CgroupMeter(sandbox) as meter:
        seconds = load.do(f"grab {FILL_MB}").seconds
    results.add("growth", arm, FILL_MB / seconds, meter.peak_mb, budget_mb=BUDGET_MB)
    load.do("grab 0")
    # Or the next round would fill memory that the host has given already.
    hands.until(lambda: hands.status(sandbox, "grower")["resident_mb"] < before_mb + _STEP_MB, 2)
