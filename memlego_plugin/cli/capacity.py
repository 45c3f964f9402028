# SPDX-License-Identifier: Apache-2.0
"""memlego capacity"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from memlego_plugin.cli.common import (
    Commands,
    add_cloud_option,
    agents,
    listed,
    new_table,
    plain,
    print_json,
    say,
    show,
)
from memlego_plugin.cloud import capacity, hosts, openstack_api

COLUMNS = {
    "installed": "installed_mb",
    "sold": "sold_mb",
    "resident": "resident_mb",
    "cold": "cold_mb",
    "saved": "saved_mb",
}


def register(commands: Commands) -> None:
    summary = "show what the cloud has sold and saved, and how many more instances fit"
    parser = commands.add("capacity", summary, _run, json=True)
    parser.add_argument("--flavor", metavar="NAME", help="count how many more of it fit")
    add_cloud_option(parser)


def _run(args: argparse.Namespace) -> None:
    caller = agents(args)
    with openstack_api.connected(args.os_cloud) as cloud:
        flavor = args.flavor is not None and openstack_api.find_flavor(cloud, args.flavor.strip())
        told = capacity.describe(cloud, hosts.survey(cloud, caller), flavor or None)
    if args.json:
        print_json(told)
    else:
        show_capacity(told)


def show_capacity(told: Mapping[str, Any]) -> None:
    columns = COLUMNS | ({"fits": "fits"} if told["flavor"] else {})
    table = new_table("host", "state", numbers=columns)
    for row in (*told["hosts"], {"name": "all", "state": "", **told["cloud"]}):
        cells = ("-" if row[key] is None else str(row[key]) for key in columns.values())
        table.add_row(plain(row["name"], one_line=True), row["state"], *cells)
    show(table)
    for sentence in sentences(told):
        say(sentence, one_line=True)


def sentences(told: Mapping[str, Any]) -> Iterator[str]:
    cloud = told["cloud"]
    density = cloud["sold_mb"] / (cloud["installed_mb"] or 1)
    yield (
        f"Sizes are in MiB. The cloud has sold {density:.2f} times its RAM. "
        f"Of what its managed guests were sold, {cloud['saved_mb']} MiB take no RAM now."
    )
    if starved := cloud["starved_hosts"]:
        yield f"Starved, and taking no instance: {listed(starved)}. See 'memlego rebalance'."
    yield from _by_reason(told, "problem", "{}: {}.")
    if flavor := told["flavor"]:
        yield f"{cloud['fits']} more of {flavor['name']} fit."
        yield from _by_reason(told, "limit", "No more on {}, as {}.")
        if flavor["has_numa"]:
            yield "That is at most, as each instance must also fit its NUMA nodes."


def _by_reason(told: Mapping[str, Any], key: str, form: str) -> Iterator[str]:
    names = defaultdict(list)
    for host in told["hosts"]:
        if host[key]:
            names[host[key]].append(host["name"])
    return (form.format(listed(each), reason) for reason, each in names.items())
