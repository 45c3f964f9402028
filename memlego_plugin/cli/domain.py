# SPDX-License-Identifier: Apache-2.0
"""memlego domain set | unset | freeze"""

import argparse
import subprocess

from memlego_plugin.cli.common import (
    Commands,
    add_spec_options,
    agent,
    command_of,
    say,
    spec_keys,
)
from memlego_plugin.spec.values import parse_number


def register(commands: Commands) -> None:
    actions = commands.group("domain", "manage a libvirt domain")
    parser = actions.add("set", "give a domain a spec, or change the keys named", _set)
    summary = "give a domain back all its RAM, and its definition as it was"
    unset = actions.add("unset", summary, _unset)
    summary = "run a command that saves or moves a trust group's member, such as 'virsh save'"
    freeze = actions.add("freeze", summary, _freeze)
    for each in (parser, unset, freeze):
        each.add_argument("name", metavar="NAME", help="the domain's name or UUID")
    freeze.add_argument("command", nargs="*", metavar="-- COMMAND")
    add_spec_options(parser)
    parser.add_argument(
        "--swap-disk",
        metavar="TARGET",
        help="the disk that has its swap, such as vdb "
        "(default: one with the word 'swap' in its serial or file name)",
    )
    parser.add_argument(
        "--trust-group", metavar="NAME", help="the group to join, with --pipe; '' leaves it"
    )
    parser.add_argument(
        "--cache-disks", metavar="LIST", help="the disks to cache, such as vdb,vdc or all"
    )


def _set(args: argparse.Namespace) -> None:
    keys = spec_keys(args)
    for key in ("trust_group", "cache_disks"):
        if (value := getattr(args, key)) is not None:
            keys[key] = value
    # It may have to wait for a start of the domain.
    client = agent(args, makes_room=True)
    result = client.call("set_spec", name=args.name, keys=keys, swap_disk=args.swap_disk)
    later = " Its devices change when it is next stopped and started." * result["needs_restart"]
    say(f"{args.name} is managed.{later}")
    if parse_number("burst_mb", keys.get("burst_mb", "0")):
        print(
            "Burst needs a NUMA node, with which libvirt refuses 'virsh setmaxmem' and a lower "
            "'setvcpus --maximum'. For those, set --burst-mb 0 first, and the burst again after."
        )


def _unset(args: argparse.Namespace) -> None:
    result = agent(args, makes_room=True).call("unset_spec", name=args.name)
    later = " It leaves the pool now, and its devices go when it stops." * result["needs_restart"]
    say(f"{args.name} is not managed.{later}")


def _freeze(args: argparse.Namespace) -> int:
    command = command_of(args)
    with agent(args, makes_room=True).holding("freeze", name=args.name):
        return subprocess.run(command, check=False).returncode
