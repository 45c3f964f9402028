# SPDX-License-Identifier: Apache-2.0
"""memlego why"""

import argparse
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from memlego_plugin.cli.common import Commands, add_cloud_option, agents, listed, print_json, say
from memlego_plugin.cloud import hosts, openstack_api, placement, requests
from memlego_plugin.errors import InvalidError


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
        flavor = None if server else openstack_api.find_flavor(cloud, args.flavor.strip())
        if server and server.fault:
            answer["fault"] = server.fault["message"].strip()
        found = {host.name: host for host in hosts.survey(cloud, agents(args))}
        try:
            if home := found.pop(server and server.compute_host, None):
                request = requests.for_move(server, home.guests.get(server.id, {}).get("min_mb"))
            else:
                has_disk = not server or requests.has_root_disk(server)
                request = requests.for_new(flavor or server.flavor, has_disk)
        except InvalidError as error:
            answer["invalid"] = str(error)
        else:
            offered = placement.summaries(cloud, dict(request.resources)).keys()
            for name, host in found.items():
                count, reason = host.room_for(request, offered)
                answer["hosts"][name] = None if count else reason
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
        say(f"{listed(names)}: {reason}.", one_line=True)
    if with_room:
        say(f"{listed(with_room)}: there is room now.", one_line=True)
        say(
            "If nova refuses it still, the cause is its zone, server group, image or NUMA "
            "topology. nova-scheduler's log names the filter."
        )
