# SPDX-License-Identifier: Apache-2.0
"""What Placement has of resource providers."""

from collections.abc import Mapping
from typing import Any

from memlego_plugin.cloud import openstack_api

# The first whose summaries have every class and trait of a provider.
_VERSION = "1.29"


def summaries(cloud: Any, resources: Mapping[str, int]) -> dict[str, Any]:
    """Of the providers that have that much left. There are none for a class that is not known."""
    query = {"resources": ",".join(f"{name}:{amount}" for name, amount in resources.items())}
    answer = cloud.placement.get("/allocation_candidates", params=query, microversion=_VERSION)
    if answer.status_code == 400:
        return {}
    openstack_api.check(answer)
    return dict(answer.json()["provider_summaries"])


def summary(cloud: Any, provider: str) -> dict[str, Any]:
    """The same of one that is full, which takes three requests."""

    def get(what: str) -> Any:
        path = f"/resource_providers/{provider}/{what}"
        answer = cloud.placement.get(path, microversion=_VERSION)
        if answer.status_code == 404:
            return {}
        openstack_api.check(answer)
        return answer.json()[what]

    usages = get("usages")
    resources = {
        name: {
            "capacity": int((each["total"] - each["reserved"]) * each["allocation_ratio"]),
            "used": usages.get(name, 0),
        }
        for name, each in get("inventories").items()
    }
    return {"resources": resources, "traits": get("traits")}
