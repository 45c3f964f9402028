# SPDX-License-Identifier: Apache-2.0
"""memlego doctor"""

import argparse
from collections import Counter
from pathlib import Path

from memlego_plugin.cli.common import Commands, print_json, say
from memlego_plugin.doctor import checks
from memlego_plugin.doctor.findings import Level

EXIT_FAULTS = 5


def register(commands: Commands) -> None:
    summary = "check this host and its nova configuration, and say how to fix each fault"
    parser = commands.add("doctor", summary, _run, json=True)
    parser.add_argument(
        "--nova-conf",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="a file or a directory; may be repeated, and later ones win (default: nova's own)",
    )
    parser.add_argument(
        "--os-cloud",
        help="a cloud of clouds.yaml whose flavors to check (default: the OS_* variables, if set)",
    )
    parser.add_argument("--strict", action="store_true", help="count warnings as faults")


def _run(args: argparse.Namespace) -> int:
    files = [args.config_file] if args.config_file else []
    findings = list(checks.examine(files, args.nova_conf, args.os_cloud))
    counts = Counter(finding.level for finding in findings)
    if args.json:
        print_json({"findings": [vars(finding) for finding in findings]})
    else:
        for finding in findings:
            say(f"{finding.level:8}{finding.check:13}{finding.text}", one_line=True)
            if finding.fix:
                say(f"{'fix:':>20} {finding.fix}", one_line=True)
        print(f"Faults: {counts[Level.FAULT]}. Warnings: {counts[Level.WARNING]}.")
    return EXIT_FAULTS if counts[Level.FAULT] or (args.strict and counts[Level.WARNING]) else 0
