# SPDX-License-Identifier: Apache-2.0
"""Giving a floor to an instance of an ordinary flavor, and taking it away: memlego adopt.

nova's API has no field that only an operator can write. So nova-compute serves this itself, over
the broker, and keeps the floor in the instance's system metadata.
"""

import logging
from typing import Any

import oslo_messaging
from nova import context, exception, objects, utils
from nova import rpc as nova_rpc
from nova.compute import vm_states

from memlego_plugin.api import rpc
from memlego_plugin.errors import InvalidError, MemLegoError, NotFoundError
from memlego_plugin.nova import instances
from memlego_plugin.nova.agent import Agent
from memlego_plugin.nova.instances import ADOPTED
from memlego_plugin.spec import Spec
from memlego_plugin.spec import flavor as flavors

LOG = logging.getLogger("nova.virt.memlego")

_AT_REST = vm_states.ACTIVE, vm_states.STOPPED, vm_states.PAUSED


class Endpoint:
    target = oslo_messaging.Target(version="1.0")

    def __init__(self, agent: Agent, host: str) -> None:
        self._agent = agent
        self._host = host

    def serve(self) -> None:
        target = oslo_messaging.Target(rpc.TOPIC, rpc.COMPUTE_TOPIC, server=self._host)
        nova_rpc.get_server(target, [self]).start()

    def adopt(self, _: object, uuid: str, min_mb: int | None, dry_run: bool) -> object:
        """With no `min_mb`, it is undone. The result is the floor that the instance had."""
        try:
            # nova's own operations on the instance take this lock too.
            return {"result": utils.synchronized(uuid)(self._change)(uuid, min_mb, dry_run)}
        except MemLegoError as error:
            return {"error": {"code": error.code, "message": str(error)}}

    def _change(self, uuid: str, min_mb: int | None, dry_run: bool) -> int | None:
        instance = self._find(uuid)
        before = instances.adopted_spec(instance, instance.flavor)
        if min_mb is None and ADOPTED not in instance.system_metadata:
            return None
        if instance.task_state or instance.vm_state not in _AT_REST:
            state = instance.task_state or instance.vm_state
            raise InvalidError(f"it is {state}: try again when it is active or shut off")
        spec = None if min_mb is None else _checked(instance, min_mb)
        if not dry_run:
            self._apply(instance, before, spec)
            LOG.info("Instance %s has the adopted floor %s", uuid, min_mb)
        return before.min_mb if before else None

    def _find(self, uuid: str) -> Any:
        attributes = ["flavor", "system_metadata", "numa_topology"]
        try:
            instance = objects.Instance.get_by_uuid(context.get_admin_context(), uuid, attributes)
        except exception.NotFound:
            instance = None
        if not instance or instance.host != self._host:
            raise NotFoundError(f"it is no longer on {self._host}: try again")
        return instance

    def _apply(self, instance: Any, before: Spec | None, spec: Spec | None) -> None:
        """The agent goes first, as it may refuse. Doing it again mends a change that broke off."""
        if spec:
            instance.system_metadata[ADOPTED] = f"{spec.min_mb}/{instance.flavor.memory_mb}"
        else:
            del instance.system_metadata[ADOPTED]
        has_domain_changed = bool(before or spec)
        if has_domain_changed:
            self._agent.adopt(instance.uuid, instances.budgeted_mb(instance), spec)
        try:
            instance.save(expected_task_state=[None])
        except (exception.NovaException, oslo_messaging.MessagingException) as error:
            if has_domain_changed:
                self._agent.adopt(instance.uuid, instances.budgeted_mb(instance), before)
            raise MemLegoError(f"nova did not record it ({error}): try again") from None


def _checked(instance: Any, min_mb: int) -> Spec:
    flavor = instances.flavor_of(instance.flavor)
    if flavor.managed:
        raise InvalidError("its flavor gives it a floor: resize it to change that")
    flavors.check_movable({**flavor.extra_specs, **instances.image_properties(instance)})
    spec = Spec.adopted(min_mb)
    spec.check_ram(flavor.ram_mb)
    return spec
