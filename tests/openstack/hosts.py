# SPDX-License-Identifier: Apache-2.0
"""nova's own scheduler objects, filled in as its host manager would."""

from uuid import uuid4

from nova import objects
from nova.scheduler.host_manager import HostState

from memlego_plugin.nova import instances
from memlego_plugin.policy.admission import Capacity, Load
from memlego_plugin.policy.report import Report

objects.register_all()


def flavor(ram_mb, **keys):
    extra_specs = {f"memlego:{key}": str(value) for key, value in keys.items()}
    return objects.Flavor(memory_mb=ram_mb, swap=1024, extra_specs=extra_specs)


def request(wanted, uuid=None, numa_topology=None):
    return objects.RequestSpec(
        flavor=wanted,
        instance_uuid=uuid or str(uuid4()),
        image=None,
        numa_topology=numa_topology,
        pci_requests=None,
        scheduler_hints={},
    )


def host(name, flavors=(), budget_mb=None, **told):
    """With no budget, it does not have MemLego."""
    state = HostState(name, name, None)
    state.stats = {}
    promises = {arrive(state): instances.commitment_of(each) for each in flavors}
    if budget_mb:
        visitors = told.get("visitors", {})
        told = {
            "agent_up": True,
            "capacity": Capacity(budget_mb, pool_mb=100, overhead_mb=50, backstop_mb=None),
            "bricks": ("balloon", "swap"),
            "pressure": 0.0,
            "pool_free": 1.0,
            "load": Load().plus([*promises.values(), *visitors.values()]),
            "visitors": visitors,
        } | told
        state.stats = Report(**told).to_stats(promises)
    return state


def arrive(state, **fields):
    """An instance as the scheduler lists it: perhaps with nothing but its UUID."""
    uuid = str(uuid4())
    state.instances[uuid] = objects.Instance(uuid=uuid, **fields)
    state.num_instances += 1
    return uuid
