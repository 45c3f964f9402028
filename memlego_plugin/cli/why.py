# SPDX-License-Identifier: Apache-2.0
"""memlego why"""

import argparse
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from memlego_plugin.cli.common import Commands, add_cloud_option, agents, print_json, say
from memlego_plugin.cloud import hosts, openstack_api
from memlego_plugin.cloud.demand import Demand
from memlego_plugin.errors import InvalidError

_MOST_NAMES = 5


def register(commands: Commands) -> None:
    parser = commands.add("why", "say why each host would refuse an instance", _run, json=True)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("server", nargs="?", metavar="SERVER", help="its name or ID")
    what.add_argument("--flavor", metavar="NAME", help="ask for a new instance of this flavor")
    add_cloud_option(parser)


def _run(args: argparse.Namespace) -> None:
    answer: dict[str, Any] = {"fault": None, "invalid": None, "hosts": {}}
    with openstack_api.connected(args.os_cloud) as cloud:
        server = args.server and openstack_api.find_server(cloud, args.server.strip())
        flavor = server.flavor if server else openstack_api.find_flavor(cloud, args.flavor)
        if server and server.fault:
            answer["fault"] = server.fault["message"].strip()
        try:
            demand = Demand.of(
                flavor, has_root_disk=not server or bool(server.image and server.image.id)
            )
        except InvalidError as error:
            answer["invalid"] = str(error)
        else:
            offered = hosts.candidates(cloud, demand.query())
            for host in hosts.survey(cloud, agents(args)):
                if not server or host.name != server.compute_host:
                    answer["hosts"][host.name] = demand.obstacle(host, host.provider in offered)
    if args.json:
        print_json(answer)
    else:
        _show(answer)


def _show(answer: Mapping[str, Any]) -> None:
    if answer["fault"]:
        say(f"nova said: {answer['fault']}", one_line=True)
    if answer["invalid"]:
        say(f"No host can take it, as {answer['invalid']}.", one_line=True)
    by_reason = defaultdict(list)
    for name, reason in answer["hosts"].items():
        by_reason[reason].append(name)
    with_room = by_reason.pop(None, [])
    for reason, names in by_reason.items():
        say(f"{_listed(names)}: {reason}.", one_line=True)
    if with_room:
        say(f"{_listed(with_room)}: there is room now.", one_line=True)
        say(
            "If nova refuses it still, the cause is its zone, server group, image or NUMA "
            "topology. nova-scheduler's log names the filter."
        )


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
