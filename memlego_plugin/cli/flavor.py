# SPDX-License-Identifier: Apache-2.0
"""memlego flavor set | unset"""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from memlego_plugin import flavor as flavors
from memlego_plugin.cli.common import Commands, add_spec_options, plain, spec_keys
from memlego_plugin.errors import (
    InvalidError,
    MemLegoError,
    NotFoundError,
    UnavailableError,
    suggest,
)
from memlego_plugin.flavor import Flavor
from memlego_plugin.spec import KEYS, Spec
from memlego_plugin.values import parse_keys


def register(commands: Commands) -> None:
    parser = commands.add_parser("flavor", help="manage an OpenStack flavor")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        parser = actions.add_parser(name, help=summary, description=summary)
        parser.add_argument("name", metavar="NAME", help="the flavor's name or ID")
        parser.add_argument(
            "--os-cloud", help="a cloud of clouds.yaml (default: the OS_* variables)"
        )
        return parser

    parser = action("set", "give a flavor MemLego's keys and Placement's, or change those named")
    add_spec_options(parser)
    parser.set_defaults(run=_set)
    action("unset", "make it an ordinary flavor again").set_defaults(run=_unset)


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
    # Slow to import, and no other command needs them.
    import openstack  # noqa: PLC0415
    from keystoneauth1 import exceptions as keystone  # noqa: PLC0415

    try:
        with openstack.connect(cloud=args.os_cloud, api_timeout=60) as cloud:
            found = _find(cloud.compute, args.name)
            keys = wanted(Flavor(found.ram, int(found.swap or 0), found.extra_specs))
            stale = [key for key in found.extra_specs if flavors.is_ours(key) and key not in keys]
            if keys:
                cloud.compute.create_flavor_extra_specs(found, dict(keys))
            for key in stale:
                cloud.compute.delete_flavor_extra_specs_property(found, key)
            return keys
    except (openstack.exceptions.ConfigException, keystone.AuthPluginException) as error:
        raise InvalidError(f"no cloud to use ({error}): give --os-cloud, or set OS_CLOUD") from None
    except (keystone.ConnectionError, keystone.DiscoveryFailure) as error:
        raise UnavailableError(f"cannot reach the cloud: {error}") from None
    except openstack.exceptions.ForbiddenException as error:
        raise MemLegoError(f"{error.details}: use an administrator's credentials") from None
    except (openstack.exceptions.SDKException, keystone.ClientException) as error:
        raise MemLegoError(f"the cloud refused: {error}") from None


def _find(compute: Any, name: str) -> Any:
    # Private flavors too, which a search by name would miss.
    known = list(compute.flavors(is_public=None, get_extra_specs=True))
    found = [each for each in known if each.id == name] or [f for f in known if f.name == name]
    if not found:
        names = [each.name for each in known]
        fix = suggest(name, names) if 0 < len(names) <= 20 else "see 'openstack flavor list --all'"
        raise NotFoundError(f"the cloud has no flavor {name[:80]!r}: {fix}")
    return found[0]
