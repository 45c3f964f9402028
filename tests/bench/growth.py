# SPDX-License-Identifier: Apache-2.0
"""A guest fills 256 MiB: within the headroom of a full host, and on an empty one.

Both hosts are emulated and alike, and one idles while the other is measured. On the full host the
headroom is made again from a neighbour, which is then a donor.
"""

from contextlib import ExitStack, contextmanager
from statistics import median

from memlego_plugin.policy import cold
from memlego_plugin.sandbox.layout import MACHINES_CGROUP
from memlego_plugin.sandbox.load import Load, start_redis
from memlego_plugin.sandbox.meter import CgroupMeter
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import up
from tests.bench import hands
from tests.bench.results import percentile

FILL_MB = 256
BUDGET_MB = 4608
"""Its least headroom has room for that."""
ROUNDS = 5
FULL, EMPTY = "full host", "empty host"

_GUESTS = {"grower": 512, "neighbour": 8192}
_STEP_MB = 64
_LATENCY_S = 6


def measure(results, scratch, accel, kernel):
    guests = [f"{n}:ram_mb={mb},min_mb=128,daemon=off,kernel={kernel}" for n, mb in _GUESTS.items()]
    with ExitStack() as stack:
        hosts = {}
        for arm in (EMPTY, FULL):
            sandbox = Sandbox(scratch / f"growth-{len(hosts)}")
            stack.callback(sandbox.down)
            up(sandbox, Plan.checked(BUDGET_MB, 0, guests, sum(_GUESTS.values())))
            start_redis(sandbox, "neighbour")
            loads = {name: stack.enter_context(Load(sandbox, name)) for name in _GUESTS}
            loads["neighbour"].do("redis-resize 8")
            loads["neighbour"].do("redis-get 1")
            hosts[arm] = sandbox, loads
        held_mb = 0
        for _ in range(ROUNDS):
            for step in (_grow, _give):
                held_mb = _fill_up(*hosts[FULL], held_mb)
                for arm, host in hosts.items():
                    step(results, arm, *host)
    _add_figures(results)


def _add_figures(results):
    arms = FULL, EMPTY
    full, empty = (results.rates("growth", arm) for arm in (FULL, EMPTY))
    rounds = [one / other for one, other in zip(full, empty, strict=True)]
    results.figure("growth_vs_native", median(full) / median(empty), arms, 0.9, rounds=rounds)

    both = zip(*(results.select("cold donor", arm) for arm in arms), strict=True)
    giving = [(full, empty) for full, empty in both if full["given_mb"] > 0]
    assert giving, "the neighbour gave nothing in any round"
    own = [full["giving_p99_us"] / full["alone_p99_us"] for full, _ in giving]
    results.figure("donor_p99", median(own), arms, at_most=1.5, rounds=own)
    other = [full["giving_p99_us"] / empty["giving_p99_us"] for full, empty in giving]
    results.figure("donor_p99_vs_empty_host", median(other), arms, rounds=other)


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


def _grow(results, arm, sandbox, loads):
    with _freed_afterwards(sandbox, loads["grower"]), CgroupMeter(sandbox) as meter:
        seconds = loads["grower"].do(f"grab {FILL_MB}").seconds
    results.add("growth", arm, FILL_MB / seconds, meter.peak_mb, budget_mb=BUDGET_MB)


def _swapped_mb(sandbox):
    """Of the neighbour. A resting agent's status is seconds behind."""
    return int(sandbox.run(None, f"cat {MACHINES_CGROUP}/*neighbour*/memory.swap.current")) >> 20


def _give(results, arm, sandbox, loads):
    """The donor's requests, from the start of the growth, and before it."""
    grower, donor, command = loads["grower"], loads["neighbour"], f"redis-latency {_LATENCY_S}"
    # No balloon moves, so the load notes all of them as alone.
    notes = {"alone": donor.do(command).notes["alone"]}
    before_mb = _swapped_mb(sandbox)
    with _freed_afterwards(sandbox, grower), CgroupMeter(sandbox) as meter:
        grower.begin(f"grab {FILL_MB}")
        notes["giving"] = donor.do(command).notes["alone"]
        given_mb = _swapped_mb(sandbox) - before_mb
        grower.finish()
    measures = {f"{key}_p99_us": percentile(values, 99) for key, values in notes.items()}
    measures |= {"given_mb": given_mb, "budget_mb": BUDGET_MB}
    results.record("cold donor", arm, meter.peak_mb, **measures)


@contextmanager
def _freed_afterwards(sandbox, grower):
    """Or the next round would fill memory that the host has given already."""
    before_mb = hands.status(sandbox, "grower")["resident_mb"]
    yield
    grower.do("grab 0")
    hands.until(lambda: hands.status(sandbox, "grower")["resident_mb"] < before_mb + _STEP_MB, 2)
