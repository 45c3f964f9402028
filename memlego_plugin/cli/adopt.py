# SPDX-License-Identifier: Apache-2.0
"""memlego adopt"""

import argparse
import time
from collections.abc import Sequence

from memlego_plugin.cli import times
from memlego_plugin.cli.common import (
    Commands,
    add_cloud_option,
    agents,
    new_table,
    plain,
    print_json,
    say,
    show,
)
from memlego_plugin.cloud import adopting, hosts, openstack_api
from memlego_plugin.cloud.adopting import Change
from memlego_plugin.errors import InvalidError, MemLegoError, NotFoundError, suggest
from memlego_plugin.spec.values import clean

_CHOICES = "flavor", "project", "host"


def register(commands: Commands) -> None:
    summary = "give floors to instances of ordinary flavors, with no resize and no reboot"
    parser = commands.add("adopt", summary, _run, json=True)
    parser.add_argument("server", nargs="*", metavar="SERVER", help="its name or ID")
    for kind in _CHOICES:
        meaning = f"only instances of this {kind}; may be repeated"
        parser.add_argument(f"--{kind}", action="append", default=[], metavar="NAME", help=meaning)
    parser.add_argument("--all", action="store_true", help="every instance of the cloud")
    how = parser.add_mutually_exclusive_group(required=True)
    how.add_argument("--fraction", metavar="PART", help="of each one's RAM, such as 0.25 or 25%%")
    how.add_argument("--observed", action="store_true", help="the floor that 'report' suggests")
    how.add_argument("--undo", action="store_true", help="give them all of their RAM again")
    parser.add_argument(
        "--since", default="14d", metavar="TIME", help="for --observed (default: %(default)s)"
    )
    parser.add_argument(
        "--least-record",
        default="1d",
        metavar="SPAN",
        help="for --observed: how long an instance must have been seen (default: %(default)s)",
    )
    parser.add_argument("--dry-run", action="store_true", help="only say what would be done")
    add_cloud_option(parser)


def _run(args: argparse.Namespace) -> None:
    choices = [[*map(clean, getattr(args, kind))] for kind in ("server", *_CHOICES)]
    if any(choices) == args.all:
        raise InvalidError("say which instances: by name, --flavor, --project or --host, or --all")
    now, floors = time.time(), None
    if args.fraction is not None:
        floors = adopting.by_fraction(_fraction(args.fraction))
    since = times.parse("--since", args.since, now)
    least_s = now - times.parse("--least-record", args.least_record, now)
    caller = agents(args)
    if args.observed:
        floors = adopting.by_journal(caller, since, round(least_s / 60))
    with openstack_api.connected(args.os_cloud) as cloud:
        found = {host.name: host for host in hosts.survey(cloud, caller)}
        for name in sorted(set(choices[-1]) - found.keys()):
            fix = suggest(name, found) if len(found) <= 20 else "see 'memlego capacity'"
            raise NotFoundError(f"the cloud has no host {name[:80]!r}: {fix}")
        servers = adopting.select(cloud, *choices)
    changes = adopting.carry_out(caller, found, servers, floors, args.dry_run)
    if args.json:
        print_json({"dry_run": args.dry_run, "instances": [vars(each) for each in changes]})
    else:
        _show(changes, args.dry_run)
    if refused := sum(bool(each.refusal) for each in changes):
        raise MemLegoError(f"{refused} of {len(changes)} instances are left as they are")


def _fraction(text: str) -> float:
    number = clean(text).removesuffix("%")
    try:
        fraction = float(number) / (100 if number != clean(text) else 1)
    except ValueError:
        fraction = 0.0
    if not 0 < fraction <= 1:
        raise InvalidError(f"--fraction {text[:80]!r} is no part of a whole: write 0.25 or 25%")
    return fraction


def _show(changes: Sequence[Change], dry_run: bool) -> None:
    done = [each for each in changes if not each.refusal and each.min_mb != each.before_mb]
    table = new_table("server", "UUID", "host", numbers=("RAM", "floor before", "floor"))
    for each in done:
        sizes = (str(size or "-") for size in (each.ram_mb, each.before_mb, each.min_mb))
        table.add_row(plain(each.name, one_line=True), each.uuid, plain(each.host or ""), *sizes)
    if done:
        show(table)
    for each in changes:
        if each.refusal:
            say(f"{each.name} ({each.uuid}): {each.refusal}.", one_line=True)
    freed_mb = sum((e.before_mb or e.ram_mb) - (e.min_mb or e.ram_mb) for e in done)
    effect = f"frees {freed_mb}" if freed_mb >= 0 else f"takes {-freed_mb}"
    verb = "would change" if dry_run else "changed"
    say(f"{len(done)} of {len(changes)} instances {verb}, which {effect} MiB of the budgets.")
