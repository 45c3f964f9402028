# SPDX-License-Identifier: Apache-2.0
"""The filter and the weigher. They keep no state, and call no other service for a host."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from nova import context, exception, objects
from nova.scheduler import filters, utils, weights

from memlego_plugin.errors import InvalidError
from memlego_plugin.nova import groups, instances, numa, options
from memlego_plugin.policy import report
from memlego_plugin.policy.admission import Commitment, Load
from memlego_plugin.policy.report import Report
from memlego_plugin.spec import Spec
from memlego_plugin.spec import flavor as flavors

# Under nova's name, so that its log levels apply.
LOG = logging.getLogger("nova.scheduler.memlego")
CONF = options.registered()

_MOST_REASONS_LOGGED = 10
# Beside 1 each for low pressure and for room in the pool.
_HEADROOM_WEIGHT = 6
# Beyond this, the next member is better off elsewhere than near its group.
_MOST_PRESSURE = 0.5
_PINNING_PROPERTIES = ("hw_locked_memory", "hw_mem_encryption")


class MemLegoFilter(filters.BaseHostFilter):
    """Holds the admission rule on MemLego hosts, and keeps managed instances off the others."""

    def filter_all(self, hosts: Iterable[Any], request: Any) -> Iterator[Any]:
        try:
            ceiling = _ceiling(request)
            if utils.request_is_rebuild(request):
                # The instance has its place. Only its image is new.
                yield from hosts
                return
        except InvalidError as error:
            # No host could take it, and this way its owner learns why.
            LOG.info("Instance %s cannot work on any host: %s", request.instance_uuid, error)
            raise exception.NoValidHost(reason=f"MemLego: {error}") from None

        adopted = None if ceiling else _adopted_spec(request)
        uuid, spec = request.instance_uuid, ceiling or adopted
        bricks = spec.bricks if spec else ()
        wanted = instances.commitment_of(request.flavor, request.numa_topology, adopted)
        refusals = []
        for host in hosts:
            if reason := _obstacle(host, request, wanted, bricks):
                LOG.debug("%s cannot take instance %s: %s", host.host, uuid, reason)
                refusals.append(f"{host.host}: {reason}")
            else:
                yield host
        if refusals:
            first = ". ".join(refusals[:_MOST_REASONS_LOGGED])
            LOG.info("%d hosts cannot take instance %s. %s", len(refusals), uuid, first)

    def host_passes(self, host: Any, request: Any) -> bool:
        return any(True for _ in self.filter_all([host], request))


class MemLegoWeigher(weights.BaseHostWeigher):
    """Prefers hosts whose guests leave the most RAM unused, now and at their last day's peak.

    Then come low pressure and a pool with room. The instance's trust group outweighs them all.
    """

    minval = 0.0
    maxval = 1.0

    def weight_multiplier(self, host: Any) -> float:
        default = CONF.memlego.weight_multiplier
        return float(utils.get_weight_multiplier(host, "memlego_weight_multiplier", default))

    def weigh_objects(self, weighed: list[Any], request: Any) -> list[float]:
        """nova scales these by minval and maxval, but does not cut them off."""
        own = super().weigh_objects(weighed, request)
        near = _near_its_group([each.obj for each in weighed], request)
        bonus = CONF.memlego.group_weight
        return [w + bonus * (each.obj.host in near) for w, each in zip(own, weighed, strict=True)]

    def _weigh_object(self, host: Any, request: Any) -> float:
        try:
            told = Report.from_stats(host.stats)
        except ValueError:
            return self.minval
        if not told:
            # Nothing there competes for the instance's memory.
            return self.maxval
        headroom = _headroom(host, told, request)
        weight = (_HEADROOM_WEIGHT * headroom + 1 - told.pressure + told.pool_free) / (
            _HEADROOM_WEIGHT + 2
        )
        LOG.debug(
            "%s weighs %.2f for instance %s: headroom %.2f, pressure %.2f, pool free %.2f",
            *(host.host, weight, request.instance_uuid, headroom, told.pressure, told.pool_free),
        )
        return weight


def _headroom(host: Any, told: Report, request: Any) -> float:
    """The part of its room that would be left. What has not been measured yet counts whole."""
    if not (need := told.need):
        return 1 - told.pressure
    unmeasured = 1 + max(0, host.num_instances - told.load.count + len(told.visitors))
    used_mb = (need.need_mb + need.peak_mb) / 2 + unmeasured * request.flavor.memory_mb
    return max(0.0, 1 - used_mb / max(need.room_mb, 1))


def _near_its_group(hosts: list[Any], request: Any) -> set[str]:
    if not CONF.memlego.group_weight or not instances.allows_pipes(request.flavor):
        return set()
    # One request may be for several instances, which are in no database yet.
    if "_memlego_group" not in vars(request):
        try:
            found = groups.hosts_of_fellows(request)
        except Exception as error:
            LOG.warning("Cannot find the trust group of %s: %s", request.instance_uuid, error)
            found = None
        vars(request)["_memlego_group"] = found, {host.host: host.num_instances for host in hosts}
    fellows, counts = vars(request)["_memlego_group"]
    if fellows is None:
        return set()
    return {
        host.host
        for host in hosts
        if host.host in fellows or host.num_instances > counts.get(host.host, host.num_instances)
        if not _is_pressed(host) and not _is_shunned(host, request)
    }


def _is_pressed(host: Any) -> bool:
    try:
        told = Report.from_stats(host.stats)
    except ValueError:
        return True
    return not told or told.pressure >= _MOST_PRESSURE


def _is_shunned(host: Any, request: Any) -> bool:
    """By a server group's soft anti-affinity. The hard kind is a filter."""
    apart = request.instance_group if "instance_group" in request else None
    if not apart or apart.policy != "soft-anti-affinity":
        return False
    others = set(apart.members).difference([request.instance_uuid])
    return host.host in (apart.hosts or ()) or not others.isdisjoint(host.instances)


