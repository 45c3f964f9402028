# SPDX-License-Identifier: Apache-2.0
"""The reason that 'memlego why' gives for a host."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from memlego_plugin.cloud.demand import Demand
from memlego_plugin.cloud.hosts import Host
from memlego_plugin.policy.admission import Capacity, Load
from memlego_plugin.policy.report import Report
from memlego_plugin.spec import Spec
from memlego_plugin.spec.flavor import FLOOR_CLASS, extra_specs, trait

REPORT = Report(True, Capacity(1000, 100, 50, None), ("balloon",), 0.0, 1.0, Load(), {})
FREE = {"VCPU": 8, "MEMORY_MB": 4096, "DISK_GB": 50}
PLAIN = Host("h", "p", None, FREE, frozenset())
OURS = Host("h", "p", None, FREE | {FLOOR_CLASS: 900}, frozenset([trait("balloon")]), REPORT)


def demand(ram_mb=512, keys=None, has_root_disk=True):
    flavor = SimpleNamespace(
        ram=ram_mb, vcpus=2, disk=20, ephemeral=1, swap=100, extra_specs=keys or {}
    )
    return Demand.of(flavor, has_root_disk)


MANAGED = demand(keys=extra_specs(Spec(128)))


def test_it_asks_placement_for_what_nova_would():
    assert MANAGED.query() == {"resources": f"VCPU:2,MEMORY_MB:512,DISK_GB:22,{FLOOR_CLASS}:128"}
    other = demand(keys={"resources:VCPU": "0", "resources:PCPU": "2"}, has_root_disk=False)
    assert other.resources == {"MEMORY_MB": 512, "DISK_GB": 2, "PCPU": 2}


@pytest.mark.parametrize(
    ("wanted", "host", "is_candidate", "reason"),
    [
        (MANAGED, replace(OURS, outage="it is down"), True, "it is down"),
        (MANAGED, PLAIN, False, "does not have MemLego"),
        (MANAGED, replace(OURS, report=None, silence="no answer"), True, "no answer"),
        (MANAGED, replace(OURS, report=replace(REPORT, closed=True)), False, "being drained"),
        (demand(900), OURS, True, "raise budget_mb to 1050"),
        (
            MANAGED,
            replace(OURS, traits=frozenset()),
            True,
            "lacks the trait CUSTOM_MEMLEGO_BALLOON",
        ),
        (demand(), replace(PLAIN, free=FREE | {"VCPU": 1}), False, "1 VCPU left on it"),
        (demand(), PLAIN, False, "larger than the host"),
    ],
)
def test_each_obstacle_is_named(wanted, host, is_candidate, reason):
    assert reason in wanted.obstacle(host, is_candidate)


def test_a_host_with_room_has_none():
    assert MANAGED.obstacle(OURS, True) is None
    assert demand(4096, {"hw:mem_page_size": "1GB"}).obstacle(OURS, True) is None
    assert demand().obstacle(replace(OURS, report=None, silence="no answer"), True) is None
