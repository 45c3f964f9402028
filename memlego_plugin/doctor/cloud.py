# SPDX-License-Identifier: Apache-2.0
"""nova's API, reached with the user's own credentials."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from memlego_plugin.errors import InvalidError, MemLegoError, UnavailableError
from memlego_plugin.spec.flavor import Flavor


@contextmanager
def compute(cloud: str | None, timeout_s: float) -> Iterator[Any]:
    """Of a cloud in clouds.yaml, or else of the one that the OS_* variables describe."""
    # Slow to import, and few commands need them.
    import openstack  # noqa: PLC0415
    from keystoneauth1 import exceptions as keystone  # noqa: PLC0415

    try:
        with openstack.connect(cloud=cloud, api_timeout=timeout_s) as connection:
            yield connection.compute
    except (openstack.exceptions.ConfigException, keystone.AuthPluginException) as error:
        raise InvalidError(f"no cloud to use ({error}): give --os-cloud, or set OS_CLOUD") from None
    except (keystone.ConnectionError, keystone.DiscoveryFailure) as error:
        raise UnavailableError(f"cannot reach the cloud: {error}") from None
    except openstack.exceptions.ForbiddenException as error:
        raise MemLegoError(f"{error.details}: use an administrator's credentials") from None
    except (openstack.exceptions.SDKException, keystone.ClientException) as error:
        raise MemLegoError(f"the cloud refused: {error}") from None


def all_flavors(api: Any) -> list[Any]:
    """Private ones too, which a search by name would miss."""
    return list(api.flavors(is_public=None, get_extra_specs=True))


def flavor_of(found: Any) -> Flavor:
    return Flavor(found.ram, int(found.swap or 0), found.extra_specs)
