# SPDX-License-Identifier: Apache-2.0
"""The headline benchmarks on this machine, as one page to share: make bench-page"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from datetime import date
from importlib.metadata import version
from pathlib import Path

from lxml.html import builder as tag

from memlego_plugin.cli import pages
from memlego_plugin.host import procfs
from memlego_plugin.sandbox.plan import ACCELERATORS
from tests.bench.results import Results

DIRECTORY = Path("build/bench")
HEADLINES = {
    "burst": {
        "vs_native": "Speed on burst RAM, over that on the guest's own",
        "redis_vs_disk_swap": "Redis on burst RAM, over swapping to a disk",
    },
    "swap": {
        "vs_disk": "Swapping to the pool, over swapping to a tuned disk",
        "two_vcpus_vs_one": "Swapping with two vCPUs, over one",
        "full_pool_vs_disk": "Swapping with a full pool, over plain swap",
    },
    "cache": {
        "random_vs_disk": "Random reads from the cache, over the disk",
        "pgbench_vs_disk": "pgbench with the cache, over a disk of 500 IOPS",
        "remote_vs_disk": "Random reads from the remote cache, over such a disk",
    },
    "pipe": {
        "tcp_stream": "A TCP stream through a pipe, over vhost-net",
        "udp_small": "Small datagrams through a pipe, over vhost-net",
        "worst_vs_virtio": "The worst size of TCP writes, over vhost-net",
    },
}


def render(outcomes):
    """From each benchmark's JSON, or None for one that failed. It names no host and no path."""
    ran = [outcome for outcome in outcomes.values() if outcome]
    is_emulated = any(outcome["accelerator"] != "kvm" for outcome in ran)
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    sentences = [
        f"Measured on {date.today()}, on {os.cpu_count()} CPUs ({cpu}) with "
        f"{procfs.ram_mb() >> 10} GiB of RAM and Linux {platform.release()}.",
        "The guests were emulated, so these figures do not predict those under KVM."
        if is_emulated
        else "The guests ran under KVM.",
        "Each figure is a ratio of medians, from interleaved rounds on one memory budget. "
        "The benchmarks' page in MemLego's manual has the methods.",
    ]
    rows = [
        tag.TR(*map(tag.TD, (meaning, f"{name}: {figure}", *_cells(outcome, figure))))
        for name, outcome in outcomes.items()
        for figure, meaning in HEADLINES[name].items()
    ]
    table = tag.TABLE(tag.TR(*map(tag.TH, ("what", "figure", "measured", "target"))), *rows)
    return pages.page(f"MemLego {version('memlego')} on one host", sentences, table)


def _cells(outcome, figure):
    if not outcome:
        return "the benchmark failed", ""
    results = Results(0, **{key: outcome[key] for key in ("figures", "targets", "limits")})
    return results.shown(figure), results.verdict(figure)


def _run(name, accel):
    output = DIRECTORY / f"{name}.json"
    output.unlink(missing_ok=True)
    command = [sys.executable, "-W", "ignore", "-m", "tests.bench", name, f"--accel={accel}"]
    subprocess.run(command, check=False)
    return json.loads(output.read_text()) if output.exists() else None


def main():
    parser = argparse.ArgumentParser(prog="make bench-page", description=__doc__)
    parser.add_argument("--accel", choices=ACCELERATORS, default="auto")
    accel = parser.parse_args().accel
    outcomes = {name: _run(name, accel) for name in HEADLINES}
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    (page := DIRECTORY / "index.html").write_text(render(outcomes))
    print(f"Wrote {page}")
    return not all(outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
