# SPDX-License-Identifier: Apache-2.0
"""Parsing the command line, and turning errors into messages and exit statuses."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from memlego_plugin.cli.common import Commands, plain
from memlego_plugin.errors import InvalidError, MemLegoError, NoRoomError, UnavailableError

_EXIT_STATUS = {InvalidError: 2, NoRoomError: 3, UnavailableError: 4}
# In the order of the help. Each registers its commands.
_MODULES = """
    doctor status top explain why capacity rebalance report admin domain group bundle flavor adopt
    sandbox demo
"""


def _parser() -> argparse.ArgumentParser:
    summary = "Let the guests of a libvirt host share its idle RAM."
    parser = argparse.ArgumentParser(prog="memlego", description=summary)
    commands = Commands(parser, config=True, metavar="COMMAND")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('memlego')}")
    parser.set_defaults(config_file=None)
    for name in _MODULES.split():
        import_module(f"memlego_plugin.cli.{name}").register(commands)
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
