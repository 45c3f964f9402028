# SPDX-License-Identifier: Apache-2.0
"""Guarded allocation in a real guest."""

import os
import re
import signal

import pytest

from memlego_plugin.sandbox.load import Load, start_redis
from tests.guards.programs import Outcome, outcome, outcomes

ABORTED = 128 + signal.SIGABRT
NAMED = r"allocation \d+ \({size} bytes at 0x\w+, made by make_buffer \(overflow\+0x\w+\)\)"
AT_ONCE = r"byte {past} past its end is being written by run_over \(overflow\+0x\w+\)"
LATER = "byte {past} past its end has been written"


def guarded(n, words):
    return f"MEMLEGO_GUARD={n} LD_PRELOAD=libmemlego-guard.so overflow {words}"


def test_a_guard_page_stops_an_overflow_at_once_and_a_canary_tells_later(host):
    cases = {
        guarded(1, "heap 64 65"): ("", AT_ONCE, 1),
        guarded(1, "handler 64 65"): ("", AT_ONCE, 1),
        guarded(1, "heap 1000000 2000000"): ("", AT_ONCE, 1),
        guarded(1, "heap 61 99"): ("", AT_ONCE, 4),
        guarded(1, "heap 61 62"): ("written", LATER, 1),
        guarded(0, "heap 64 65"): ("written", LATER, 1),
        guarded(0, "heap 64 9000"): ("written", LATER, 1),
        guarded(0, "leak 64 65"): ("written", LATER, 1),
        guarded(0, "check 64 65"): ("written 1", LATER, 1),
    }
    for command, found in outcomes(host, list(cases)).items():
        output, how, past = cases[command]
        report = f"memlego: overflow of {NAMED}: {how}".format(size=command.split()[-2], past=past)
        assert (found.status, found.output) == (ABORTED, output), command
        assert re.match(report, found.errors), command


def test_other_faults_are_named_or_passed_on(host):
    twice, inside, handled, wild = outcomes(
        host, [guarded(1, f"{way} 64") for way in ("twice", "inside", "crash", "wild")]
    ).values()
    assert (twice.status, "is freed or resized again" in twice.errors) == (ABORTED, True)
    assert (inside.status, "not the start of allocation" in inside.errors) == (ABORTED, True)
    assert handled == Outcome(signal.SIGSEGV, "", "")
    assert (wild.status, "memlego" in wild.errors) == (128 + signal.SIGSEGV, False)


def test_one_allocation_in_n_is_guarded_while_the_kernel_has_mappings(host):
    def count(n, allocations):
        found = outcome(host, guarded(n, f"count {allocations}"))
        return int(found.output.split()[0]), found.errors

    assert count(0, 2000) == (0, "")
    assert count("' 1\r'", 2000) == (2000, "")
    # Six standard deviations.
    assert 385 < count(4, 2000)[0] < 615
    host.run("g", "echo 3000 >/proc/sys/vm/max_map_count")
    guards, errors = count(1, 2000)
    host.run("g", "echo 65530 >/proc/sys/vm/max_map_count")
    assert (990 < guards <= 1000, errors.count("raise vm.max_map_count")) == (True, 1)


def test_a_bad_setting_is_named(host):
    for found in outcomes(host, [guarded(n, "heap 1") for n in ("often", "-1", "1/8")]).values():
        assert (found.status, found.output) == (os.EX_SOFTWARE, "")
        assert re.match("memlego: MEMLEGO_GUARD is '.+': give N", found.errors)


def test_a_segment_has_both_and_only_if_asked(host):
    host.until_bricks("g", "balloon", "demand", "swap", "pipe")
    fits, canary, page, unasked = outcomes(
        host,
        [
            *(f"MEMLEGO_GUARD=100 overflow segment 5000 {n}" for n in (5000, 5001, 9000)),
            "overflow segment 5000 5001",
        ],
    ).values()
    assert fits == unasked == Outcome(0, "written freed", "")
    named = r"memlego: overflow of segment 'ledger\?' \(5000 bytes at 0x\w+\): "
    assert (canary.status, canary.output, page.status, page.output) == (
        *(ABORTED, "written"),
        *(ABORTED, ""),
    )
    assert re.match(named + LATER.format(past=1), canary.errors)
    assert re.match(named + AT_ONCE.format(past=8192 - 5000 + 1), page.errors)


@pytest.mark.long
def test_redis_runs_on_it(host):
    start_redis(host, "g", "export MEMLEGO_GUARD=16 LD_PRELOAD=libmemlego-guard.so")
    host.run("g", "grep libmemlego-guard /proc/$(pidof redis-server)/maps")
    with Load(host, "g") as load:
        load.do("redis-resize 20")
        assert load.do("redis-get 1").count
    host.run("g", "redis-cli -s /run/redis.sock save; redis-cli -s /run/redis.sock shutdown")
