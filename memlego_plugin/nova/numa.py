# SPDX-License-Identifier: Apache-2.0
"""Keeping each NUMA node within its real memory.

An instance with a NUMA topology can use only the memory of its nodes, and the agent's accounts are
for the whole host. So such an instance counts on its nodes with all of its RAM, managed or not.
nova keeps those accounts, but would multiply each node by ram_allocation_ratio.
"""

from typing import Any

from nova import objects
from nova.virt import hardware

from memlego_plugin.errors import NoRoomError

_MOST_SMALL_PAGE_KB = 64


def has_huge_pages(topology: Any) -> bool:
    """A request for pages of any size may yet get small ones."""
    sizes = [cell.pagesize or 0 for cell in topology.cells] if topology else [0]
    return all(kb > _MOST_SMALL_PAGE_KB or kb == hardware.MEMPAGES_LARGE for kb in sizes)


def fit(host: Any, request: Any) -> str | None:
    """For the filter. Returns why not, and leaves the limits by which the host's claim will go."""
    if not request.numa_topology or not host.numa_topology:
        return None
    # NUMATopologyFilter makes its limits of this ratio, and may run before this filter or after.
    host.ram_allocation_ratio = min(host.ram_allocation_ratio, 1.0)
    limits = host.limits.setdefault(
        "numa_topology", objects.NUMATopologyLimits(cpu_allocation_ratio=host.cpu_allocation_ratio)
    )
    limits.ram_allocation_ratio = host.ram_allocation_ratio
    wanted = request.numa_topology.obj_clone()
    if not (fitted := hardware.numa_fit_instance_to_host(host.numa_topology, wanted, None, limits)):
        return "its NUMA nodes lack the memory or the CPUs, and their memory is not overcommitted"
    return _overfilled(hardware.numa_usage_from_instance_numa(host.numa_topology, fitted), fitted)


def check_claim(context: Any, instance: Any) -> None:
    """For the driver. nova's own claim does not hold pinned instances to the limits."""
    if instance.numa_topology:
        node = objects.ComputeNode.get_by_host_and_nodename(context, instance.host, instance.node)
        topology = objects.NUMATopology.obj_from_db_obj(node.numa_topology)
        if reason := _overfilled(topology, instance.numa_topology):
            raise NoRoomError(reason)


def _overfilled(host: Any, instance: Any) -> str | None:
    """`host` has the instance in its usage. Small pages cannot be had from a node's huge ones."""
    own = set() if has_huge_pages(instance) else {cell.id for cell in instance.cells}
    for node in host.cells:
        huge = [pages for pages in node.mempages if pages.size_kb > _MOST_SMALL_PAGE_KB]
        has_mb = node.memory - (sum(pages.total * pages.size_kb for pages in huge) >> 10)
        used_mb = node.memory_usage - (sum(pages.used * pages.size_kb for pages in huge) >> 10)
        if node.id in own and used_mb > has_mb:
            return f"NUMA node {node.id} has {has_mb} MiB for instances of {used_mb}"
    return None
