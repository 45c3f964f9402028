# SPDX-License-Identifier: Apache-2.0
"""Every nova operation works on a managed instance, or is refused with the reason."""

import re
from contextlib import ExitStack
from functools import partial

import pytest

from memlego_plugin.spec.flavor import FLOOR_CLASS
from tests.openstack.keeper import check_data, keeper, swap_hard
from tests.openstack.rig import DAEMON
from tests.openstack.waiting import until

WINDOW_MB = 128


@pytest.fixture
def flavor(rig):
    return rig.flavor(192, 256, min_mb=192, swap_mb=WINDOW_MB - 28)


def check_only_on(rig, server, host):
    """No window is inflated, and no other host has anything of the server's."""

    def statuses():
        return [rig.status(each) for each in hosts]

    def tidy(status):
        granted = sum(guest["swap_mb"] + guest["burst_mb"] for guest in status["guests"])
        here = any(guest["uuid"] == server.id for guest in status["guests"])
        wanted_here = status["host"]["name"] == host
        return status["host"]["pool_granted_mb"] == granted and here == wanted_here

    hosts = rig.hosts()
    until(lambda: all(map(tidy, statuses())), "tidy hosts", context=statuses)


def check_rebooted(rig, server, bricks=("balloon", "demand", "swap")):
    server.hear("up", new_boot=True)
    server.until_bricks(*bricks)
    check_only_on(rig, server, server.host)


def snapshot(rig, server):
    image = server.act("createImage", name="memlego-test-snapshot").json()["image_id"]
    rig.callback(rig.tenant.image.delete_image, image)
    server.until("ACTIVE")
    assert rig.tenant.image.get_image(image).status == "active"


def test_pause_suspend_and_snapshot_keep_what_is_swapped_while_it_swaps_hard(rig, flavor):
    # On the test cloud, this one suspends an instance to snapshot it.
    host = rig.hosts()[1]
    server = keeper(rig, flavor, host=host)
    swap_hard(server)

    server.do("pause", "PAUSED")
    server.do("unpause")

    server.do("suspend", "SUSPENDED")
    server.until_guest(lambda g: g["state"] == "saved" and g["swap_mb"] >= 20, "its chunks")
    check_only_on(rig, server, host)
    server.do("resume")
    server.catch_up()
    server.hear("verified")

    snapshot(rig, server)
    check_data(server, swapping_already=True)
    check_only_on(rig, server, host)


@pytest.mark.long
def test_stop_start_reboots_rescue_rebuild_shelve_and_delete(rig, flavor):
    server = rig.boot(flavor, DAEMON, host=rig.hosts()[0])
    check_rebooted(rig, server)
    snapshot(rig, server)

    server.do("os-stop", "SHUTOFF")
    server.until_guest(lambda g: (g["state"], g["swap_mb"], g["min_mb"]) == ("stopped", 0, 192), "")
    for action, status, arguments in (
        ("os-start", "ACTIVE", {}),
        ("reboot", "ACTIVE", {"type": "SOFT"}),
        ("reboot", "ACTIVE", {"type": "HARD"}),
        ("rescue", "RESCUE", {"adminPass": "test"}),
        ("unrescue", "ACTIVE", {}),
        ("rebuild", "ACTIVE", {"imageRef": rig.image().id}),
    ):
        server.do(action, status, **arguments)
        # nova gives a rescue system no swap disk.
        check_rebooted(rig, server, ("balloon", "demand", *["swap"] * (action != "rescue")))

    server.act("shelve")
    until(lambda: server.show().status == "SHELVED_OFFLOADED", "the offload")
    check_only_on(rig, server, None)
    server.do("unshelve")
    check_rebooted(rig, server)

    rig.delete_servers()
    check_only_on(rig, server, None)


@pytest.mark.long
def test_resize_revert_and_cold_migration(rig, flavor):
    server = rig.boot(flavor, DAEMON)
    check_rebooted(rig, server)
    home = server.host

    server.do("resize", "VERIFY_RESIZE", flavorRef=rig.flavor(256, 64, min_mb=160, swap_mb=32).id)
    server.hear("up", new_boot=True)
    server.until_bricks("balloon", "demand", "swap")
    assert (server.guest()["ram_mb"], server.guest()["min_mb"]) == (256, 160)
    server.do("revertResize")
    check_rebooted(rig, server)
    assert (server.host, server.guest()["min_mb"]) == (home, 192)

    other = next(host for host in rig.hosts() if host != home)
    server.do("migrate", "VERIFY_RESIZE", as_admin=True, host=other)
    server.act("confirmResize")
    check_rebooted(rig, server)
    assert server.host == other


