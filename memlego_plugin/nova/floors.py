# SPDX-License-Identifier: Apache-2.0
"""The floors that instances have allocated in Placement."""

import logging
from typing import Any

from nova import context, exception
from nova.scheduler.client import report

from memlego_plugin.spec.flavor import FLOOR_CLASS

LOG = logging.getLogger("nova.virt.memlego")


def allocated(provider: str) -> dict[str, int]:
    """By consumer, with zero for one that has other resources there but no floor."""
    found = _client().get_allocations_for_resource_provider(context.get_admin_context(), provider)
    return {key: held["resources"].get(FLOOR_CLASS, 0) for key, held in found.allocations.items()}


def give_back(provider: str, floors: dict[str, int]) -> bool:
    """Returns whether all are gone. A nova without our driver could not update that provider."""
    all_gone = True
    for consumer, size_mb in floors.items():
        try:
            if size_mb:
                resources = {provider: {"resources": {FLOOR_CLASS: size_mb}}}
                admin = context.get_admin_context()
                _client().remove_resources_from_instance_allocation(admin, consumer, resources)
        except exception.NovaException as error:
            LOG.warning("The floor of %s stays in Placement for now: %s", consumer, error)
            all_gone = False
    return all_gone


def _client() -> Any:
    return report.report_client_singleton()
