# SPDX-License-Identifier: Apache-2.0
"""Each compute lends to the other's instances, whose flavor limits their disk."""

from contextlib import ExitStack

import pytest

from memlego_plugin import tools
from tests import debian
from tests.openstack.cloud.machine import OWN_PROGRAMS
from tests.openstack.rig import DAEMON
from tests.openstack.test_operations import finish_migration, start_migration
from tests.openstack.waiting import until

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]

LENT_MB = 256
SCRIPT = f"""{DAEMON}
mkdir -p /var/tmp && mount -t ext4 /dev/vdb /var/tmp
load file-resize 8
while :; do load file-direct 500; say verified; done
"""


@pytest.fixture
def lending(cloud, rig):
    with ExitStack() as stack:
        for compute in cloud.computes:
            tools.run("install", "-Dt", compute.path(OWN_PROGRAMS), debian.memcached())
            own = f"[remote_cache]\nlend_mb = {LENT_MB}\naddress = {compute.address}\n"
            own += "borrow_ratio = 8\n"
            stack.enter_context(cloud.with_agent_config(compute, lambda text, o=own: text + o))
        yield


def reader(rig, host):
    limit = {"quota:disk_read_iops_sec": "300"}
    flavor = rig.flavor(192, ephemeral_gb=1, extra_specs=limit, min_mb=192, cache_mb=2)
    return rig.boot(flavor, SCRIPT, image=rig.image(memlego_cache_disks="ephemeral"), host=host)


def reads_on(server):
    server.catch_up()
    for _ in range(2):
        server.hear("verified")


def borrows(server, lender):
    def remote(guest):
        return guest["remote_cache"] or {}

    server.until_guest(lambda guest: remote(guest).get("lender") == lender.name, "a lender")
    hits = remote(server.guest()).get("hits", 0)
    server.until_guest(lambda guest: remote(guest).get("hits", 0) > hits + 500, "hits")
    reads_on(server)


@pytest.mark.usefixtures("lending")
def test_an_instance_borrows_through_novas_operations_until_the_lender_needs_its_ram(cloud, rig):
    first, second = cloud.computes
    server = reader(rig, first.name)
    borrows(server, second)
    server.do("suspend", "SUSPENDED")
    server.do("resume")
    borrows(server, second)
    start_migration(server)
    finish_migration(server)
    borrows(server, first)

    rig.boot(rig.flavor(768), host=first.name)
    assert rig.status(first.name)["host"]["lent_mb"] == 0
    assert first.run("pgrep", "-x", "memcached", check=False).stdout == ""
    server.until_guest(lambda guest: not guest["remote_cache"]["lender"], "no lender")
    reads_on(server)


@pytest.mark.usefixtures("lending")
def test_an_instance_reads_on_and_is_paused_while_its_lender_is_cut_off(cloud, rig):
    first, second = cloud.computes
    server = reader(rig, first.name)
    borrows(server, second)
    route = "blackhole", first.address
    second.run("ip", "route", "add", *route)
    try:
        server.do("pause", "PAUSED")
        server.do("unpause")
        reads_on(server)
        until(lambda: "has lost its cache" in first.log("memlego-agent"), "the agent's word")
    finally:
        second.run("ip", "route", "del", *route)
