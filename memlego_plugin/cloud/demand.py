# SPDX-License-Identifier: Apache-2.0
"""What an instance of a flavor asks of a host, and why a host would not take it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from memlego_plugin.cloud import openstack_api
from memlego_plugin.cloud.hosts import Host
from memlego_plugin.policy.admission import Commitment
from memlego_plugin.spec.flavor import FLOOR_CLASS

_SMALL_PAGES = "small", "any", "4", "4kb", "4kib"


@dataclass(frozen=True)
class Demand:
    resources: Mapping[str, int]
    traits: Mapping[str, bool]
    """True for those that a host must have, and False for those that it must not."""
    commitment: Commitment
    bricks: tuple[str, ...]

    @classmethod
    def of(cls, found: Any, has_root_disk: bool = True) -> Self:
        """Raises InvalidError for a flavor that no host would take."""
        flavor = openstack_api.flavor_of(found)
        ceiling, keys = flavor.ceiling(), flavor.extra_specs
        flavor.check_new(flavor.has_numa)
        disk_gb = found.disk * has_root_disk + found.ephemeral + -(-flavor.swap_disk_mb // 1024)
        cpu = "PCPU" if keys.get("hw:cpu_policy") == "dedicated" else "VCPU"
        resources = {cpu: found.vcpus, "MEMORY_MB": flavor.ram_mb, "DISK_GB": disk_gb}
        resources |= {k: int(v) for k, v in _under("resources:", keys).items() if v.isdecimal()}
        is_small = keys.get("hw:mem_page_size", "small").lower() in _SMALL_PAGES
        return cls(
            resources={name: amount for name, amount in resources.items() if amount},
            traits={name: how == "required" for name, how in _under("trait:", keys).items()},
            commitment=Commitment(flavor.ram_mb * is_small, ceiling.min_mb if ceiling else None),
            bricks=ceiling.bricks if ceiling else (),
        )

    def query(self) -> dict[str, str]:
        """For Placement's candidates."""
        return {"resources": ",".join(f"{name}:{n}" for name, n in self.resources.items())}

    def obstacle(self, host: Host, is_candidate: bool) -> str | None:
        """MemLego's own reason comes first, as Placement's would only follow from it."""
        if reason := host.outage or (self.bricks and host.silence):
            return reason
        if self.bricks and FLOOR_CLASS not in host.free:
            return "it does not have MemLego, only observes, or is drained"
        if (told := host.report) and (
            reason := told.obstacle(self.bricks)
            or told.shortfall(told.load.plus([self.commitment]))
        ):
            return reason
        for name, is_required in self.traits.items():
            if is_required != (name in host.traits):
                return f"it {'lacks' if is_required else 'has'} the trait {name}"
        for name, amount in self.resources.items():
            # Another provider can have a class for it, as for shared disks.
            if not is_candidate and (free := host.free.get(name, 0)) < amount:
                return f"Placement has {free} {name} left on it, and the flavor needs {amount}"
        return None if is_candidate else "the flavor is larger than the host"


def _under(prefix: str, keys: Mapping[str, str]) -> dict[str, str]:
    return {k.removeprefix(prefix): v.strip() for k, v in keys.items() if k.startswith(prefix)}
