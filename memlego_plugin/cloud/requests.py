# SPDX-License-Identifier: Apache-2.0
"""What an instance of a flavor asks of a host."""

from collections.abc import Mapping
from typing import Any

from memlego_plugin.cloud import openstack_api
from memlego_plugin.policy.admission import Commitment
from memlego_plugin.policy.offer import Request
from memlego_plugin.spec import Spec

_SMALL_PAGES = "small", "any", "4", "4kb", "4kib"


def for_new(found: Any, has_root_disk: bool = True) -> Request:
    """Raises InvalidError for a flavor that no host would take."""
    flavor = openstack_api.flavor_of(found)
    ceiling = flavor.ceiling()
    flavor.check_new(flavor.has_numa)
    return _request(found, has_root_disk, ceiling)


def for_move(server: Any, adopted_mb: int | None) -> Request:
    """`adopted_mb` is its floor, for the case that its flavor has none."""
    ceiling = openstack_api.flavor_of(server.flavor).ceiling()
    spec = ceiling or (Spec.adopted(adopted_mb) if adopted_mb else None)
    return _request(server.flavor, has_root_disk(server), spec)


def has_root_disk(server: Any) -> bool:
    return bool(server.image and server.image.id)


def _request(found: Any, has_root_disk: bool, spec: Spec | None) -> Request:
    flavor = openstack_api.flavor_of(found)
    keys = flavor.extra_specs
    disk_gb = found.disk * has_root_disk + found.ephemeral + -(-flavor.swap_disk_mb // 1024)
    cpu = "PCPU" if keys.get("hw:cpu_policy") == "dedicated" else "VCPU"
    resources = {cpu: found.vcpus, "MEMORY_MB": flavor.ram_mb, "DISK_GB": disk_gb}
    resources |= {k: int(v) for k, v in _under("resources:", keys).items() if v.isdecimal()}
    is_small = keys.get("hw:mem_page_size", "small").lower() in _SMALL_PAGES
    return Request(
        resources=tuple((name, amount) for name, amount in resources.items() if amount),
        traits=tuple((name, how == "required") for name, how in _under("trait:", keys).items()),
        commitment=Commitment(flavor.ram_mb * is_small, spec.min_mb if spec else None),
        bricks=spec.bricks if spec else (),
    )


def _under(prefix: str, keys: Mapping[str, str]) -> dict[str, str]:
    return {k.removeprefix(prefix): v.strip() for k, v in keys.items() if k.startswith(prefix)}
