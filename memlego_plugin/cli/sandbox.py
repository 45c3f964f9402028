# SPDX-License-Identifier: Apache-2.0
"""memlego sandbox up | exec | push | down"""

import argparse
import os
import shlex
import sys
from pathlib import Path

from memlego_plugin.cli.common import Commands, command_of
from memlego_plugin.errors import InvalidError, needs_extra
from memlego_plugin.sandbox.plan import ACCELERATORS, GUEST_KEYS, Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.spec.values import parse_number

_MOST_HOST_SWAP_MB = 64 << 10


def register(commands: Commands) -> None:
    actions = commands.group("sandbox", "run a private host with small real guests", config=False)
    parser = actions.add("up", "start a sandbox, or restart whatever in it has died", _up)
    summary = "run a command in a guest or on the host, passing on its output and exit status"
    run = actions.add("exec", summary, _exec)
    push = actions.add("push", "copy a file into a guest", _push)
    summary = "end the sandbox and delete its guests; the logs stay"
    down = actions.add("down", summary, lambda args: Sandbox(args.dir).down())
    for each in (parser, run, push, down):
        each.add_argument("--dir", type=Path, required=True, help="where the sandbox lives")
    parser.add_argument("--budget-mb", metavar="N", help="for the guests, their QEMUs and the pool")
    parser.add_argument("--pool-mb", metavar="N", help="the pool's part of that (default: 0)")
    parser.add_argument(
        "--guest",
        action="extend",
        nargs="+",
        metavar="NAME:ram_mb=N,min_mb=N[,KEY=V...]",
        help=f"the keys are {', '.join(GUEST_KEYS)}. A guest with no min_mb is unmanaged.",
    )
    parser.add_argument(
        "--host-swap-mb",
        metavar="N",
        help="emulate a host with this much swap and cgroups of its own, as the cold brick needs",
    )
    add_accel_option(parser)
    where = run.add_mutually_exclusive_group(required=True)
    where.add_argument("name", nargs="?", metavar="NAME")
    where.add_argument("--host", action="store_true", help="run it on the sandbox's host")
    run.add_argument("command", nargs="*", metavar="-- COMMAND")
    push.add_argument("name", metavar="NAME")
    push.add_argument("file", type=Path, metavar="FILE")
    push.add_argument("destination", metavar="DESTINATION")


def add_accel_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--accel",
        type=lambda text: text.strip().lower(),
        choices=ACCELERATORS,
        default="auto",
        help="auto is KVM on bare metal, and emulation (tcg) inside a VM",
    )


def _up(args: argparse.Namespace) -> None:
    with needs_extra("sandbox"):
        from memlego_plugin.sandbox.up import up  # noqa: PLC0415

    sandbox = Sandbox(args.dir)
    if args.budget_mb is not None:
        plan = Plan.checked(
            parse_number("--budget-mb", args.budget_mb, least=1),
            parse_number("--pool-mb", args.pool_mb or "0"),
            args.guest or [],
            parse_number("--host-swap-mb", args.host_swap_mb or "0", most=_MOST_HOST_SWAP_MB),
        )
    elif not (args.guest or args.pool_mb or args.host_swap_mb) and (stored := sandbox.stored()):
        plan = stored[0]
    else:
        raise InvalidError("--budget-mb is missing: give it, with a --guest for each guest")
    up(sandbox, plan, args.accel, lambda step: print(f"{step}...", file=sys.stderr))
    print(
        "The sandbox is up. Try:\n"
        f"  memlego status --config-file {shlex.quote(str(sandbox.paths.config))}\n"
        f"  virsh -c {shlex.quote(sandbox.paths.uri)} list"
    )


def _exec(args: argparse.Namespace) -> None:
    sandbox, argv = Sandbox(args.dir), command_of(args)
    command = sandbox.host.command(argv) if args.host else sandbox.command(args.name, argv)
    os.execv(command[0], command)


def _push(args: argparse.Namespace) -> None:
    Sandbox(args.dir).push(args.name, args.file, args.destination)
