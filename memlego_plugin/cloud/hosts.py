# SPDX-License-Identifier: Apache-2.0
"""What nova, Placement and the agents know of each compute host."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from memlego_plugin.cloud import openstack_api
from memlego_plugin.policy.report import Report
from memlego_plugin.spec.flavor import FLOOR_CLASS

if TYPE_CHECKING:
    from memlego_plugin.api.rpc import Caller

# The first whose summaries have every class and trait of a provider.
_PLACEMENT = "1.29"


@dataclass
class Host:
    name: str
    provider: str
    outage: str | None
    """Why nova sends it nothing."""
    free: Mapping[str, int]
    """By resource class, as Placement has it."""
    traits: frozenset[str]
    report: Report | None = None
    silence: str | None = None
    """Why there is no report of a host that has MemLego."""


def survey(cloud: Any, agents: "Caller") -> list[Host]:
    summaries = candidates(cloud, {"resources": "MEMORY_MB:1"})
    hosts = [
        _host(each, summaries.get(each.id)) for each in cloud.compute.hypervisors(details=True)
    ]
    ours = {host.name: host for host in hosts if FLOOR_CLASS in host.free and not host.outage}
    answers, silent = agents.ask_each(ours, agents.survey_of)
    for name, host in ours.items():
        host.report = Report.from_stats(answers[name]["report"]) if name in answers else None
        if not host.report:
            host.silence = silent.get(name, "its agent has no report: upgrade MemLego there")
    return sorted(hosts, key=lambda host: host.name)


def candidates(cloud: Any, query: Mapping[str, str]) -> Mapping[str, Any]:
    """The summaries of the providers that Placement offers. It offers none for unknown names."""
    answer = cloud.placement.get("/allocation_candidates", params=query, microversion=_PLACEMENT)
    if answer.status_code == 400:
        return {}
    openstack_api.check(answer)
    return dict(answer.json()["provider_summaries"])


def _host(hypervisor: Any, summary: Mapping[str, Any] | None) -> Host:
    outage = None
    if hypervisor.state != "up":
        outage = "its nova-compute is down"
    elif hypervisor.status != "enabled":
        outage = "its nova-compute is disabled"
    elif not summary:
        outage = "Placement has no MEMORY_MB left on it: raise its ram_allocation_ratio"
    resources = summary["resources"] if summary else {}
    return Host(
        name=hypervisor.service_details["host"],
        provider=hypervisor.id,
        outage=outage,
        free={name: each["capacity"] - each["used"] for name, each in resources.items()},
        traits=frozenset(summary["traits"] if summary else ()),
    )
