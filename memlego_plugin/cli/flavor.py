# SPDX-License-Identifier: Apache-2.0
"""memlego flavor set | unset"""

import argparse
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace

from memlego_plugin.cli.common import Commands, add_cloud_option, add_spec_options, plain, spec_keys
from memlego_plugin.cloud import limits, openstack_api
from memlego_plugin.spec import flavor as flavors
from memlego_plugin.spec.flavor import Flavor
from memlego_plugin.spec.model import KEYS, Spec
from memlego_plugin.spec.values import parse_keys


def register(commands: Commands) -> None:
    actions = commands.group("flavor", "manage an OpenStack flavor", config=False)
    summary = "give a flavor MemLego's keys and Placement's, or change those named"
    parser = actions.add("set", summary, _set)
    for each in (parser, actions.add("unset", "make it an ordinary flavor again", _unset)):
        each.add_argument("name", metavar="NAME", help="the flavor's name or ID")
        add_cloud_option(each)
    add_spec_options(parser)


def _set(args: argparse.Namespace) -> None:
    def wanted(flavor: Flavor) -> Mapping[str, str]:
        keys = parse_keys(flavor.own_keys(), KEYS) | spec_keys(args)
        own = flavors.extra_specs(Spec.parse(keys.items()))
        others = {k: v for k, v in flavor.extra_specs.items() if not flavors.is_ours(k)}
        changed = replace(flavor, extra_specs=others | own)
        changed.ceiling()
        changed.check_new(changed.has_numa)
        return own

    for key, value in _write(args, wanted).items():
        print(f"{key}={value}")
    print(f"{plain(args.name)} is managed. Instances that exist keep the keys that they had.")


def _unset(args: argparse.Namespace) -> None:
    _write(args, lambda _: {})
    print(f"{plain(args.name)} is not managed. Instances that exist stay as they are.")


def _write(
    args: argparse.Namespace, wanted: Callable[[Flavor], Mapping[str, str]]
) -> Mapping[str, str]:
    with openstack_api.connected(args.os_cloud) as cloud:
        found = openstack_api.find_flavor(cloud, args.name)
        flavor = openstack_api.flavor_of(found)
        for mistake in flavor.misspelt_keys():
            print(plain(f"memlego: in {found.name!r}, {mistake}", one_line=True), file=sys.stderr)
        keys = wanted(flavor)
        stale = [key for key in found.extra_specs if flavors.is_ours(key) and key not in keys]
        if keys:
            if limits.register(cloud):
                print(f"Keystone's unified limits now allow any amount of {limits.RESOURCE}.")
            cloud.compute.create_flavor_extra_specs(found, dict(keys))
        for key in stale:
            cloud.compute.delete_flavor_extra_specs_property(found, key)
        return keys
