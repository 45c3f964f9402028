# SPDX-License-Identifier: Apache-2.0
"""What several commands need."""

import argparse
from typing import TYPE_CHECKING, TypeAlias

from memlego_plugin import conf
from memlego_plugin.errors import InvalidError
from memlego_plugin.service.client import TIMEOUT_S, Client

if TYPE_CHECKING:
    Commands: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = object


def agent(args: argparse.Namespace, makes_room: bool = False) -> Client:
    settings = conf.load([args.config_file] if args.config_file else [])
    return Client(settings.socket, TIMEOUT_S + makes_room * settings.make_room_timeout_s)


def command_of(args: argparse.Namespace) -> list[str]:
    if not args.command:
        raise InvalidError("there is no command to run: put one after --")
    return list(args.command)


def plain(text: str) -> str:
    """With control characters spelled out, so that no user's or guest's reaches the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
