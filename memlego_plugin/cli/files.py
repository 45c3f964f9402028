# SPDX-License-Identifier: Apache-2.0
"""memlego files"""

from pathlib import Path

from memlego_plugin.cli.common import Commands

_FILES = Path(__file__).parents[1] / "files"


def register(commands: Commands) -> None:
    summary = "print the directory that has this release's etc/ and host-module/"
    parser = commands.add_parser("files", help=summary, description=summary)
    parser.set_defaults(run=lambda _: print(_FILES))
