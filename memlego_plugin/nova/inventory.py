# SPDX-License-Identifier: Apache-2.0
"""What a compute node publishes: traits and floors in Placement, and the scheduler's report."""

import logging
import threading
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from nova import context, objects
from nova.compute import vm_states

from memlego_plugin.errors import MemLegoError
from memlego_plugin.nova import floors, instances
from memlego_plugin.nova.agent import Agent
from memlego_plugin.policy import admission
from memlego_plugin.policy.admission import Capacity, Commitment, Load
from memlego_plugin.policy.needs import HostNeed
from memlego_plugin.policy.report import Report
from memlego_plugin.spec import flavor as flavors
from memlego_plugin.spec.model import BRICKS

LOG = logging.getLogger("nova.virt.memlego")

_OVERHEAD_STEP_MB = 8
_STEPS = 4
# A change in the guests' needs of this part of the room is news.
_NEWS_PART = 1 / 16


@dataclass(frozen=True)
class _Survey:
    report: Report
    instances: Mapping[str, Commitment]
    unallocated_mb: int
    """What nova's instances and foreign guests hold beyond their floors in Placement."""


@dataclass(frozen=True)
class _Reported:
    gist: Mapping[str, Any] | None
    """Of what the agent told, if it answered."""
    instances: Set[str]
    need: HostNeed | None


class Inventory:
    def __init__(self, agent: Agent, host: str, no_balloon: str | None) -> None:
        """`no_balloon` is why nova's own settings rule every brick out, if they do."""
        self._agent = agent
        self._host = host
        self._no_balloon = no_balloon
        self._told: Mapping[str, Any] | None = None
        self._problem: str | None = None
        self._reported: _Reported | None = None
        self._is_outdated = False
        self._thread = threading.local()

    def stats(self) -> dict[str, str]:
        self._thread.is_for_updates = True
        survey = self._survey()
        stats = survey.report.to_stats(survey.instances)
        told = self._told if survey.report.agent_up else None
        gist = _gist({**told, "has_report": True}) if told else None
        self._reported = _Reported(gist, survey.instances.keys(), survey.report.need)
        self._is_outdated = False
        if told:
            self._agent.share_report(stats)
        return stats

    def has_news(self) -> bool:
        """Since the last report. There is none before nova has made its first."""
        if not (reported := self._reported):
            return False
        gist = need = None
        with suppress(MemLegoError):
            told = self._agent.capacity()
            gist, need = _gist(told), _need(told)
        return self._is_outdated or gist != reported.gist or _has_moved(reported.need, need)

    def publish(self, tree: Any, node: str, earlier: Mapping[str, Any]) -> None:
        """`earlier` is the node's inventory before nova's own driver replaced it."""
        provider, offer = tree.data(node).uuid, earlier.get(flavors.FLOOR_CLASS)
        allocated = floors.allocated(provider)
        survey = self._survey({key for key, size_mb in allocated.items() if not size_mb})
        capacity, traits = survey.report.capacity, set(map(flavors.trait, BRICKS))
        is_out = self._told and (survey.report.closed or self._told.get("observing"))
        is_offered = bool(offer or traits & tree.data(node).traits)
        if survey.report.agent_up:
            self._agent.note_placement(not is_out or is_offered)
        # nova calls this for each claim and deletion. A drain waits to hear that the offer is gone.
        if self._reported and survey.instances.keys() != self._reported.instances:
            self._is_outdated = True
        self._is_outdated |= survey.report.closed and is_offered
        # With no word from the agent yet, Placement keeps what it has.
        if is_out:
            tree.remove_traits(node, *traits)
            if survey.report.closed:
                offer = None if floors.give_back(provider, allocated) else offer
            elif not any(allocated.values()):
                offer = None
        elif capacity:
            total_mb = capacity.budget_mb - capacity.pool_mb
            reserved_mb = _reserved_mb(survey, capacity, total_mb - sum(allocated.values()))
            is_claim = not getattr(self._thread, "is_for_updates", False)
            if offer and reserved_mb > offer["reserved"] and is_claim:
                # A claim would fail if this lost a race with the scheduler, so it waits.
                reserved_mb, self._is_outdated = offer["reserved"], True
            offer = {
                "total": total_mb,
                "reserved": min(reserved_mb, total_mb),
                "min_unit": 1,
                "max_unit": total_mb,
                "step_size": 1,
                "allocation_ratio": 1.0,
            }
            offered = traits.intersection(map(flavors.trait, survey.report.bricks))
            tree.remove_traits(node, *traits - offered)
            tree.add_traits(node, *offered)
        if offer:
            tree.update_inventory(node, {**tree.data(node).inventory, flavors.FLOOR_CLASS: offer})

    def _survey(self, drained: Set[str] = frozenset()) -> _Survey:
        """The `drained` have no floor allocated, whatever their flavors say."""
        agent_up = self._ask_agent()
        told = self._told
        # Stopped instances count as well, as nova starts them without asking the scheduler.
        attributes = ["flavor", "numa_topology", "system_metadata"]
        listed = objects.InstanceList.get_by_host(
            context.get_admin_context(), self._host, attributes
        )
        here = [each for each in listed if each.vm_state != vm_states.DELETED]
        own = {
            each.uuid: instances.commitment_of(
                each.flavor, each.numa_topology, instances.adopted_spec(each, each.flavor)
            )
            for each in here
        }
        allocated = {
            each.uuid: _allocated_mb(each.flavor) for each in here if each.uuid not in drained
        }
        report = Report(agent_up, None, (), 0.0, 0.0, Load().plus(own.values()), {})
        if not told:
            return _Survey(report, own, 0)

        if told.get("observing"):
            # To the scheduler it is like any other host.
            return _Survey(replace(report, load=Load()), own, 0)

        committed = {key: Commitment(*pair) for key, pair in told["promises"].items()}
        visitors = {key: p for key, p in committed.items() if agent_up and key not in own}
        for key in own.keys() & committed.keys():
            # The agent knows which guests have no working balloon.
            if committed[key] == Commitment(own[key].ram_mb, None):
                own[key] = committed[key]
        capacity = Capacity.among(told)
        pool_free_mb = max(0, capacity.pool_mb - told["pool_granted_mb"])
        report = replace(
            report,
            capacity=capacity,
            bricks=() if self._no_balloon else tuple(told["bricks"]),
            pressure=round(told["pressure"], 2),
            pool_free=round(pool_free_mb / max(capacity.pool_mb, 1), 2),
            load=Load().plus([*own.values(), *visitors.values()]),
            visitors=visitors,
            closed=told.get("draining", False),
            need=_need(told) if agent_up else None,
        )
        # A managed visitor is a migration, which has its floor allocated.
        held = own | {key: p for key, p in visitors.items() if p.min_mb is None}
        unallocated_mb = sum(
            max(0, (p.min_mb or p.ram_mb) - allocated.get(key, 0)) for key, p in held.items()
        )
        return _Survey(report, own, unallocated_mb)

    def _ask_agent(self) -> bool:
        problem = None
        try:
            self._told = self._agent.capacity()
        except MemLegoError as error:
            problem = str(error)
        if problem and problem != self._problem:
            LOG.warning("This host takes no new managed instance: %s", problem)
        elif self._problem and not problem:
            LOG.info("The MemLego agent answers again")
        self._problem = problem
        return not problem


