# SPDX-License-Identifier: Apache-2.0
"""memlego pause | resume | drain"""

import argparse
import sys
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from memlego_plugin.cli.common import Commands, agent, print_json, say
from memlego_plugin.errors import MemLegoError, NoRoomError
from memlego_plugin.spec.values import parse_number

_POLL_S = 0.5
_STAGES = {
    "plain": "has plain RAM and disk",
    "leaving": "is on its way",
    "blocked": "cannot leave yet",
    "no-room": "stays managed",
}


def register(commands: Commands) -> None:
    for name, summary in (
        ("pause", "hold the RAM and burst of one guest, or of all, as they are"),
        ("resume", "end the pause of one guest, or every pause"),
    ):
        parser = commands.add(name, summary, partial(_pause, name))
        parser.add_argument("guest", nargs="?", metavar="GUEST", help="its name or UUID")

    summary = "close the host, and return its guests to plain RAM and disk"
    parser = commands.add("drain", summary, _drain, json=True)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--dry-run", action="store_true", help="only say what it would do")
    choice.add_argument(
        "--cancel", action="store_true", help="open the host, and give guests their specs back"
    )
    parser.add_argument(
        "--timeout",
        default="600",
        metavar="SECONDS",
        help="how long to wait; the agent goes on after that (default: %(default)s)",
    )


def _pause(method: str, args: argparse.Namespace) -> None:
    agent(args).call(method, name=args.guest)
    whom = args.guest or "all guests"
    state = "paused, until 'memlego resume'" if method == "pause" else "on"
    say(f"Resizing of {whom} is {state}.")


def _drain(args: argparse.Namespace) -> None:
    deadline = time.monotonic() + parse_number("--timeout", args.timeout, 0, 86400)
    client = agent(args)
    if args.cancel:
        _show_cancelled(client.call("cancel_drain"), args.json)
        return
    progress, told = client.call("drain_progress" if args.dry_run else "drain"), set[str]()
    while not args.dry_run and (awaited := _awaited(progress)) and time.monotonic() < deadline:
        if not args.json and awaited not in told:
            print(f"Waiting for {awaited}...", file=sys.stderr)
            told.add(awaited)
        time.sleep(_POLL_S)
        progress = client.call("drain_progress")
    if args.json:
        print_json(progress)
    else:
        _show(progress)
    _judge(progress, args.dry_run)


def _awaited(progress: Mapping[str, Any]) -> str | None:
    if not progress["draining"]:
        return None
    if any(guest["stage"] == "leaving" for guest in progress["guests"]):
        return "the guests"
    return "nova-compute to clear Placement" if progress["in_placement"] else None


def _show(progress: Mapping[str, Any]) -> None:
    stages = _STAGES | ({} if progress["draining"] else {"leaving": "would get all its RAM"})
    for guest in progress["guests"]:
        reason = f": {guest['reason']}" if guest["reason"] else "."
        say(f"{guest['name']} {stages[guest['stage']]}{reason}")
    if progress["draining"]:
        print("The host takes no new guests, until 'memlego drain --cancel'.")
    elif not progress["guests"]:
        print("No guest is managed.")


def _judge(progress: Mapping[str, Any], dry_run: bool) -> None:
    stages = [guest["stage"] for guest in progress["guests"]]
    if "no-room" in stages:
        raise NoRoomError(f"the budget has no room for {stages.count('no-room')} of the guests")
    if "blocked" in stages:
        raise MemLegoError(f"{stages.count('blocked')} of the guests cannot leave yet")
    if not dry_run and not progress["draining"]:
        raise MemLegoError("the drain has been cancelled")
    if not dry_run and (awaited := _awaited(progress)):
        raise MemLegoError(f"the drain still waits for {awaited}: run this again to follow it")


def _show_cancelled(result: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(result)
    else:
        print("The host is open.")
        for name, needs_restart in result["needs_restart"].items():
            later = " Its window comes back when it is next stopped and started." * needs_restart
            say(f"{name} is managed again.{later}")
    if failed := result["failed"]:
        reasons = "; ".join(f"{name}: {why}" for name, why in failed.items())
        raise MemLegoError(f"some guests stay unmanaged until this is repeated. {reasons}")
