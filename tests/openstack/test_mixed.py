# SPDX-License-Identifier: Apache-2.0
"""MemLego comes to a running cloud one host at a time, and hosts differ."""

import re

import pytest

from memlego_plugin.spec.flavor import FLOOR_CLASS, trait
from memlego_plugin.spec.model import BRICKS
from tests.openstack.rig import DAEMON
from tests.openstack.waiting import until


def definition(compute, server):
    xml = compute.virsh("dumpxml", "--inactive", server.id).stdout
    return re.sub("<nova:creationTime>.*", "", xml)


@pytest.mark.long
def test_memlego_is_installed_under_running_instances_and_one_joins_by_resize(cloud, bare_rig):
    rig, (first, second) = bare_rig, cloud.computes
    cloud.set_up(False, False)
    plain = rig.flavor(192, swap_disk_mb=128)
    managed = rig.flavor(192, swap_disk_mb=128, min_mb=128, swap_mb=64)
    script = f"{DAEMON}while wait_for_nudge; do say alive; done"
    stays, joins = (rig.create(plain, script, host=first.name) for _ in range(2))
    for server in (stays, joins):
        server.until("ACTIVE")
        server.hear("up")
    stays.do("reboot", type="HARD")
    stays.hear("up", new_boot=True)
    stock_xml = definition(first, stays)

    cloud.set_up(True, False)
    for server in (stays, joins):
        server.nudge()
        server.hear("alive")
        assert server.guest()["min_mb"] is None
    floors = rig.placement(first.name, "inventories")[FLOOR_CLASS]
    # With the overhead of their QEMUs, and of the next one.
    assert (floors["total"], floors["reserved"]) == (1100 - 128, 2 * 192 + 3 * 100)
    assert {trait("balloon"), trait("swap")} <= set(rig.placement(first.name, "traits"))
    assert FLOOR_CLASS not in rig.placement(second.name, "inventories")

    told = rig.memlego("status", "--all-hosts").stdout
    assert re.search(f"{stays.show().name} +{stays.id} +{rig.project.name} +running +192 ", told)
    assert f"Host {second.name} has no MemLego" in told

    joins.do("resize", "VERIFY_RESIZE", flavorRef=managed.id)
    joins.act("confirmResize")
    assert joins.host == first.name
    joins.until_bricks("balloon", "demand", "swap")
    # Up to release 31, nova sets neither.
    assert "autodeflate='on' freePageReporting='on'" in definition(first, joins)
    to_boot_mb = 192 - 128
    until(lambda: rig.reserved_mb(first.name) == 192 + 3 * 100 + to_boot_mb, "Placement")
    assert rig.placement(first.name, "usages")[FLOOR_CLASS] == 128

    stays.do("reboot", type="HARD")
    assert definition(first, stays) == stock_xml

    # Too large for what is left of the first host's budget, though not for nova's ratio.
    assert rig.boot(rig.flavor(512)).host == second.name
    assert f"{first.name}: a budget of 1100 MiB is too small" in cloud.controller.log("n-sch")
    # With no keys for Placement, only the filter keeps it off the host without MemLego.
    stray = rig.create(rig.flavor(192, extra_specs={"memlego:min_mb": "128"}), host=second.name)
    stray.until("ERROR")
    assert f"{second.name}: it does not have MemLego" in cloud.controller.log("n-sch")


@pytest.mark.long
def test_a_host_with_no_ivshmem_offers_all_but_swap_and_pipes(cloud, rig):
    host = cloud.computes[1].name

    def offers(*bricks):
        # nova disables a host from when libvirtd restarts until it has found it again.
        traits = {
            each
            for each in rig.placement(host, "traits")
            if "MEMLEGO" in each or "DISABLED" in each
        }
        enabled = next(rig.admin.compute.services(host=host)).status == "enabled"
        return enabled and traits == set(map(trait, bricks)) and cloud.report(host).bricks == bricks

    with cloud.computes[1].without_ivshmem():
        until(lambda: offers("balloon", "demand", "burst"), "the trait to go")
        missing = rig.status(host)["host"]["missing_bricks"]
        # The test cloud's hosts have no cgroups.
        assert missing.pop("cold")
        assert missing == dict.fromkeys(("swap", "cache", "pipe"), "the host's QEMU has no ivshmem")
        ballooned = rig.boot(rig.flavor(192, min_mb=128), host=host)
        refused = rig.create(rig.flavor(192, 128, min_mb=128, swap_mb=64), host=host)
        refused.until("ERROR")
        assert refused.fault.startswith("No valid host")
        ballooned.until_bricks("balloon")
        rig.delete_servers()
    until(lambda: offers(*BRICKS), "the trait to come back")


@pytest.mark.long
def test_an_agent_with_kollas_queue_settings_answers_the_others(cloud, rig):
    compute = cloud.computes[1]
    config = compute.path("/etc/memlego/memlego.conf")
    usual = config.read_text()
    queues = "[oslo_messaging_rabbit]\nuse_queue_manager = true\n"
    try:
        config.write_text(f"{usual}{queues}[oslo_concurrency]\nlock_path = /run/lock/memlego\n")
        compute.restart("memlego-agent")
        compute.wait_for_agent()
        until(
            lambda: not compute.run("memlego", "status", "--all-hosts", check=False).returncode,
            "it",
        )
        assert rig.status(compute.name)["host"]["name"] == compute.name
    finally:
        config.write_text(usual)
        compute.restart("memlego-agent")
        compute.wait_for_agent()
