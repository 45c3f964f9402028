# SPDX-License-Identifier: Apache-2.0
"""On a host at twice its static count, programs in the guests get what the flavor says."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from memlego_plugin.sandbox.load import Load, start_redis
from memlego_plugin.sandbox.meter import CgroupMeter
from tests.guest.paging import OVERHEAD_MB, SLOW_S, kills, knob_mb
from tests.guest.rig import running

pytestmark = [pytest.mark.long, pytest.mark.timeout(2 * SLOW_S)]

RAM_MB = 256
FLOOR_MB = 64
DATA_MB = 150
# Two static guests fit, and these five are admitted.
BUDGET_MB = 704
PROBED = ("stock", "daemon")
FULL = ("stock-full", "daemon-full")
MANAGED = PROBED + FULL
HUGE_PAGES = "echo 64 >/proc/sys/vm/nr_hugepages; cat /proc/sys/vm/nr_hugepages"


@pytest.fixture(scope="module")
def rig():
    keys = f"ram_mb={RAM_MB},kernel=6.12"
    guests = [f"{n}:{keys},min_mb={FLOOR_MB},daemon={n.startswith('daemon')}" for n in MANAGED]
    guests += [f"plain:{keys},daemon=off"]
    with running("unnoticed", BUDGET_MB, 0, *guests, host_swap_mb=1024) as rig:
        for name in MANAGED:
            rig.run(name, "setsid earlyoom -r 0 >/run/earlyoom.log 2>&1 &", SLOW_S)
        yield rig


@pytest.fixture(scope="module")
def loads(rig):
    with ExitStack() as stack:
        loads = {name: stack.enter_context(Load(rig, name)) for name in MANAGED}
        for name in FULL:
            loads[name].do(f"replay-fill {DATA_MB}")
        yield loads


def check_nothing_was_killed(rig):
    assert kills(rig) == 0
    for name in MANAGED:
        script = "grep -c '^oom_kill 0$' /proc/vmstat; pidof earlyoom; cat /run/earlyoom.log"
        assert "sending SIG" not in rig.run(name, script, SLOW_S).replace(
            "sending SIGTERM when", ""
        )


def test_a_guest_sees_as_much_memory_as_an_unmanaged_one(rig, loads):
    assert rig.status()["host"]["cold_mb"] > 0
    for key in ("MemTotal", "MemAvailable"):
        plain_mb = rig.meminfo_mb("plain", key)
        for name in PROBED:
            assert rig.meminfo_mb(name, key) == pytest.approx(plain_mb, rel=0.05)
    # Nor was it otherwise at any time since their boots.
    assert [rig.guest(name)["totals"]["resizes"] for name in PROBED] == [0, 0]


@pytest.mark.parametrize("name", PROBED)
def test_programs_get_what_the_flavor_says(rig, loads, name):
    assert rig.run(name, f"{HUGE_PAGES}; echo 0 >/proc/sys/vm/nr_hugepages", SLOW_S) == "64\n"

    with Load(rig, name) as load:
        load.do("lock")
        load.do("grab 128")
        assert rig.meminfo_mb(name, "Mlocked") >= 128
        load.do("grab 0")

    fill = "dd if=/dev/zero of=/dev/shm/file bs=1M count=96; stat -c %s /dev/shm/file"
    assert int(rig.run(name, f"{fill}; rm /dev/shm/file", SLOW_S)) == 96 << 20

    start_redis(rig, name)
    save = """
    redis() { redis-cli -s /run/redis.sock "$@"; }
    for key in $(seq 8); do redis setrange $key $((8 << 20)) x; done
    redis bgsave
    until redis info persistence | grep -q rdb_bgsave_in_progress:0; do sleep 1; done
    redis info persistence
    redis shutdown nosave
    """
    told = rig.run(name, save, SLOW_S).split()
    assert {"rdb_last_bgsave_status:ok", "rdb_saves:1"} <= set(told)
    check_nothing_was_killed(rig)


@pytest.mark.parametrize("agent", ["up", "killed"])
def test_when_all_peak_at_once_nothing_is_killed_and_every_floor_holds(rig, loads, agent):
    commands = dict.fromkeys(MANAGED, "replay-sweep")
    if agent == "killed":
        rig.kill(rig.paths.agent_pid)
    else:
        commands |= dict.fromkeys(PROBED, f"replay-fill {DATA_MB}")
    least_mb = BUDGET_MB
    with CgroupMeter(rig) as meter, ThreadPoolExecutor() as threads:
        peaks = [threads.submit(loads[name].do, command) for name, command in commands.items()]
        while not all(peak.done() for peak in peaks):
            least_mb = min(least_mb, *(knob_mb(rig, "current", name) for name in FULL))
    assert [peak.result().count for peak in peaks] == [DATA_MB * 256] * len(MANAGED)
    # The kernel reclaims a huge page at a time.
    assert least_mb >= FLOOR_MB + OVERHEAD_MB - 2
    assert meter.peak_mb <= BUDGET_MB
    assert knob_mb(rig, "swap.current", "plain") == 0
    check_nothing_was_killed(rig)
