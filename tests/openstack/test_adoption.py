# SPDX-License-Identifier: Apache-2.0
"""Instances of ordinary flavors get floors while they run, and keep them."""

import pytest

from tests.openstack.test_operations import finish_migration, start_migration
from tests.openstack.waiting import until

pytestmark = pytest.mark.long

HOLDER = "load resize 40; say loaded; while wait_for_nudge; do load verify; say verified; done"


def floors(told):
    return [(each["before_mb"], each["min_mb"], each["refusal"]) for each in told["instances"]]


def has_floor(server, min_mb):
    server.until_guest(lambda guest: guest["min_mb"] == min_mb, f"the floor {min_mb}")


def test_adoption_makes_room_with_no_reboot_and_is_undone_only_if_there_is_room(cloud, rig):
    def fits():
        return rig.ask("capacity", "--flavor", small.name)["hosts"][0]["fits"]

    home = cloud.computes[0]
    plain, small = rig.flavor(384), rig.flavor(256, min_mb=128)
    servers = [rig.boot(plain, HOLDER, host=home.name) for _ in range(2)]
    for server in servers:
        server.hear("loaded")
    until(lambda: fits() == 0, "a full host")
    refused = home.run("memlego", "domain", "set", server.id, "--min-mb=128", check=False)
    assert (refused.returncode, "use 'memlego adopt'" in refused.stderr) == (2, True)

    choice = "--flavor", plain.name, "--project", rig.project.name, "--host", home.name
    assert (
        floors(rig.ask("adopt", *choice, "--fraction=25%", "--dry-run")) == [(None, 96, None)] * 2
    )
    assert server.guest()["min_mb"] is None
    assert "frees 576 MiB" in rig.memlego("adopt", *choice, "--fraction=0.25").stdout
    assert floors(rig.ask("adopt", *choice, "--fraction=0.25")) == [(96, 96, None)] * 2
    # Their floors, three QEMUs' overhead, and room to boot.
    until(lambda: rig.reserved_mb(home.name) == 2 * 96 + 3 * 100 + 384 - 96, "Placement")
    until(lambda: fits() == 1, "room", context=fits)
    newcomer = rig.boot(small, host=home.name)
    server.until_guest(lambda guest: guest["current_mb"] < 384, "its balloon")

    ((_, _, refusal),) = floors(rig.ask("adopt", server.id, "--undo"))
    assert "too small" in refusal
    has_floor(server, 96)
    rig.tenant.compute.delete_server(newcomer.id)
    until(lambda: fits() == 1, "room", context=fits)
    for server in servers:
        assert floors(rig.ask("adopt", server.id, "--undo")) == [(96, None, None)]
    for server in servers:
        server.until_guest(lambda g: (g["min_mb"], g["current_mb"]) == (None, 384), "its RAM")
        server.nudge()
        server.hear("verified")
    server.do("reboot", type="HARD")
    assert "memlego:spec" not in home.virsh("dumpxml", server.id).stdout


def test_an_observed_floor_survives_each_operation_and_the_filter_counts_it(cloud, rig):
    def observed(*more):
        return floors(rig.ask("adopt", server.id, "--observed", *more))[0]

    home, other = cloud.computes
    server = rig.boot(rig.flavor(512), HOLDER, host=home.name)
    server.hear("loaded")
    assert "minutes of it on record" in observed()[2]
    until(lambda: (observed("--least-record=1m", "--dry-run")[1] or 512) <= 256, "its record")
    _, floor_mb, refusal = observed("--least-record=1m")
    assert (128 <= floor_mb <= 256, refusal) == (True, None)
    rig.memlego("adopt", server.id, "--fraction=25%")

    server.do("reboot", type="HARD")
    has_floor(server, 128)
    server.do("rebuild", imageRef=rig.image().id)
    has_floor(server, 128)
    server.hear("loaded", new_boot=True)
    # It fits there only by its floor: 128 + 128, room to boot 384, and two QEMUs.
    rig.boot(rig.flavor(384, min_mb=128), host=other.name)
    # Running, it would use post-copy, for which the test cloud's QEMU has no userfaultfd.
    server.do("pause", "PAUSED")
    start_migration(server)
    finish_migration(server, "PAUSED")
    server.do("unpause")
    has_floor(server, 128)
    server.nudge()
    server.hear("verified")
    server.do("resize", "VERIFY_RESIZE", flavorRef=rig.flavor(384).id)
    has_floor(server, 96)
    server.act("revertResize")
    until(lambda: server.show().status == "ACTIVE", "the revert")
    has_floor(server, 128)
    server.act("shelve")
    until(lambda: server.show().status == "SHELVED_OFFLOADED" and server.settle(), "the shelf")
    server.do("unshelve")
    has_floor(server, 128)


def test_an_adopted_floor_survives_evacuation(cloud, rig):
    other, lost = cloud.computes
    server = rig.boot(rig.flavor(512), host=lost.name)
    server.hear("up")
    rig.memlego("adopt", server.id, "--fraction=25%")
    # It fits there only by its floor.
    rig.boot(rig.flavor(384, min_mb=128), host=other.name)
    service = next(rig.admin.compute.services(host=lost.name, binary="nova-compute"))
    lost.power_off()
    rig.admin.compute.update_service_forced_down(service, forced=True)
    try:
        server.do("evacuate", as_admin=True, host=other.name)
        until(lambda: server.host == other.name, "nova to record its new host")
        server.hear("up", new_boot=True)
        has_floor(server, 128)
    finally:
        cloud.set_up(True, True)
        rig.admin.compute.update_service_forced_down(service, forced=False)
