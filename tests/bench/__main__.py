# SPDX-License-Identifier: Apache-2.0
"""Run one benchmark, print its table and write build/bench/NAME.json."""

import argparse
import importlib
import json
import platform
import shutil
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from memlego_plugin.errors import InvalidError
from memlego_plugin.sandbox import kernels
from memlego_plugin.sandbox.layout import Layout
from memlego_plugin.sandbox.plan import ACCELERATORS
from memlego_plugin.sandbox.up import choose_accel
from tests.bench import trace

BENCHMARKS = (
    "burst",
    "cache",
    "cluster",
    "demand",
    "density",
    "dirty",
    "filter",
    "fleet",
    "guard",
    "hostfs",
    "pipe",
    "scale",
    "shift",
    "swap",
    "vault",
    "wireguard",
)
WITHOUT_GUESTS = ("cluster", "filter", "fleet", "scale")
WITH_TRACE = ("cluster", "density", "fleet")
OUTPUT = Path("build/bench")


@contextmanager
def scratch_for(name):
    """The sandboxes' logs outlive it if the benchmark fails."""
    # Not /tmp, which may be in RAM: the uncached disks must be on a disk.
    with tempfile.TemporaryDirectory(prefix="memlego-bench-", dir="/var/tmp") as scratch:
        try:
            yield Path(scratch)
        except Exception:
            for root in Path(scratch).iterdir():
                if (logs := Layout(root).logs).is_dir():
                    kept = OUTPUT / f"{name}-logs" / root.name
                    shutil.copytree(logs, kept, dirs_exist_ok=True)
                    print(f"A sandbox's logs are in {kept}.", file=sys.stderr)
            raise


def main():
    parser = argparse.ArgumentParser(prog="make bench B=NAME", description=__doc__)
    parser.add_argument("name", type=lambda text: text.strip().lower(), choices=BENCHMARKS)
    parser.add_argument("--accel", choices=ACCELERATORS, default="auto")
    parser.add_argument("--kernel", choices=kernels.SERIES, default=kernels.default_series())
    meaning = f"for {', '.join(WITH_TRACE)}: a real trace's folder, in place of the stand-in"
    parser.add_argument("--trace", type=Path, metavar="DIR", help=meaning)
    args = parser.parse_args()
    if args.trace and args.name not in WITH_TRACE:
        parser.error(f"{args.name} replays no trace: leave out --trace")
    try:
        inputs = [trace.load(args.trace)] if args.name in WITH_TRACE else []
    except InvalidError as error:
        parser.error(str(error))
    accel = "tcg" if args.name in ("density", "hostfs") else choose_accel(args.accel)
    if args.name == "dirty":
        # Only it has both methods.
        args.kernel = kernels.SERIES[-1]
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with scratch_for(args.name) as scratch:
        # Only the one, as each has its own needs: the filter's is nova.
        benchmark = importlib.import_module(f"tests.bench.{args.name}")
        results = benchmark.run(scratch, accel, args.kernel, *inputs)

    output = OUTPUT / f"{args.name}.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    if args.name in WITHOUT_GUESTS:
        accel, args.kernel = "none", None
    facts = {"accelerator": accel, "guest_kernel": args.kernel, "host": platform.platform()}
    if inputs:
        facts["trace"] = args.trace.resolve().name if args.trace else "stand-in"
    output.write_text(json.dumps({"version": 1, **facts, **results.to_json()}, indent=2) + "\n")
    results.show()
    print(f"Accelerator: {accel}{' (emulated)' * (accel == 'tcg')}. Raw runs are in {output}.")
    return 1 if results.void_arms() else 0


sys.exit(main())
