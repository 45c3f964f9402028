# SPDX-License-Identifier: Apache-2.0
"""Choosing instances and floors for 'memlego adopt', and having their hosts take them up."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from memlego_plugin.cloud import openstack_api
from memlego_plugin.cloud.hosts import Host
from memlego_plugin.errors import MemLegoError, UnavailableError
from memlego_plugin.spec.model import LEAST_FLOOR_MB

if TYPE_CHECKING:
    from memlego_plugin.api.rpc import Caller


@dataclass
class Change:
    uuid: str
    name: str
    host: str | None
    ram_mb: int
    min_mb: int | None = None
    """The floor that it is to have."""
    before_mb: int | None = None
    refusal: str | None = None


Floors = Callable[[str, Sequence[Change]], None]
"""Gives each of a host's changes its floor, or its refusal."""


def select(
    cloud: Any,
    names: Sequence[str],
    flavors: Sequence[str],
    projects: Sequence[str],
    hosts: Sequence[str],
) -> list[Any]:
    """Those that match one of each kind that is given. Managed flavors count only by name."""
    flavor_names = {openstack_api.find_flavor(cloud, name).name for name in flavors}
    project_ids = {openstack_api.find_project(cloud, name).id for name in projects}
    found: Iterable[Any]
    if names:
        found = {s.id: s for s in (openstack_api.find_server(cloud, n) for n in names)}.values()
    elif hosts:
        found = (server for host in set(hosts) for server in openstack_api.servers_on(cloud, host))
    else:
        found = cloud.compute.servers(all_projects=True)
    return [
        server
        for server in found
        # A server in a cell that is down has no flavor.
        if server.flavor and (names or not openstack_api.flavor_of(server.flavor).managed)
        if not flavors or server.flavor.original_name in flavor_names
        if not projects or server.project_id in project_ids
        if not hosts or server.compute_host in hosts
    ]


def by_fraction(fraction: float) -> Floors:
    def give(_: str, changes: Sequence[Change]) -> None:
        for each in changes:
            each.min_mb = min(max(LEAST_FLOOR_MB, round(each.ram_mb * fraction)), each.ram_mb)

    return give


def by_journal(agents: "Caller", since: float, least_minutes: float) -> Floors:
    def give(host: str, changes: Sequence[Change]) -> None:
        advice = {g["uuid"]: g for g in agents.advice_of(host, since, time.time())["guests"]}
        for each in changes:
            seen = advice.get(each.uuid, {"minutes": 0})
            if seen["minutes"] < max(least_minutes, 1):
                each.refusal = (
                    f"its host has only {seen['minutes']} minutes of it on record: wait, "
                    "lower --least-record, or use --fraction"
                )
            elif seen["ram_mb"] != each.ram_mb:
                each.refusal = "it has just been resized: wait, or use --fraction"
            else:
                each.min_mb = seen["floor_mb"]

    return give


def carry_out(
    agents: "Caller",
    hosts: Mapping[str, Host],
    servers: Iterable[Any],
    floors: Floors | None,
    dry_run: bool,
) -> list[Change]:
    """With no `floors`, it is undone. One instance's refusal does not hold up another."""
    changes = [Change(s.id, s.name, s.compute_host, s.flavor.ram) for s in servers]
    by_host = defaultdict(list)
    for each in changes:
        each.refusal = _obstacle(hosts.get(each.host or ""), bool(floors))
        if each.host and not each.refusal:
            by_host[each.host].append(each)

    def on(host: str) -> None:
        """A host that does not answer is not asked again."""
        left = by_host[host]
        if floors:
            floors(host, left)
        while left:
            each = left[0]
            try:
                if not each.refusal:
                    each.before_mb = agents.adopt(host, each.uuid, each.min_mb, dry_run)
            except UnavailableError:
                raise
            except MemLegoError as error:
                each.refusal = str(error)
            del left[0]

    for host, error in agents.ask_each(by_host, on)[1].items():
        for each in by_host[host]:
            each.refusal = error
    return sorted(changes, key=lambda each: (each.host or "", each.name, each.uuid))


def _obstacle(host: Host | None, is_adoption: bool) -> str | None:
    if not host:
        return "it is on no host"
    if host.silence or not host.status:
        return host.silence or "its host does not have MemLego"
    if is_adoption and host.status["host"]["mode"] != "manage":
        return "its host only observes: set [host] mode = manage there"
    if is_adoption and host.status["host"]["draining"]:
        return "its host is being drained"
    return None