def _reserved_mb(survey: _Survey, capacity: Capacity, unused_mb: int) -> int:
    """So that what Placement shows as free is the largest floor that the next instance could have.

    Never more than is unused, as Placement lets no instance leave a provider that is overdrawn.
    """
    report = survey.report
    load = replace(report.load, count=report.load.count + 1, floors_mb=0, unmanaged_mb=0)
    wanted_mb = survey.unallocated_mb + admission.needed_mb(capacity, load) - capacity.pool_mb
    is_starved = report.need and report.need.is_starved
    return max(0, unused_mb if is_starved else min(wanted_mb, unused_mb))


def _need(told: Mapping[str, Any]) -> HostNeed | None:
    return HostNeed(**told["need"]) if "need" in told and not told["observing"] else None


def _has_moved(before: HostNeed | None, now: HostNeed | None) -> bool:
    if not (before and now):
        return before != now
    moved_mb = max(abs(now.need_mb - before.need_mb), abs(now.peak_mb - before.peak_mb))
    return now.is_starved != before.is_starved or moved_mb > now.room_mb * _NEWS_PART


def _gist(told: Mapping[str, Any]) -> dict[str, Any]:
    """With the figures that always drift in coarse steps."""
    return {
        **told,
        "need": None,
        "has_report": told.get("has_report", True),
        "overhead_mb": told["overhead_mb"] // _OVERHEAD_STEP_MB,
        "pressure": round(told["pressure"] * _STEPS),
        "pool_granted_mb": round(told["pool_granted_mb"] / max(told["pool_mb"], 1) * _STEPS),
    }


def _allocated_mb(flavor: Any) -> int:
    amount = flavor.extra_specs.get(flavors.FLOOR_KEY, "").strip()
    return int(amount) if amount.isdecimal() else 0