def _ceiling(request: Any) -> Spec | None:
    flavor = instances.flavor_of(request.flavor)
    ceiling = flavor.ceiling()
    if _is_boot(request):
        flavor.check_new(has_numa=bool(request.numa_topology))
    if ceiling and request.image and "properties" in request.image:
        properties = request.image.properties
        flavors.check_movable({key: str(properties.get(key)) for key in _PINNING_PROPERTIES})
    if ceiling and request.pci_requests and request.pci_requests.requests:
        raise InvalidError(
            "a port needs PCI passthrough, so a balloon would free nothing: "
            "use a normal port, or a flavor without MemLego"
        )
    return ceiling


def _is_boot(request: Any) -> bool:
    return not _is_move(request) and not utils.request_is_rebuild(request)


def _is_move(request: Any) -> bool:
    """nova names the cell of an instance that moves, unless it may leave that."""
    place = request.requested_destination if "requested_destination" in request else None
    return bool(place and (("cell" in place and place.cell) or place.allow_cross_cell_move))


def _adopted_spec(request: Any) -> Spec | None:
    """A request does not have the instance's metadata, so each move costs two queries."""
    if not _is_move(request):
        return None
    admin, uuid = context.get_admin_context(), request.instance_uuid
    cell = objects.InstanceMapping.get_by_instance_uuid(admin, uuid).cell_mapping
    with context.target_cell(admin, cell) as in_cell:
        instance = objects.Instance.get_by_uuid(in_cell, uuid, ["system_metadata"])
    return instances.adopted_spec(instance, request.flavor)


def _obstacle(host: Any, request: Any, wanted: Commitment, bricks: tuple[str, ...]) -> str | None:
    """`bricks` is empty for an ordinary instance."""
    try:
        told = Report.from_stats(host.stats)
    except ValueError as error:
        return f"its report cannot be read ({error}): upgrade MemLego on the scheduler"
    if not told:
        return "it does not have MemLego" if bricks else None
    if reason := told.obstacle(bricks) or numa.fit(host, request):
        return reason

    uuid, listed = request.instance_uuid, host.instances
    unreported = report.unreported(host.stats, listed)
    # nova's count is fresher than its list, which lacks instances that are being built, and
    # keeps those that have live-migrated away for minutes.
    newcomers = max(0, host.num_instances - len(listed) + len(unreported))
    come = sorted(unreported)[:newcomers]
    coming = [_guess(listed[key], wanted) for key in come if key != uuid]
    # Those that are not listed are most likely the rest of this very burst.
    coming += [wanted] * (1 + newcomers - len(come))
    # If it fits beside all that were reported, it does not matter which have gone since.
    if not told.shortfall(told.load.plus(coming)):
        return None
    reported = report.instances(host.stats).items()
    staying = [commitment for key, commitment in reported if key in listed and key != uuid]
    staying += [p for key, p in told.visitors.items() if key != uuid and key not in come]
    return told.shortfall(Load().plus(staying + coming))


def _guess(instance: Any, wanted: Commitment) -> Commitment:
    """To load a flavor would be a call to the database. The agent has the last word."""
    loaded = "flavor" in instance and "extra_specs" in instance.flavor
    return instances.commitment_of(instance.flavor) if loaded else wanted
