# SPDX-License-Identifier: Apache-2.0
"""Parsing the command line, and turning errors into messages and exit statuses."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from memlego_plugin.cli import (
    bundle,
    demo,
    doctor,
    domain,
    explain,
    flavor,
    group,
    orders,
    report,
    sandbox,
    status,
    top,
)
from memlego_plugin.cli.common import plain
from memlego_plugin.errors import InvalidError, MemLegoError, NoRoomError, UnavailableError

_EXIT_STATUS = {InvalidError: 2, NoRoomError: 3, UnavailableError: 4}


def _parser() -> argparse.ArgumentParser:
    def config_option(default: object) -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument(
            "--config-file",
            type=Path,
            default=default,
            metavar="FILE",
            help="the agent's configuration (default: /etc/memlego/memlego.conf)",
        )
        return parser

    parser = argparse.ArgumentParser(
        prog="memlego",
        description="Let the guests of a libvirt host share its idle RAM.",
        parents=[config_option(None)],
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('memlego')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # The option may come before or after the command.
    for module in (doctor, status, top, explain, report, orders, domain, group, bundle):
        module.register(commands, config_option(argparse.SUPPRESS))
    for module in (flavor, sandbox, demo):
        module.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # What follows "--" is another program's, and argparse would pick at it.
    end = words.index("--") if "--" in words else len(words)
    args = _parser().parse_args(words[:end])
    args.command = [*getattr(args, "command", []), *words[end + 1 :]]
    # So that a sandbox that is half made is cleaned up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return int(args.run(args) or 0)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (MemLegoError, OSError) as error:
        print(f"memlego: {plain(str(error))}", file=sys.stderr)
        return next((n for kind, n in _EXIT_STATUS.items() if isinstance(error, kind)), 1)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
