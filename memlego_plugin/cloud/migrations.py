# SPDX-License-Identifier: Apache-2.0
"""nova's migrations: which there have been of late, and starting one."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from memlego_plugin.cloud import openstack_api

# nova's scheduler then checks the host that is asked for, and nothing can force it.
_VERSION = "2.68"
_ENDED = "completed", "done", "confirmed", "reverted", "finished"
_FAILED = "error", "failed", "cancelled"
_FAILURES_COUNT_S = 3600


@dataclass(frozen=True)
class Migration:
    id: int
    server: str
    status: str
    source: str | None
    destination: str | None
    age_s: float

    @property
    def has_failed(self) -> bool:
        return self.status in _FAILED

    @property
    def is_over(self) -> bool:
        return self.status in _ENDED or self.has_failed


@dataclass(frozen=True)
class History:
    migrations: tuple[Migration, ...]

    @property
    def under_way(self) -> list[Migration]:
        return [each for each in self.migrations if not each.is_over]

    @property
    def moved(self) -> set[str]:
        return {each.server for each in self.migrations if each.status in _ENDED}

    @property
    def failures(self) -> Counter[str]:
        """In the last hour."""
        recent = (each for each in self.migrations if each.age_s < _FAILURES_COUNT_S)
        return Counter(each.server for each in recent if each.has_failed)


def since(cloud: Any, at: float) -> History:
    """Of any kind. Records that a crash has left unfinished are left out."""
    start = datetime.fromtimestamp(at, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    found = _read(cloud, changes_since=start)
    return History(tuple(each for each in found if each.is_over or is_busy(cloud, each.server)))


def is_busy(cloud: Any, server: str) -> bool:
    return any(each.task_state for each in cloud.compute.servers(all_projects=True, uuid=server))


def host_of(cloud: Any, server: str) -> str | None:
    """None once it has been deleted."""
    found = cloud.compute.servers(all_projects=True, uuid=server)
    return next((each.compute_host for each in found), None)


def start(cloud: Any, server: str, host: str) -> str | None:
    """Returns why nova would not begin."""
    body = {"os-migrateLive": {"host": host, "block_migration": "auto"}}
    answer = cloud.compute.post(f"/servers/{server}/action", json=body, microversion=_VERSION)
    if answer.status_code in (400, 404, 409):
        return str(next(iter(answer.json().values()))["message"])
    openstack_api.check(answer)
    return None


def why_failed(cloud: Any, server: str) -> str:
    """The last words that nova has of it."""
    if not host_of(cloud, server):
        return "it has been deleted"
    actions = (a for a in cloud.compute.server_actions(server) if a.action == "live-migration")
    action = next(actions, None)
    events = cloud.compute.get_server_action(action.request_id, server).events if action else ()
    details = next((event.details for event in events if event.details), None)
    return " ".join((details or "see 'openstack server event list'").split())


def _read(cloud: Any, **query: str) -> Iterator[Migration]:
    for each in cloud.compute.migrations(**query):
        at = datetime.fromisoformat(each.updated_at or each.created_at).replace(tzinfo=timezone.utc)
        hosts = each.source_compute, each.dest_compute
        yield Migration(each.id, each.server_id, each.status, *hosts, time.time() - at.timestamp())
