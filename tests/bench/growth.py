# SPDX-License-Identifier: Apache-2.0
"""A guest fills 256 MiB: within the headroom of a full host, and on an empty one.

Both hosts are emulated and alike, and one idles while the other is measured. On the full host the
headroom is made again from a neighbour, which is then a donor. It shares the only CPU with the
growth, which slows it on the empty host too. So its requests are also timed after the growth, in
just the seconds in which it gives.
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

_GUESTS = {"grower": 512, "neighbour": 10240}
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
            for step, arms in ((_grow, hosts), (_serve_beside_growth, hosts), (_give, [FULL])):
                held_mb = _fill_up(*hosts[FULL], held_mb)
                for arm in arms:
                    step(results, arm, *hosts[arm])
    _add_figures(results)


def _add_figures(results):
    arms = FULL, EMPTY
    full, empty = (results.rates("growth", arm) for arm in (FULL, EMPTY))
    rounds = [one / other for one, other in zip(full, empty, strict=True)]
    results.figure("growth_vs_native", median(full) / median(empty), arms, 0.9, rounds=rounds)

    for figure, work, arm, target in (
        ("donor_p99", "giving", FULL, 1.5),
        ("donor_p99_beside_growth", "beside growth", FULL, None),
        ("empty_host_p99_beside_growth", "beside growth", EMPTY, None),
    ):
        rounds = [run["p99_us"] / run["alone_p99_us"] for run in results.select(work, arm)]
        assert rounds, "the neighbour gave nothing in any round"
        results.figure(figure, median(rounds), [arm], at_most=target, rounds=rounds)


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


def _latencies_us(donor, seconds):
    # No balloon moves, so the load notes all of them as alone.
    return donor.do(f"redis-latency {seconds}").notes["alone"]


def _record_latencies(results, work, arm, meter, during, alone):
    p99s = {"p99_us": percentile(during, 99), "alone_p99_us": percentile(alone, 99)}
    results.record(work, arm, meter.peak_mb, requests=len(during), budget_mb=BUDGET_MB, **p99s)


def _serve_beside_growth(results, arm, sandbox, loads):
    grower, donor = loads["grower"], loads["neighbour"]
    alone = _latencies_us(donor, _LATENCY_S)
    with _freed_afterwards(sandbox, grower), CgroupMeter(sandbox) as meter:
        grower.begin(f"grab {FILL_MB}")
        during = _latencies_us(donor, _LATENCY_S)
        grower.finish()
    _record_latencies(results, "beside growth", arm, meter, during, alone)


def _give(results, arm, sandbox, loads):
    grower, donor, giving = loads["grower"], loads["neighbour"], []
    alone = _latencies_us(donor, _LATENCY_S)
    with _freed_afterwards(sandbox, grower), CgroupMeter(sandbox) as meter:
        grower.do(f"grab {FILL_MB}")
        swapped_mb = _swapped_mb(sandbox)
        for _ in range(_LATENCY_S):
            latencies = _latencies_us(donor, 1)
            before_mb, swapped_mb = swapped_mb, _swapped_mb(sandbox)
            if swapped_mb > before_mb:
                giving += latencies
    if giving:
        _record_latencies(results, "giving", arm, meter, giving, alone)


@contextmanager
def _freed_afterwards(sandbox, grower):
    """Or the next round would fill memory that the host has given already."""
    before_mb = hands.status(sandbox, "grower")["resident_mb"]
    yield
    grower.do("grab 0")
    hands.until(lambda: hands.status(sandbox, "grower")["resident_mb"] < before_mb + _STEP_MB, 2)
