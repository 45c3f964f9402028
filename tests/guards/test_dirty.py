# SPDX-License-Identifier: Apache-2.0
"""Dirty-page tracking in a real guest, against known patterns."""

import json
import re
import subprocess
from contextlib import contextmanager

from memlego_plugin.sandbox import kernels
from tests.guards.programs import Outcome, outcome, outcomes

PAGES = 2048
BEST, SCAN, SOFT = 0, 1, 2
# With Yama's usual setting, and with no right to userfaultfd's faults in the kernel.
AS_NOBODY = "echo 1 >/proc/sys/kernel/yama/ptrace_scope; /usr/bin/setpriv --reuid=65534 sh -c"


def test_no_written_page_is_missed_by_either_method(host, kernel):
    host.until_bricks("g", "balloon", "demand", "swap", "pipe")
    best, scan, soft = outcomes(
        host, [f"{AS_NOBODY} 'writer {BEST}'", f"writer {SCAN}", f"{AS_NOBODY} 'writer {SOFT}'"]
    ).values()
    has_scan = kernel != kernels.SERIES[0]
    assert best == Outcome(0, "scan" if has_scan else "soft", "")
    assert scan == Outcome(0, "scan" if has_scan else "EOPNOTSUPP", "")
    assert soft == Outcome(0, "soft", "")


@contextmanager
def writer(rig):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(rig.command("g", ["writer"]), **pipes) as process:

        def write_every(step):
            process.stdin.write(f"{step}\n")
            assert process.stdout.readline()

        yield *map(int, process.stdout.readline().split()), write_every


def test_the_command_gives_what_another_process_wrote_since_it_was_last_run(host):
    def written():
        report = json.loads(host.run("g", f"memlego-guest dirty {pid} --json --ranges"))
        pages = [n for r in report["ranges"] for n in range(r["start"] >> 12, r["end"] >> 12)]
        assert len(pages) == report["written_pages"] + report["assumed_pages"]
        rate = report["written_pages"] / report["seconds"]
        assert abs(report["pages_per_second"] - rate) <= 0.1 + rate / 50
        return [n - (area >> 12) for n in pages if 0 <= n - (area >> 12) < PAGES]

    with writer(host) as (pid, area, write_every):
        assert written() == list(range(PAGES))
        write_every(7)
        assert written() == list(range(0, PAGES, 7))
        assert written() == []
        lines = host.run("g", f"memlego-guest dirty ' {pid} ' --interval 0.1 --count 2")
        # When a thread goes on, the kernel writes to its rseq area.
        assert re.fullmatch(r"((0 pages|1 page) written in .* MiB/s\n){2}", lines)
        write_every(1)


def test_the_command_names_what_is_wrong(host):
    cases = {
        "": (2, "give the id of one process"),
        "redis": (2, "the process id is 'redis'"),
        "1 --interval 0": (2, "--interval is '0'"),
        "1 --count 2": (2, "--count needs --interval"),
        "1 --quickly": (2, "'--quickly' is no option"),
        "4000000": (1, "process 4000000: there is none"),
        "2": (1, "process 2: there is none, or it has no memory"),
    }
    found = outcomes(host, [f"memlego-guest dirty {words}" for words in cases]).values()
    for (status, message), each in zip(cases.values(), found, strict=True):
        assert (each.status, message in each.errors) == (status, True), each
    assert (
        "needs root" in outcome(host, "/usr/bin/setpriv --reuid=65534 memlego-guest dirty 1").errors
    )


def test_an_emulated_guest_with_a_window_is_sampled_and_runs_on(host):
    assert "dirty MiB/s" in host.cli("status", "--dirty-rate").stdout
    assert "dirty_rate" not in host.guest("g")
    host.run("g", "true")
