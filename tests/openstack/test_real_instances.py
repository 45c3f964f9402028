# SPDX-License-Identifier: Apache-2.0
"""Instances as customers have them: with Open vSwitch ports, volumes and UEFI."""

import re

import pytest

from tests.openstack.cloud.settings import VOLUME_BACK_ENDS
from tests.openstack.keeper import check_data, keeper
from tests.openstack.rig import DAEMON
from tests.openstack.test_operations import finish_migration, start_migration
from tests.openstack.waiting import until

pytestmark = [pytest.mark.long, pytest.mark.full]

# At each nudge it writes its last disk if that is empty, and says what the disk begins with.
DISK_READER = f"""{DAEMON}
while wait_for_nudge; do
    until disk=$(ls /dev/vd[c-z] 2>/dev/null); do sleep 0.3; done
    first() {{ dd if=$disk bs=4096 count=1 iflag=direct 2>/dev/null | tr -d '\\0' | head -1; }}
    [ -n "$(first)" ] || dd if=/proc/sys/kernel/random/uuid of=$disk conv=fsync 2>/dev/null
    say reads $(first)
done
"""


@pytest.fixture
def flavor(cloud, rig):
    return rig.flavor(192, 256, min_mb=192, swap_mb=100)


def migrate(server):
    home = server.host
    start_migration(server)
    finish_migration(server)
    assert server.host != home


def volume_type(rig, back_end, **extra_specs):
    storage = rig.admin.block_storage
    extra_specs["volume_backend_name"] = back_end
    made = storage.create_type(name=rig.flavor(1).name, extra_specs=extra_specs)
    rig.callback(storage.delete_type, made)
    return made


def volume(rig, **fields):
    storage = rig.tenant.block_storage
    made = storage.create_volume(size=1, **fields)
    rig.callback(storage.wait_for_delete, made)
    rig.callback(rig.admin.block_storage.delete_volume, made, force=True)
    return storage.wait_for_status(made, "available", interval=1)


def attach(rig, server, disk):
    rig.tenant.compute.create_volume_attachment(server.id, volume_id=disk.id)

    def attachments():
        return rig.tenant.block_storage.get_volume(disk).attachments

    until(lambda: any(each["server_id"] == server.id for each in attachments()), "the attachment")


def read(server):
    server.nudge()
    return server.hear("reads")


def test_ports_on_open_vswitch_carry_traffic_through_a_reboot_and_a_migration(cloud, rig, flavor):
    network = rig.network()
    script = """ip link set eth0 up; ip address add 10.79.0.{}/24 dev eth0
    while wait_for_nudge; do until ping -c 1 -W 1 10.79.0.{}; do :; done; say answered; done"""
    servers = []
    for compute, (own, other) in zip(cloud.computes, ((11, 12), (12, 11)), strict=True):
        networks = [{"uuid": network.id, "fixed_ip": f"10.79.0.{own}"}]
        user_data = DAEMON + script.format(own, other)
        servers.append(rig.boot(flavor, user_data, host=compute.name, networks=networks))
    for server in servers:
        server.hear("up")
        server.until_bricks("balloon", "demand", "swap")
    (port,) = rig.admin.network.ports(device_id=server.id)
    assert (port.binding_vif_type, port.status) == ("ovs", "ACTIVE")
    # nova has kept it paused until neutron said that the port was wired.
    assert "VM Paused" in "".join(re.findall(f".*{server.id}.*", cloud.computes[1].log("n-cpu")))

    def ping():
        server.nudge()
        server.hear("answered")

    ping()
    server.do("reboot", type="HARD")
    server.hear("up", new_boot=True)
    ping()
    migrate(server)
    ping()
    server.until_bricks("balloon", "demand", "swap")


def test_an_instance_that_boots_from_a_volume_keeps_what_is_swapped(rig, flavor):
    root = {"boot_index": 0, "uuid": volume(rig, image_id=rig.image().id).id}
    root |= {"source_type": "volume", "destination_type": "volume"}
    server = keeper(rig, flavor, imageRef="", block_device_mapping_v2=[root])
    migrate(server)
    server.do("suspend", "SUSPENDED")
    server.do("resume")
    check_data(server)


