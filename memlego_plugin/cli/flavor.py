# SPDX-License-Identifier: Apache-2.0
"""memlego flavor set | unset"""

import argparse
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from memlego_plugin.cli.common import Commands, add_spec_options, plain, spec_keys
from memlego_plugin.doctor import cloud
from memlego_plugin.errors import NotFoundError, suggest
from memlego_plugin.spec import flavor as flavors
from memlego_plugin.spec.flavor import Flavor
from memlego_plugin.spec.model import KEYS, Spec
from memlego_plugin.spec.values import parse_keys

_ANSWER_S = 60.0


def register(commands: Commands) -> None:
    actions = commands.group("flavor", "manage an OpenStack flavor", config=False)
    summary = "give a flavor MemLego's keys and Placement's, or change those named"
    parser = actions.add("set", summary, _set)
    for each in (parser, actions.add("unset", "make it an ordinary flavor again", _unset)):
        each.add_argument("name", metavar="NAME", help="the flavor's name or ID")
        each.add_argument("--os-cloud", help="a cloud of clouds.yaml (default: the OS_* variables)")
    add_spec_options(parser)


def _set(args: argparse.Namespace) -> None:
    def wanted(flavor: Flavor) -> Mapping[str, str]:
        keys = parse_keys(flavor.own_keys(), KEYS) | spec_keys(args)
        own = flavors.extra_specs(Spec.parse(keys.items()))
        others = {k: v for k, v in flavor.extra_specs.items() if not flavors.is_ours(k)}
        replace(flavor, extra_specs=others | own).ceiling()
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
    with cloud.compute(args.os_cloud, _ANSWER_S) as compute:
        found = _find(compute, args.name)
        flavor = cloud.flavor_of(found)
        for mistake in flavor.misspelt_keys():
            print(plain(f"memlego: in {found.name!r}, {mistake}", one_line=True), file=sys.stderr)
        keys = wanted(flavor)
        stale = [key for key in found.extra_specs if flavors.is_ours(key) and key not in keys]
        if keys:
            compute.create_flavor_extra_specs(found, dict(keys))
        for key in stale:
            compute.delete_flavor_extra_specs_property(found, key)
        return keys


def _find(compute: Any, name: str) -> Any:
    known = cloud.all_flavors(compute)
    found = [each for each in known if each.id == name] or [f for f in known if f.name == name]
    if not found:
        names = [each.name for each in known]
        fix = suggest(name, names) if 0 < len(names) <= 20 else "see 'openstack flavor list --all'"
        raise NotFoundError(f"the cloud has no flavor {name[:80]!r}: {fix}")
    return found[0]
