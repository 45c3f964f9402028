# SPDX-License-Identifier: Apache-2.0
"""What nova, Placement and the agents know of each compute host."""

from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from memlego_plugin.cloud import placement
from memlego_plugin.errors import UnavailableError
from memlego_plugin.policy.needs import GuestNeed, HostNeed
from memlego_plugin.policy.offer import Offer, Request
from memlego_plugin.policy.report import Report
from memlego_plugin.spec.flavor import FLOOR_CLASS

if TYPE_CHECKING:
    from memlego_plugin.api.rpc import Caller

# The last that tells a hypervisor's RAM.
_HYPERVISORS = "2.87"


@dataclass
class Host:
    name: str
    provider: str
    offer: Offer
    installed_mb: int = 0
    sold_mb: int = 0
    outage: str | None = None
    """Why nova sends it nothing."""
    silence: str | None = None
    """Why there is no report of a host that has MemLego."""
    status: Mapping[str, Any] | None = None
    """As 'memlego status' has it there."""
    need: HostNeed | None = None
    guest_needs: Mapping[str, GuestNeed] = field(default_factory=dict)

    @property
    def guests(self) -> dict[str, Mapping[str, Any]]:
        return {guest["uuid"]: guest for guest in self.status["guests"]} if self.status else {}

    def room_for(self, request: Request, candidates: Set[str]) -> tuple[int, str | None]:
        """How many more fit, and why no more. `candidates` are Placement's for the request."""
        if reason := self.outage or (request.bricks and self.silence):
            return 0, reason
        count, reason = self.offer.room_for(request)
        if count and self.provider not in candidates:
            return 0, "the flavor is larger than the host, or needs a resource that it lacks"
        return count, reason


def survey(cloud: Any, agents: "Caller") -> list[Host]:
    summaries, hosts = placement.summaries(cloud, {"MEMORY_MB": 1}), {}
    for each in cloud.compute.hypervisors(details=True, microversion=_HYPERVISORS):
        if each.hypervisor_type != "ironic":
            host = _host(each, summaries.get(each.id) or placement.summary(cloud, each.id))
            hosts[host.name] = host
    ours = {name for name, host in hosts.items() if FLOOR_CLASS in host.offer.free}
    # Those that only observe, or are drained, offer no floors.
    with suppress(UnavailableError):
        ours |= hosts.keys() & agents.hosts()
    answers, silent = agents.ask_each(ours, agents.survey_of)
    for name in ours:
        if name in answers:
            _add(hosts[name], answers[name])
        else:
            hosts[name].silence = silent[name]
    return sorted(hosts.values(), key=lambda host: host.name)


def _host(hypervisor: Any, summary: Mapping[str, Any]) -> Host:
    outage, resources = None, summary["resources"]
    if hypervisor.state != "up":
        outage = "its nova-compute is down"
    elif hypervisor.status != "enabled":
        outage = "its nova-compute is disabled"
    free = {name: max(0, each["capacity"] - each["used"]) for name, each in resources.items()}
    return Host(
        name=hypervisor.service_details["host"],
        provider=hypervisor.id,
        offer=Offer(free, frozenset(summary["traits"])),
        installed_mb=hypervisor.memory_size,
        sold_mb=resources.get("MEMORY_MB", {}).get("used", 0),
        outage=outage,
    )


def _add(host: Host, answer: Mapping[str, Any]) -> None:
    host.status = answer["status"]
    host.offer = replace(host.offer, report=Report.from_stats(answer["report"]))
    if "need" not in answer:
        host.silence = "its agent is too old to tell: upgrade MemLego there"
        return
    if not host.offer.report:
        host.silence = "its nova-compute has not reported to its agent: see that it has the driver"
    host.need = HostNeed(**answer["need"])
    host.guest_needs = {key: GuestNeed(**need) for key, need in answer["guest_needs"].items()}
