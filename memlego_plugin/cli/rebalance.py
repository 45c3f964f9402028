# SPDX-License-Identifier: Apache-2.0
"""memlego rebalance"""

import argparse
from collections import defaultdict
from typing import Any

from memlego_plugin.cli.common import Commands, add_cloud_option, agents, print_json, say
from memlego_plugin.cloud import moving, openstack_api, rebalancing
from memlego_plugin.cloud.moving import Result
from memlego_plugin.errors import NoRoomError
from memlego_plugin.policy.rebalance import Guest, Move
from memlego_plugin.spec.values import parse_number

_MOST_AT_ONCE = 100


def register(commands: Commands) -> None:
    summary = "plan the live migrations that would relieve starved hosts, and carry them out"
    parser = commands.add("rebalance", summary, _run, json=True)
    parser.add_argument("--apply", action="store_true", help="carry them out, through nova")
    parser.add_argument(
        "--at-once",
        default="2",
        metavar="N",
        help="how many migrations the cloud may have under way (default: %(default)s)",
    )
    add_cloud_option(parser)


def _run(args: argparse.Namespace) -> None:
    at_once, caller = parse_number("--at-once", args.at_once, 1, _MOST_AT_ONCE), agents(args)
    barred: dict[str, set[str]] = defaultdict(set)
    entries: list[dict[str, Any]] = []
    with openstack_api.connected(args.os_cloud) as cloud:
        # After a refusal there is a new plan, with another host, and at last with another guest.
        for _ in range(rebalancing.MOST_FAILURES + 1):
            situation = rebalancing.survey(cloud, caller)
            plan = situation.plan(barred)
            planned = {
                guest.id: _entry(move, guest, situation.names[guest.id])
                for move in plan.moves
                for guest in move.guests
            }
            entries += planned.values()
            for entry in () if args.json else planned.values():
                _say(entry, f"from {entry['source']} to {entry['destination']}. {entry['reason']}")
            for outcome in moving.carry_out(cloud, situation, plan.moves * args.apply, at_once):
                entry = planned[outcome.server]
                entry["result"], entry["detail"] = outcome.result, outcome.detail
                if not args.json:
                    _say(entry, ": ".join(filter(None, (outcome.result, outcome.detail))))
            failed = [each for each in planned.values() if each["result"] == Result.FAILED]
            for entry in failed:
                barred[entry["uuid"]].add(entry["destination"])
            if not failed:
                break
    unrelieved = {each["source"]: "its migrations have failed" for each in failed} | plan.unrelieved
    if args.json:
        print_json({"moves": entries, "unrelieved": unrelieved})
    elif not entries and not unrelieved:
        say("Nothing needs to move.")
    elif entries and not args.apply:
        say("Nothing has moved. To carry this out, add --apply.")
    if left := {h: why for h, why in unrelieved.items() if h not in situation.waiting}:
        raise NoRoomError("\n".join(f"{host} is not relieved: {why}" for host, why in left.items()))
    for host, why in () if args.json else situation.waiting.items():
        say(f"{host} has to wait: {why}.", one_line=True)


def _entry(move: Move, guest: Guest, name: str) -> dict[str, Any]:
    return {
        "uuid": guest.id,
        "name": name,
        "source": move.source,
        "destination": move.destination,
        "reason": move.reason,
        "held_mb": guest.held_mb,
        "dirty_mb_s": guest.dirty_mb_s,
        "result": "planned",
        "detail": None,
    }


def _say(entry: dict[str, Any], text: str) -> None:
    say(f"{entry['name']} ({entry['uuid']}): {text.rstrip('.')}.", one_line=True)
