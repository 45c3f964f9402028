# SPDX-License-Identifier: Apache-2.0
"""What several commands need."""

import argparse
import json
import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oslo_config import cfg
from rich import box
from rich.console import Console
from rich.table import Table

from memlego_plugin import conf
from memlego_plugin.api.client import TIMEOUT_S, Client
from memlego_plugin.errors import InvalidError, needs_extra

if TYPE_CHECKING:
    from memlego_plugin.api.rpc import Caller

_MOST_NAMES = 5
_ANY_WIDTH = 10_000

SPEC_KEYS = {
    "min_mb": "the floor: the guest is never taken below it",
    "shares": "its weight when memory is contended (default: 1000)",
    "swap_mb": "most of its swap disk that the pool may hold (default: 0)",
    "burst_mb": "RAM beyond its own that it may take from the pool, in 128s (default: 0)",
    "cache_mb": "most of the pool's idle memory that may cache its disks (default: 0)",
    "pipe": "whether it may join a trust group, which host firewalls do not see (default: false)",
}


class Commands:
    """Those under one parser. With `config`, --config-file may come before or after each."""

    def __init__(
        self, parser: argparse.ArgumentParser, config: bool, metavar: str = "ACTION"
    ) -> None:
        self._parsers = parser.add_subparsers(required=True, metavar=metavar)
        self._config = config
        if config:
            _add_config_option(parser)

    def add(
        self,
        name: str,
        summary: str,
        run: Callable[[argparse.Namespace], object],
        *,
        json: bool = False,
        config: bool = True,
    ) -> argparse.ArgumentParser:
        parser = self._parsers.add_parser(name, help=summary, description=summary)
        parser.set_defaults(run=run)
        if config and self._config:
            _add_config_option(parser)
        if json:
            parser.add_argument("--json", action="store_true", help="print it for programs")
        return parser

    def group(self, name: str, summary: str, config: bool = True) -> "Commands":
        return Commands(self._parsers.add_parser(name, help=summary), config)


def _add_config_option(parser: argparse.ArgumentParser) -> None:
    meaning = "the agent's configuration (default: /etc/memlego/memlego.conf)"
    parser.add_argument(
        "--config-file", type=Path, default=argparse.SUPPRESS, metavar="FILE", help=meaning
    )


def add_cloud_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--os-cloud", help="a cloud of clouds.yaml (default: the OS_* variables)")


def add_spec_options(parser: argparse.ArgumentParser) -> None:
    for key, meaning in SPEC_KEYS.items():
        flag = f"--{key.replace('_', '-')}"
        if key == "pipe":
            parser.add_argument(flag, nargs="?", const="true", metavar="true|false", help=meaning)
        else:
            parser.add_argument(flag, metavar="N", help=meaning)


def spec_keys(args: argparse.Namespace) -> dict[str, str]:
    return {key: value for key in SPEC_KEYS if (value := getattr(args, key)) is not None}


def configuration(args: argparse.Namespace, into: cfg.ConfigOpts | None = None) -> conf.Settings:
    return conf.load([args.config_file] if args.config_file else [], conf=into)


def agent(args: argparse.Namespace, makes_room: bool = False) -> Client:
    settings = configuration(args)
    return Client(settings.socket, TIMEOUT_S + makes_room * settings.make_room_timeout_s)


def agents(args: argparse.Namespace) -> "Caller":
    """Of all hosts."""
    with needs_extra("agent"):
        from memlego_plugin.api import rpc  # noqa: PLC0415

    read = cfg.ConfigOpts()
    if not configuration(args, into=read).transport_url:
        raise InvalidError(
            "asking other hosts needs the message broker: set [DEFAULT] transport_url"
        )
    # The error that we raise says it once, and shorter.
    logging.disable()
    return rpc.Caller(rpc.configuration(conf.files_read(read)))


def command_of(args: argparse.Namespace) -> list[str]:
    if not args.command:
        raise InvalidError("there is no command to run: put one after --")
    return list(args.command)


def plain(text: str, one_line: bool = False) -> str:
    """With control characters spelled out, so that no user's or guest's reaches the terminal."""
    kept = "" if one_line else "\n"
    return "".join(c if c.isprintable() or c == kept else ascii(c)[1:-1] for c in text)


def listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def say(text: str, one_line: bool = False) -> None:
    print(plain(text, one_line), flush=True)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def console() -> Console:
    """A pipe or a file takes lines of any length."""
    width = None if sys.stdout.isatty() else _ANY_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


def fits(table: Table) -> bool:
    """Without folding a cell."""
    screen = console()
    return screen.measure(table, options=screen.options.update_width(_ANY_WIDTH)).maximum <= (
        screen.width
    )


def new_table(*words: str, numbers: Iterable[str]) -> Table:
    """With a column for each of those headings."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in words:
        table.add_column(heading, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right")
    return table


def cache_sentence(guest: Mapping[str, Any]) -> str | None:
    if not (cache := guest.get("cache")):
        return None
    if not cache["disks"]:
        return f"{guest['name']} caches no disk."
    return (
        f"{guest['name']} caches in {guest['cache_mb']} MiB: {cache['hits']} hits, "
        f"{cache['misses']} misses, {guest['totals']['cache_revoked_mb']} MiB taken back."
    ) + _remote_sentence(guest.get("remote_cache"))


def _remote_sentence(remote: Mapping[str, Any] | None) -> str:
    if not remote:
        return ""
    if not remote["lender"]:
        return f" It has no remote cache, as {remote['missing_because']}."
    return (
        f" It has {remote['stored_mb']} MiB on {remote['lender']}: {remote['hits']} hits, "
        f"at {remote['latency_us']} µs."
    )


def show(table: Table) -> None:
    console().print(table)