def start_migration(server):
    """nova 34 leaves the config drive blank on the destination, so a tiny image cannot reboot."""
    server.act("os-migrateLive", as_admin=True, host=None, block_migration="auto")


def finish_migration(server, status="ACTIVE"):
    """The source is still cleaning up when the instance's status says that it is over."""
    server.until(status)
    until(lambda: server.migration().status == "completed", "its end", context=server.migration)


def midway(rig, server):
    """The migration, once some of the guest's memory has gone across."""

    def under_way():
        assert server.show().status == "MIGRATING", server.migration()
        running = list(rig.admin.compute.server_migrations(server.id))
        return running and running[0].memory_processed_bytes and running[0]

    return until(under_way, "the migration")


def test_live_migration_there_and_back_keeps_what_is_swapped(rig, flavor):
    # The other tests have the pc machine. The cloud kernel has no driver for q35's SATA.
    q35 = rig.image(hw_machine_type="q35", hw_cdrom_bus="scsi", hw_scsi_model="virtio-scsi")
    server = keeper(rig, flavor, image=q35)
    home = server.host

    start_migration(server)
    finish_migration(server)
    assert server.host != home
    assert server.guest()["swap_mb"] >= 20
    check_only_on(rig, server, server.host)

    swap_hard(server)
    start_migration(server)
    rig.admin.compute.force_complete_server_migration(midway(rig, server), server.id)
    finish_migration(server)
    assert server.host == home
    check_data(server, swapping_already=True)
    check_only_on(rig, server, home)


@pytest.mark.long
def test_with_post_copy_permitted_a_busy_instance_is_slowed_until_it_arrives(cloud, rig, flavor):
    source = cloud.computes[0]
    server = keeper(rig, flavor, host=source.name)
    swap_hard(server)
    start_migration(server)
    midway(rig, server)
    # Too little for what it dirties. nova raises the limit only minutes later.
    source.virsh("migrate-setspeed", server.id, "20")

    def is_slowed():
        return re.search(r"throttle: +[1-9]", source.virsh("domjobinfo", server.id).stdout)

    until(is_slowed, "auto-converge", context=lambda: source.virsh("domjobinfo", server.id).stdout)
    finish_migration(server)
    assert server.host != source.name
    check_data(server, swapping_already=True)


BURSTER = f"""{DAEMON}
wait_for_nudge
for mb in $(seq 10 10 200); do
    until awk '/MemAvailable/ {{ exit $2 < 20000 }}' /proc/meminfo; do sleep 0.1; done
    load resize $mb
done
say loaded
for round in 1 2 3; do wait_for_nudge; load verify; say verified; done
load resize 0
"""


@pytest.mark.long
def test_burst_outlives_a_suspend_and_a_live_migration_and_then_goes_back(rig):
    def check():
        server.nudge()
        server.hear("verified")
        assert server.guest()["burst_mb"] >= 32
        check_only_on(rig, server, server.host)

    server = rig.boot(rig.flavor(256, min_mb=256, burst_mb=128), BURSTER)
    server.hear("up")
    server.until_bricks("balloon", "demand", "burst")
    server.nudge()
    server.hear("loaded")
    check()
    server.do("suspend", "SUSPENDED")
    server.do("resume")
    check()

    home = server.host
    start_migration(server)
    finish_migration(server)
    assert server.host != home
    check()
    server.until_guest(lambda guest: guest["burst_mb"] == 0, "its burst to go back")


@pytest.mark.long
def test_a_window_larger_than_the_budget_is_suspended_and_migrated_and_stays_empty(rig):
    def check():
        server.until_guest(lambda g: g["state"] == "running" and g["current_mb"], "the instance")
        server.until_guest(lambda guest: guest["window"]["excess_mb"] <= 2, "an empty window")
        check_only_on(rig, server, server.host)

    # It has no daemon, and so never says what it holds.
    server = rig.boot(rig.flavor(192, 2048, min_mb=192, swap_mb=1026))
    server.hear("up")
    server.do("suspend", "SUSPENDED")
    server.do("resume")
    check()
    home = server.host
    start_migration(server)
    finish_migration(server)
    assert server.host != home
    check()


