# SPDX-License-Identifier: Apache-2.0
"""From nova's objects to specs."""

import functools
import logging
from dataclasses import replace
from typing import Any

from memlego_plugin.errors import InvalidError
from memlego_plugin.nova import numa
from memlego_plugin.policy.admission import Commitment
from memlego_plugin.spec import GuestAgent, Spec
from memlego_plugin.spec import flavor as flavors
from memlego_plugin.spec.flavor import Flavor
from memlego_plugin.spec.model import LEAST_FLOOR_MB

LOG = logging.getLogger(__name__)

IMAGE_PREFIX = "image_"
ADOPTED = "memlego_adopted"
"""In system metadata, which tenants cannot write: FLOOR/RAM, in MiB, as they were at adoption."""


def flavor_of(flavor: Any) -> Flavor:
    return Flavor(flavor.memory_mb, flavor.swap or 0, flavor.extra_specs)


def checked_spec(instance: Any, flavor: Any = None) -> Spec | None:
    """Raises InvalidError for a flavor or an image that cannot work."""
    flavor = flavor or instance.flavor
    if ceiling := flavor_of(flavor).ceiling():
        return flavors.resolve(ceiling, image_properties(instance))
    return adopted_spec(instance, flavor)


def adopted_spec(instance: Any, flavor: Any) -> Spec | None:
    """Its floor is the same part of whatever flavor it has, if a balloon can work with that."""
    if not (stored := instance.system_metadata.get(ADOPTED)) or _ceiling(flavor):
        return None
    try:
        flavors.check_movable({**flavor.extra_specs, **image_properties(instance)})
        min_mb, ram_mb = map(int, stored.split("/"))
        spec = Spec.adopted(max(LEAST_FLOOR_MB, min_mb * flavor.memory_mb // ram_mb))
        spec.check_ram(flavor.memory_mb)
    except (InvalidError, ValueError, ZeroDivisionError):
        return None
    return spec


def image_properties(instance: Any) -> dict[str, str]:
    """nova drops those that it does not know from ImageMeta, but not from here."""
    stored = instance.system_metadata.items()
    return {k.removeprefix(IMAGE_PREFIX): str(v) for k, v in stored if k.startswith(IMAGE_PREFIX)}


def spec_of(instance: Any, flavor: Any = None) -> Spec | None:
    """For an instance that exists already, which a bad key must not keep from starting."""
    flavor = flavor or instance.flavor
    try:
        return checked_spec(instance, flavor)
    except InvalidError as error:
        ceiling = _ceiling(flavor)
        outcome = "gets only the balloon" if ceiling else "is not managed"
        LOG.warning("Instance %s %s: %s", instance.uuid, outcome, error)
        return ceiling and replace(
            ceiling, swap_mb=0, burst_mb=0, cache_mb=0, pipe=False, agent=GuestAgent.NONE
        )


def budgeted_mb(instance: Any) -> int:
    return commitment_of(instance.flavor, instance.numa_topology).ram_mb


def commitment_of(
    flavor: Any, numa_topology: Any = None, adopted: Spec | None = None
) -> Commitment:
    """Huge pages are not part of the budget."""
    if numa.has_huge_pages(numa_topology):
        return Commitment(0, None)
    ceiling = _ceiling(flavor) or adopted
    return Commitment(flavor.memory_mb, ceiling.min_mb if ceiling else None)


def allows_pipes(flavor: Any) -> bool:
    ceiling = _ceiling(flavor)
    return bool(ceiling and ceiling.pipe)


def _ceiling(flavor: Any) -> Spec | None:
    return _parse(flavor.memory_mb, flavor.swap or 0, tuple(flavor.extra_specs.items()))


@functools.lru_cache(maxsize=1024)
def _parse(ram_mb: int, swap_mb: int, extra_specs: tuple[tuple[str, str], ...]) -> Spec | None:
    try:
        return Flavor(ram_mb, swap_mb, dict(extra_specs)).ceiling()
    except InvalidError:
        return None
