# SPDX-License-Identifier: Apache-2.0
"""Showing the cloud to the planner of 'memlego rebalance' and of the Watcher strategy."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from memlego_plugin.cloud import hosts, migrations, openstack_api, requests
from memlego_plugin.cloud.migrations import History
from memlego_plugin.errors import InvalidError
from memlego_plugin.policy import rebalance
from memlego_plugin.policy.needs import GuestNeed

if TYPE_CHECKING:
    from memlego_plugin.api.rpc import Caller

MOST_FAILURES = 3
"""After that many failed migrations in an hour, another guest is tried."""


@dataclass(frozen=True)
class Situation:
    hosts: Sequence[rebalance.Host]
    names: Mapping[str, str]
    """Of the servers that might move."""
    waiting: Mapping[str, str]
    """Hosts that are left out for now, and why."""
    history: History
    at: float

    def plan(self, barred: Mapping[str, Set[str]] | None = None) -> rebalance.Plan:
        """`barred` has, for some servers, more hosts that they must not go to."""

        def with_bars(guest: rebalance.Guest) -> rebalance.Guest:
            return replace(guest, barred=guest.barred.union((barred or {}).get(guest.id, ())))

        seen = [replace(host, guests=[*map(with_bars, host.guests)]) for host in self.hosts]
        plan = rebalance.plan(seen)
        plan.unrelieved |= self.waiting
        return plan


def survey(cloud: Any, agents: "Caller") -> Situation:
    """Migrations are read first, so that a host's figures are later than any that has ended."""
    at = time.time()
    history = migrations.since(cloud, at - rebalance.REST_S)
    busy = {name for each in history.under_way for name in (each.source, each.destination)}
    zones = {s.host: s.availability_zone for s in cloud.compute.services(binary="nova-compute")}
    reader, found, waiting = _Reader(cloud, history), [], {}
    for host in hosts.survey(cloud, agents):
        if not host.need or not host.status or host.status["host"]["mode"] != "manage":
            continue
        is_source = rebalance.needs_relief(host.need)
        if host.name not in busy:
            offer = None if host.outage or host.silence else host.offer
            guests = reader.guests_of(host) if is_source else ()
            found.append(rebalance.Host(host.name, host.need, offer, guests, zones.get(host.name)))
        elif is_source:
            waiting[host.name] = "a migration to or from it is under way"
    return Situation(_with_dirty_rates(found, agents), reader.names, waiting, history, at)


def _with_dirty_rates(found: Sequence[rebalance.Host], agents: "Caller") -> list[rebalance.Host]:
    """Measuring slows guests, so it is done only on hosts that some guest will leave."""
    sources = {move.source for move in rebalance.plan(found).moves}
    answers, _ = agents.ask_each(sources, partial(agents.status_of, dirty_rate=True))
    rates = {
        guest["uuid"]: guest["dirty_rate"]["mb_per_second"] or 0
        for status in answers.values()
        for guest in status["guests"]
        if guest["dirty_rate"]
    }
    return [
        replace(host, guests=[replace(g, dirty_mb_s=rates.get(g.id, 0)) for g in host.guests])
        for host in found
    ]


class _Reader:
    def __init__(self, cloud: Any, history: History) -> None:
        self.names: dict[str, str] = {}
        self._cloud = cloud
        self._moved, self._failures = history.moved, history.failures
        self._hosts_of_groups: dict[str, set[str]] = defaultdict(set)

    @cached_property
    def _groups(self) -> dict[str, Any]:
        """By each member's ID."""
        groups = self._cloud.compute.server_groups(all_projects=True)
        return {key: group for group in groups for key in group.member_ids}

    def guests_of(self, host: hosts.Host) -> list[rebalance.Guest]:
        told, guests = host.guests, []
        for server in openstack_api.servers_on(self._cloud, host.name):
            if (need := host.guest_needs.get(server.id)) and server.id in told:
                self.names[server.id] = server.name
                # No host would take one whose flavor cannot work.
                with suppress(InvalidError):
                    guests.append(self._guest(server, told[server.id], need))
        return guests

    def _guest(self, server: Any, told: Mapping[str, Any], need: GuestNeed) -> rebalance.Guest:
        group = self._groups.get(server.id)
        policy = group.policy if group and len(group.member_ids) > 1 else ""
        together = told["trust_group"] and f"{server.project_id}/{told['trust_group']}"
        rivals = group if policy.endswith("anti-affinity") else None
        return rebalance.Guest(
            id=server.id,
            request=requests.for_move(server, told["min_mb"]),
            need=need,
            held_mb=told["resident_mb"] + told["cold_mb"] + told["swap_mb"] + told["burst_mb"],
            group=together or (group.id if group and policy == "soft-affinity" else None),
            rivals=rivals.id if rivals else None,
            barred=frozenset(self._hosts_of(rivals) if rivals else ()),
            stays_because=self._obstacle(server, policy),
        )

    def _obstacle(self, server: Any, policy: str) -> str | None:
        obstacles = {
            f"it is {(server.task_state or server.status).lower()}": (
                server.task_state or server.status != "ACTIVE"
            ),
            "it is locked": server.is_locked,
            "its server group must stay on one host": policy == "affinity",
            "it has moved within the last day": server.id in self._moved,
            "its last migrations have failed": self._failures[server.id] >= MOST_FAILURES,
        }
        return next((reason for reason, holds in obstacles.items() if holds), None)

    def _hosts_of(self, group: Any) -> set[str]:
        if group.id not in self._hosts_of_groups:
            servers = self._cloud.compute.servers(all_projects=True, project_id=group.project_id)
            for server in servers:
                if member_of := self._groups.get(server.id):
                    self._hosts_of_groups[member_of.id].add(server.compute_host)
        return self._hosts_of_groups[group.id]