HOARDER = """for mb in $(seq 20 20 360); do
    until awk '/MemAvailable/ { exit $2 < 30000 }' /proc/meminfo; do sleep 0.2; done
    load resize $mb
done
say loaded
while wait_for_nudge; do load verify; say verified; done
"""


@pytest.mark.long
def test_beside_a_neighbour_that_cannot_shrink_an_instance_reboots_and_is_rebuilt(rig):
    host = rig.hosts()[0]
    neighbour = rig.boot(rig.flavor(512, min_mb=128), HOARDER, host=host)
    server = rig.boot(rig.flavor(512, min_mb=128), host=host)
    neighbour.hear("loaded")
    neighbour.do("pause", "PAUSED")
    server.hear("up")
    server.do("reboot", type="HARD")
    server.hear("up", new_boot=True)
    neighbour.do("unpause")

    server.do("rebuild", imageRef=rig.image().id)
    server.hear("up", new_boot=True)
    assert server.guest()["min_mb"] == 128
    neighbour.nudge()
    neighbour.hear("verified")


@pytest.mark.long
def test_an_instance_that_has_lost_its_spec_but_not_its_window_migrates(cloud, rig, flavor):
    source, destination = cloud.computes
    server = keeper(rig, flavor, host=source.name)
    source.run("memlego", "domain", "unset", server.id)
    swap_hard(server)
    start_migration(server)
    finish_migration(server)
    assert (server.host, server.guest()["min_mb"]) == (destination.name, None)
    assert server.guest()["window"]
    server.catch_up()
    for _ in range(2):
        server.hear("verified")


@pytest.mark.long
def test_ballooned_paused_and_ordinary_instances_migrate_and_others_make_room(rig):
    here, there = rig.hosts()
    script = """load resize 60; say loaded
    while wait_for_nudge; do load verify; say verified; done"""
    flavor = rig.flavor(448, 128, min_mb=160, swap_mb=32)
    moving, stays = (rig.boot(flavor, DAEMON + script, host=here) for _ in range(2))
    meets = rig.boot(rig.flavor(576, 128, min_mb=160, swap_mb=32), DAEMON + script, host=there)
    for server in (moving, stays, meets):
        server.hear("loaded")

    def migrate(server, status="ACTIVE"):
        before = server.host
        start_migration(server)
        finish_migration(server, status)
        assert server.host != before
        for host in (here, there):
            until(lambda h=host: (s := rig.status(h)["host"])["used_mb"] <= s["budget_mb"], host)

    def check(server):
        server.nudge()
        server.hear("verified")
        server.until_bricks("balloon", "demand", "swap")
        check_only_on(rig, server, server.host)

    moving.until_guest(lambda guest: guest["current_mb"] < 448, "its balloon")
    migrate(moving)
    check(moving)
    stays.until_guest(lambda guest: guest["current_mb"] == 448, "the memory that was left")
    assert meets.guest()["current_mb"] < 576

    meets.do("suspend", "SUSPENDED")
    moving.until_guest(lambda guest: guest["current_mb"] == 448, "the memory that was left")
    meets.do("resume")
    check(meets)
    meets.do("reboot", type="SOFT")
    meets.hear("loaded", new_boot=True)

    moving.do("pause", "PAUSED")
    migrate(moving, "PAUSED")
    moving.do("unpause")
    check(moving)

    moving.act("forceDelete")
    check_only_on(rig, moving, None)
    ordinary = rig.boot(rig.flavor(192), host=there)
    ordinary.hear("up")
    # Running, it would use post-copy, for which the test cloud's QEMU has no userfaultfd.
    ordinary.do("pause", "PAUSED")
    migrate(ordinary, "PAUSED")
    check_only_on(rig, ordinary, here)