def test_a_swapped_volume_leaves_no_balloon_or_region_in_the_definition(cloud, rig):
    def definition():
        return compute.virsh("dumpxml", "--inactive", server.id).stdout

    compute, (first, second) = cloud.computes[0], (volume_type(rig, n) for n in VOLUME_BACK_ENDS)
    flavor = rig.flavor(512, 64, min_mb=128, pipe="true")
    member = {"metadata": {"memlego_trust_group": "db"}, "networks": [{"uuid": rig.network().id}]}
    server = rig.boot(flavor, DISK_READER, host=compute.name, **member)
    attach(rig, server, disk := volume(rig, volume_type=first.id))
    server.hear("up")
    written = read(server)
    rig.boot(flavor, host=compute.name)
    server.until_guest(lambda g: g["current_mb"] < 512 and "pipe" in g["bricks"], "its balloon")
    before = definition()

    storage = rig.admin.block_storage
    retype = {"os-retype": {"new_type": second.name, "migration_policy": "on-demand"}}
    assert storage.post(f"/volumes/{disk.id}/action", json=retype).ok

    def has_moved():
        now = storage.get_volume(disk)
        return (now.volume_type, now.status) == (second.name, "in-use")

    until(has_moved, "the swap", 240, lambda: storage.get_volume(disk), pause_s=1)
    disks = re.compile("<disk .*</disk>", re.DOTALL)
    assert (definition() != before, disks.sub("", definition())) == (True, disks.sub("", before))
    assert read(server) == written
    # This starts the definition as it is.
    server.do("reboot", type="SOFT")
    server.hear("up", new_boot=True)
    assert read(server) == written
    server.until_bricks("balloon", "demand", "pipe")


def test_a_volume_is_cached_until_it_is_detached_and_never_with_multi_attach(cloud, rig):
    flavor = rig.flavor(192, 64, min_mb=192, cache_mb=16)
    image = rig.image(memlego_cache_disks="volumes")
    servers = [rig.boot(flavor, DISK_READER, image, compute.name) for compute in cloud.computes]
    for server in servers:
        server.hear("up")

    attach(rig, server, own := volume(rig))
    written = read(server)
    server.until_guest(lambda guest: guest["cache"] and guest["cache"]["disks"], "a cached disk")
    assert read(server) == written
    rig.tenant.compute.delete_volume_attachment(server.id, own.id)
    rig.tenant.block_storage.wait_for_status(rig.tenant.block_storage.get_volume(own), "available")
    server.until_guest(lambda guest: not guest["cache"]["disks"], "no cached disk")

    kind = volume_type(rig, VOLUME_BACK_ENDS[0], multiattach="<is> True")
    shared = volume(rig, volume_type=kind.id)
    for server in servers:
        attach(rig, server, shared)
        server.until_guest(lambda guest: "shar" in str(guest["uncached_disks"]), "the reason")
        assert not server.guest()["cache"]["disks"]
    assert read(servers[0]) == read(servers[1]) != written


def test_uefi_on_q35_has_its_bricks_and_migrates(rig):
    properties = {"hw_machine_type": "q35", "hw_firmware_type": "uefi"}
    # The cloud kernel has no driver for q35's SATA.
    properties |= {"hw_cdrom_bus": "scsi", "hw_scsi_model": "virtio-scsi"}
    flavor = rig.flavor(256, 256, min_mb=256, swap_mb=100, burst_mb=128)
    script = f"""{DAEMON}ls /sys/firmware/efi && load resize 60 && say loaded
    while wait_for_nudge; do load verify; say verified; done"""
    server = rig.boot(flavor, script, rig.image("uefi", **properties))
    server.hear("loaded")
    server.do("reboot", type="HARD")
    server.hear("loaded", new_boot=True)
    server.until_bricks("balloon", "demand", "burst", "swap")
    migrate(server)
    server.nudge()
    server.hear("verified")
    server.until_bricks("balloon", "demand", "burst", "swap")


def test_after_a_power_cut_nova_resumes_more_than_the_budget_would_hold(cloud, rig):
    compute = cloud.computes[1]
    flavor = rig.flavor(448, 64, min_mb=128, swap_mb=32)
    networks = [{"uuid": rig.network().id}]
    servers = [rig.boot(flavor, DAEMON, host=compute.name, networks=networks) for _ in range(2)]
    for server in servers:
        server.hear("up")
    compute.power_off()
    cloud.set_up(True, True)
    for server in servers:
        server.hear("up", new_boot=True)
        server.until("ACTIVE")
        server.until_bricks("balloon", "demand", "swap")
    until(
        lambda: (host := rig.status(compute.name)["host"])["used_mb"] <= host["budget_mb"], "room"
    )
