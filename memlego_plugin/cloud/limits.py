# SPDX-License-Identifier: Apache-2.0
"""Floors under keystone's unified limits.

nova charges a project for each resource class of a flavor, and can take a class that has no
registered limit for one with a limit of zero. A floor is part of RAM that is limited already.
"""

from typing import Any

from memlego_plugin.spec.flavor import FLOOR_CLASS

RESOURCE = f"class:{FLOOR_CLASS}"
# The largest that keystone stores. Older releases of oslo.limit do not know -1.
UNLIMITED = (1 << 31) - 1

_NOVAS = "servers", "class:MEMORY_MB"


def lacking(cloud: Any) -> set[tuple[str, str | None]]:
    """Each service and region that has limits for nova, and none for floors."""
    limits = list(cloud.identity.registered_limits())

    def having(*names: str) -> set[tuple[str, str | None]]:
        return {(each.service_id, each.region_id) for each in limits if each.resource_name in names}

    return having(*_NOVAS) - having(RESOURCE)


def register(cloud: Any) -> bool:
    """Returns whether there was any need."""
    places = lacking(cloud)
    for service, region in places:
        cloud.identity.create_registered_limit(
            service_id=service,
            region_id=region,
            resource_name=RESOURCE,
            default_limit=UNLIMITED,
            description="MemLego's floors, which are part of class:MEMORY_MB",
        )
    return bool(places)