@pytest.mark.long
def test_a_migration_that_is_aborted_midway_and_loses_both_agents_loses_no_data(cloud, rig, flavor):
    source, destination = cloud.computes
    server = keeper(rig, flavor, host=source.name)
    swap_hard(server)

    start_migration(server)
    migration = midway(rig, server)
    for compute in cloud.computes:
        compute.restart("memlego-agent")
    for compute in cloud.computes:
        compute.wait_for_agent()
    rig.admin.compute.abort_server_migration(migration, server.id)
    server.until("ACTIVE")

    assert server.host == source.name
    until(lambda: server.migration().status in ("cancelled", "failed"), "the rollback")
    check_data(server, swapping_already=True)
    check_only_on(rig, server, source.name)
    until(lambda: source.window_backed_mb(server) <= server.guest()["swap_mb"] < WINDOW_MB, "holes")
    assert destination.leftovers() == []


@pytest.mark.long
def test_a_migration_between_agents_on_separate_brokers_is_refused_up_front(cloud, rig, flavor):
    source, destination = cloud.computes
    server = keeper(rig, flavor, host=source.name)
    # oslo's broker inside the process, while the agent still answers its own nova-compute.
    with cloud.with_agent_config(destination, partial(re.sub, "rabbit://.*", "fake://")):
        start_migration(server)
        server.until("ACTIVE")
        assert server.migration().status == "error"
        assert f"agent of '{source.name}' did not answer" in cloud.controller.log(
            "n-cond"
        ) + destination.log("n-cpu")
        server.act("migrate", as_admin=True, host=destination.name)
        server.until_refused(f"agent of '{destination.name}' did not answer")
    check_data(server)
    check_only_on(rig, server, source.name)


@pytest.mark.long
def test_without_its_agent_an_instance_restarts_and_suspends_and_no_new_one_comes(
    cloud, rig, flavor
):
    # One has libvirt's hook, and the other has not.
    servers = [rig.boot(flavor, DAEMON, host=compute.name) for compute in cloud.computes]
    first, second = cloud.computes
    with first.without("memlego-agent"), second.without("memlego-agent"):
        for server in servers:
            server.hear("up")
            server.act("reboot", type="HARD")
        for server in servers:
            server.until("ACTIVE")
            server.hear("up", new_boot=True)
        server = servers[1]
        server.do("os-stop", "SHUTOFF")
        server.do("os-start")
        server.hear("up", new_boot=True)
        server.do("suspend", "SUSPENDED")
        server.do("resume")

        until(lambda: not any(cloud.report(c.name).agent_up for c in cloud.computes), "reports")
        refused = rig.create(flavor)
        refused.until("ERROR")
        assert f"{first.name}: its agent does not answer" in cloud.controller.log("n-sch")
        rig.boot(rig.flavor(128))
    for server in servers:
        server.until_bricks("balloon", "demand", "swap")


@pytest.mark.long
def test_evacuation_from_a_host_that_has_lost_its_power(cloud, rig, flavor):
    lost, other = cloud.computes[1], cloud.computes[0]
    server = rig.boot(flavor, DAEMON, host=lost.name)
    check_rebooted(rig, server)
    service = next(rig.admin.compute.services(host=lost.name, binary="nova-compute"))

    lost.power_off()
    rig.admin.compute.update_service_forced_down(service, forced=True)
    try:
        silent = rig.memlego("status", "--all-hosts", check=False)
        assert silent.returncode == 4
        assert f"Host {other.name}" in silent.stdout
        assert f"the agent of '{lost.name}' did not answer" in silent.stderr

        # The scheduler goes by the last report, and the agent has the last word.
        with ExitStack() as agent_down:
            with other.paused("n-cpu"):
                agent_down.enter_context(other.without("memlego-agent"))
                server.act("evacuate", as_admin=True, host=other.name)
                until(lambda: rig.placement(other.name, "usages")[FLOOR_CLASS], "the scheduler")
            server.until_refused("MemLego: no agent")
            until(lambda: not cloud.report(other.name).agent_up, "its report")
        assert (server.host, other.leftovers()) == (lost.name, [])
        until(lambda: cloud.report(other.name).agent_up, "its report")
        server.do("evacuate", as_admin=True, host=other.name)
        until(lambda: server.host == other.name, "nova to record its new host")
        server.hear("up", new_boot=True)
        server.until_bricks("balloon", "demand", "swap")
    finally:
        cloud.set_up(True, True)
        rig.admin.compute.update_service_forced_down(service, forced=False)
    check_only_on(rig, server, other.name)
    assert lost.leftovers() == []
