# SPDX-License-Identifier: Apache-2.0
"""The way back to stock nova, under running instances."""

import json

import pytest

from memlego_plugin.spec.flavor import FLOOR_CLASS, trait
from memlego_plugin.spec.model import BRICKS
from tests.openstack.keeper import keeper, swap_hard
from tests.openstack.test_operations import check_only_on, finish_migration, start_migration
from tests.openstack.waiting import until


def doctor(machine, *words):
    found = json.loads(machine.run("memlego", "doctor", "--json", *words, check=False).stdout)
    return {(each["check"], each["level"]) for each in found["findings"]}


def test_the_doctor_and_the_journal_know_a_compute_and_its_instances(cloud, rig):
    compute = cloud.computes[0]
    server = rig.boot(rig.flavor(192, min_mb=128), host=compute.name)
    server.hear("up")
    compute.check_stack()
    schedulers = cloud.controller.dir / "etc/nova/nova.conf"
    found = doctor(compute, f"--nova-conf={schedulers}", "--nova-conf=/etc/nova/nova.conf")
    sound = ("driver", "filter", "ratio", "broker", "vendordata", "bundle", "agent")
    assert {(check, "ok") for check in sound} <= found
    assert "fault" not in {level for _, level in found}

    title = rig.tenant.compute.get_server(server.id).name
    assert (server.guest()["project"], server.guest()["title"]) == (rig.project.id, title)
    until(
        lambda: "is admitted" in compute.run("memlego", "explain", title, check=False).stdout,
        "the journal",
    )


@pytest.mark.long
def test_a_drained_instance_migrates_and_is_managed_again_after_a_hard_reboot(cloud, rig):
    first, second = cloud.computes
    server = keeper(rig, rig.flavor(192, 256, min_mb=160, swap_mb=64), host=first.name)
    first.run("memlego", "drain")
    try:
        # Running, it would use post-copy, for which the test cloud's QEMU has no userfaultfd.
        server.do("pause", "PAUSED")
        start_migration(server)
        finish_migration(server, "PAUSED")
        check_only_on(rig, server, second.name)
    finally:
        first.run("memlego", "drain", "--cancel")
    server.do("unpause")
    swap_hard(server)
    assert (server.guest()["current_mb"], server.guest()["min_mb"]) == (192, None)

    server.do("reboot", type="HARD")
    # Its daemon is started from its config drive, which nova 34 leaves blank in a block migration.
    server.until_guest(lambda guest: guest["min_mb"] == 160 and guest["window"], "its spec")
    server.until_bricks("balloon")
    until(lambda: FLOOR_CLASS in rig.placement(first.name, "inventories"), "Placement")
    assert rig.placement(second.name, "usages")[FLOOR_CLASS] == 160


@pytest.mark.long
@pytest.mark.timeout(1500)
def test_drained_hosts_go_back_to_stock_nova_with_instances_intact_and_placement_clean(cloud, rig):
    def check_intact():
        swap_hard(server)
        server.nudge()
        server.hear("calm")

    first, second = cloud.computes
    managed = rig.flavor(192, 256, min_mb=160, swap_mb=64)
    server = keeper(rig, managed, host=first.name)
    stopped = rig.boot(managed, host=first.name)
    stopped.do("os-stop", "SHUTOFF")
    assert rig.placement(first.name, "usages")[FLOOR_CLASS] == 2 * 160

    # A drain that is cancelled leaves the floors counted, though no longer as allocations.
    first.run("memlego", "drain")
    assert FLOOR_CLASS not in rig.placement(first.name, "inventories")
    stopped.do("os-start")
    first.run("memlego", "drain")
    assert stopped.guest()["min_mb"] is None
    stopped.do("os-stop", "SHUTOFF")
    for flavor in (managed, rig.flavor(192)):
        rig.create(flavor, host=first.name).until("ERROR")
    assert f"{first.name}: it is being drained" in cloud.controller.log("n-sch")
    first.run("memlego", "drain", "--cancel")
    floors = until(lambda: rig.placement(first.name, "inventories").get(FLOOR_CLASS), "Placement")
    assert floors["reserved"] == 2 * 160

    for compute in (first, second):
        compute.run("memlego", "drain")
        assert not compute.leftovers()
    cloud.set_up(False, False)
    # Placement refuses these while any provider or allocation has them.
    names = [f"resource_classes/{FLOOR_CLASS}", *(f"traits/{trait(brick)}" for brick in BRICKS)]
    for name in names:
        assert rig.admin.placement.delete(f"/{name}", microversion="1.26").status_code == 204

    server.do("suspend", "SUSPENDED")
    server.do("resume")
    check_intact()
    stopped.do("os-start")
    assert "urn:memlego" not in first.virsh("dumpxml", stopped.id).stdout
    stopped.do("resize", "VERIFY_RESIZE", flavorRef=rig.flavor(192, 256).id)
    stopped.act("confirmResize")
    check_intact()
