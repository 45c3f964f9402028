# SPDX-License-Identifier: Apache-2.0
"""OpenStack's APIs, reached with the user's own credentials."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from memlego_plugin.errors import (
    InvalidError,
    MemLegoError,
    NotFoundError,
    UnavailableError,
    suggest,
)
from memlego_plugin.spec.flavor import Flavor

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def has_credentials(cloud: str | None) -> bool:
    return bool(cloud or os.environ.get("OS_CLOUD") or os.environ.get("OS_AUTH_URL"))


@contextmanager
def connected(cloud: str | None, timeout_s: float = 60.0) -> Iterator[Any]:
    """To a cloud in clouds.yaml, or else of the one that the OS_* variables describe."""
    # Slow to import, and few commands need them.
    import openstack  # noqa: PLC0415
    from keystoneauth1 import exceptions as keystone  # noqa: PLC0415

    try:
        with openstack.connect(cloud=cloud, api_timeout=timeout_s) as connection:
            yield connection
    except (openstack.exceptions.ConfigException, keystone.AuthPluginException) as error:
        raise InvalidError(f"no cloud to use ({error}): give --os-cloud, or set OS_CLOUD") from None
    except (keystone.ConnectionError, keystone.DiscoveryFailure) as error:
        raise UnavailableError(f"cannot reach the cloud: {error}") from None
    except openstack.exceptions.ForbiddenException as error:
        raise MemLegoError(f"{error.details}: use an administrator's credentials") from None
    except (openstack.exceptions.SDKException, keystone.ClientException) as error:
        raise MemLegoError(f"the cloud refused: {error}") from None


def check(answer: Any) -> None:
    """For a request that the SDK has no method for."""
    import openstack  # noqa: PLC0415

    openstack.exceptions.raise_from_response(answer)


def all_flavors(cloud: Any) -> list[Any]:
    """Private ones too, which a search by name would miss."""
    return list(cloud.compute.flavors(is_public=None, get_extra_specs=True))


def find_flavor(cloud: Any, name: str) -> Any:
    known = all_flavors(cloud)
    found = [each for each in known if each.id == name] or [f for f in known if f.name == name]
    if not found:
        names = [each.name for each in known]
        fix = suggest(name, names) if 0 < len(names) <= 20 else "see 'openstack flavor list --all'"
        raise NotFoundError(f"the cloud has no flavor {name[:80]!r}: {fix}")
    return found[0]


def find_server(cloud: Any, name: str) -> Any:
    """Of any project."""
    # nova would take the name for a pattern.
    field = {"uuid": name} if _UUID.fullmatch(name) else {"name": f"^{re.escape(name)}$"}
    found = list(cloud.compute.servers(all_projects=True, **field))
    if not found:
        fix = "see 'openstack server list --all-projects'"
        raise NotFoundError(f"the cloud has no server {name[:80]!r}: {fix}")
    if len(found) > 1:
        ids = ", ".join(each.id for each in found[:10])
        raise InvalidError(f"{len(found)} servers are called {name[:80]!r}: use one of {ids}")
    return found[0]


def find_project(cloud: Any, name: str) -> Any:
    known = list(cloud.identity.projects())
    found = [each for each in known if each.id == name] or [p for p in known if p.name == name]
    if not found:
        raise NotFoundError(f"the cloud has no project {name[:80]!r}: see 'openstack project list'")
    if len(found) > 1:
        ids = ", ".join(each.id for each in found[:10])
        raise InvalidError(f"{len(found)} projects are called {name[:80]!r}: use one of {ids}")
    return found[0]


def servers_on(cloud: Any, host: str) -> list[Any]:
    return list(cloud.compute.servers(all_projects=True, compute_host=host))


def flavor_of(found: Any) -> Flavor:
    return Flavor(found.ram, int(found.swap or 0), found.extra_specs)
