# SPDX-License-Identifier: Apache-2.0
"""How many instances a host takes, and the reason that 'why' and 'capacity' give."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from memlego_plugin.cli.main import main
from memlego_plugin.cloud import requests
from memlego_plugin.cloud.hosts import Host
from memlego_plugin.policy.admission import Capacity, Load
from memlego_plugin.policy.needs import HostNeed
from memlego_plugin.policy.offer import Offer
from memlego_plugin.policy.report import Report
from memlego_plugin.spec import Spec
from memlego_plugin.spec.flavor import FLOOR_CLASS, extra_specs, trait

REPORT = Report(True, Capacity(1000, 100, 50, None), ("balloon",), 0.0, 1.0, Load(), {})
FREE = {"VCPU": 8, "MEMORY_MB": 4096, "DISK_GB": 500}
PLAIN = Offer(FREE, frozenset())
OURS = Offer(FREE | {FLOOR_CLASS: 900}, frozenset([trait("balloon")]), REPORT)


def request(ram_mb=512, keys=None, has_root_disk=True):
    flavor = SimpleNamespace(
        ram=ram_mb, vcpus=2, disk=20, ephemeral=1, swap=100, extra_specs=keys or {}
    )
    return requests.for_new(flavor, has_root_disk)


def host(offer=OURS, **fields):
    return Host("h", "p", offer, **fields)


def reporting(**fields):
    return host(replace(OURS, report=replace(REPORT, **fields)))


MANAGED = request(keys=extra_specs(Spec(128)))
SILENT = host(replace(OURS, report=None), silence="no answer")


def test_it_asks_placement_for_what_nova_would():
    assert dict(MANAGED.resources) == {"VCPU": 2, "MEMORY_MB": 512, "DISK_GB": 22, FLOOR_CLASS: 128}
    other = request(keys={"resources:VCPU": "0", "resources:PCPU": "2"}, has_root_disk=False)
    assert dict(other.resources) == {"MEMORY_MB": 512, "DISK_GB": 2, "PCPU": 2}


@pytest.mark.parametrize(
    ("wanted", "where", "count", "reason"),
    [
        (MANAGED, host(outage="it is down"), 0, "it is down"),
        (MANAGED, host(PLAIN), 0, "does not have MemLego"),
        (MANAGED, SILENT, 0, "no answer"),
        (MANAGED, reporting(closed=True), 0, "being drained"),
        (MANAGED, reporting(need=HostNeed(900, 950, 950, True)), 0, "short of memory"),
        (MANAGED, host(replace(OURS, traits=frozenset())), 0, "lacks the trait CUSTOM_MEMLEGO_B"),
        (request(900), host(), 0, "raise budget_mb to 1050"),
        # Placement alone would take four. The pool, room to boot and QEMU leave room for two.
        (MANAGED, host(), 2, "too small for floors 384 + room to boot 384"),
        (request(), SILENT, 4, "0 VCPU left on it"),
        (request(4096, {"hw:mem_page_size": "1GB"}), host(), 1, "0 MEMORY_MB left"),
        (request(), host(Offer({"VCPU": 7, "MEMORY_MB": 4096}, frozenset())), 3, "1 VCPU left"),
    ],
)
def test_each_limit_is_counted_and_named(wanted, where, count, reason):
    found, why = where.room_for(wanted, {"p"})
    assert (found, reason in why) == (count, True), why


def test_a_host_that_placement_does_not_offer_takes_none():
    assert host(PLAIN).room_for(request(), set())[0] == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("adopt --fraction 0.25", "say which instances"),
        ("adopt web --all --undo", "say which instances"),
        ("adopt --all --fraction 25", "write 0.25 or 25%"),
        ("adopt --all --fraction nan", "write 0.25 or 25%"),
        ("adopt --all --observed --least-record soon", "'soon' is not a time"),
        ("rebalance --at-once 0", "use a number from 1 to 100"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_asked(capsys, words, message):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err
