# SPDX-License-Identifier: Apache-2.0
"""A host of two NUMA nodes, under nova's own filter and its own placing of instances."""

import itertools

import pytest
from nova import objects
from nova.scheduler.filters.numa_topology_filter import NUMATopologyFilter
from nova.virt import hardware

from memlego_plugin.nova.scheduler import MemLegoFilter
from tests.openstack.hosts import flavor, host, request

GB = 1024


def node(number, huge_gb):
    cpus = set(range(32 * number, 32 * number + 32))
    pages = {4: (64 - huge_gb) << 18, 1 << 20: huge_gb}
    return objects.NUMACell(
        id=number,
        socket=number,
        cpuset={cpu for cpu in cpus if cpu % 2},
        pcpuset={cpu for cpu in cpus if not cpu % 2},
        memory=64 * GB,
        cpu_usage=0,
        memory_usage=0,
        pinned_cpus=set(),
        siblings=[{cpu} for cpu in cpus],
        mempages=[
            objects.NUMAPagesTopology(size_kb=size_kb, total=count, used=0, reserved=0)
            for size_kb, count in pages.items()
        ],
    )


def two_nodes(budget_mb=126 * GB, huge_gb=0):
    state = host("h", [], budget_mb)
    state.numa_topology = objects.NUMATopology(cells=[node(0, huge_gb), node(1, huge_gb)])
    state.ram_allocation_ratio, state.cpu_allocation_ratio = 2.0, 4.0
    state.allocation_candidates = [{"mappings": {}}]
    return state


def boot(state, wanted, extra_specs, filters=(NUMATopologyFilter, MemLegoFilter)):
    """The node that it gets, by the limits that nova passes on to the compute's claim."""
    wanted.vcpus, wanted.name = 2, "numa"
    wanted.extra_specs |= extra_specs
    image = objects.ImageMeta.from_dict({"properties": {}})
    asked = request(wanted, numa_topology=hardware.numa_get_constraints(wanted, image))
    asked.image = image
    # The scheduler makes a host's state anew for each request.
    state.ram_allocation_ratio, state.limits = 2.0, {}
    if not all(each().host_passes(state, asked) for each in filters):
        return None
    limits = state.limits["numa_topology"]
    fitted = hardware.numa_fit_instance_to_host(
        state.numa_topology, asked.numa_topology, None, limits
    )
    state.numa_topology = hardware.numa_usage_from_instance_numa(state.numa_topology, fitted)
    return fitted.cells[0].id


def test_nova_alone_overfills_a_node():
    state = two_nodes()
    nodes = [
        boot(state, flavor(38 * GB), {"hw:numa_nodes": "1"}, [NUMATopologyFilter]) for _ in range(3)
    ]
    assert None not in nodes


@pytest.mark.parametrize(
    "filters", [*itertools.permutations([NUMATopologyFilter, MemLegoFilter]), [MemLegoFilter]]
)
@pytest.mark.parametrize("keys", [{}, {"min_mb": 4 * GB}])
@pytest.mark.parametrize("binding", [{"hw:numa_nodes": "1"}, {"hw:cpu_policy": "dedicated"}])
def test_only_one_instance_of_38_gib_fits_each_node_of_64(filters, keys, binding):
    state = two_nodes()
    nodes = [boot(state, flavor(38 * GB, **keys), binding, filters) for _ in range(3)]
    assert (set(nodes[:2]), nodes[2]) == ({0, 1}, None)


def test_huge_pages_count_on_their_node_and_not_in_the_budget():
    state = two_nodes(budget_mb=30 * GB, huge_gb=48)
    assert boot(state, flavor(40 * GB), {"hw:mem_page_size": "1GB"}) is not None
    small = [boot(state, flavor(10 * GB), {"hw:numa_nodes": "1"}) for _ in range(4)]
    assert 0 < len(placed := [each for each in small if each is not None]) == len(set(placed))
