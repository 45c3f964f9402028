# SPDX-License-Identifier: Apache-2.0
"""Trust groups through nova."""

import pytest

from tests.openstack.rig import DAEMON
from tests.openstack.test_operations import finish_migration, snapshot, start_migration
from tests.openstack.waiting import until

KEY = "memlego_trust_group"
FIRST, SECOND = "10.79.0.21", "10.79.0.22"
MEMBER = f"""{DAEMON}
ip link set lo up; ip address add {{}}/24 dev eth0; ip link set eth0 up
memlego-net serve
"""
LISTENS = MEMBER.format(SECOND) + "say serving; wait_for_nudge"
# One connection, whose every byte is checked, for as long as the instance lives.
STREAMS = f"""{MEMBER.format(FIRST)}
until ping -c 1 -W 1 {SECOND}; do :; done
(memlego-net check {SECOND} 65536 1e9 2>&1; echo FAILED) |
    while read -r line; do say "$line"; done &
wait_for_nudge
"""


@pytest.fixture
def flavor(rig):
    return rig.flavor(160, min_mb=128, pipe="true")


def groups(rig, host):
    return rig.status(host)["groups"]


def member(server):
    found = (m for group in groups(server.rig, server.host) for m in group["members"])
    return next((each for each in found if each["uuid"] == server.id), {})


def check_stream(streamer, piped):
    def state():
        return member(streamer)

    until(lambda: bool(state().get("peers")) == piped and state(), "its pipes", context=state)
    streamer.catch_up()
    for _ in range(2):
        streamer.hear("progress")
    if piped:
        before = state()["tx_bytes"]
        until(lambda: state()["tx_bytes"] > before + 200_000, "piped bytes", context=state)


def pair(rig, flavor, host=None):
    network = rig.network()
    ports = [{"networks": [{"uuid": network.id, "fixed_ip": ip}]} for ip in (FIRST, SECOND)]
    listener = rig.boot(flavor, LISTENS, host=host, metadata={KEY: " DB "}, **ports[1])
    listener.hear("serving")
    streamer = rig.boot(flavor, STREAMS, image=rig.image(**{KEY: "db"}), **ports[0])
    assert streamer.host == listener.host
    streamer.hear("progress")
    check_stream(streamer, piped=True)
    return streamer, listener


def test_a_member_whose_migration_nova_refuses_keeps_its_region_throughout(rig, flavor):
    server = rig.boot(flavor, DAEMON, metadata={KEY: "db"})
    server.until_bricks("balloon", "demand", "pipe")
    (before,) = groups(rig, server.host)
    # The hosts share no storage, which nova finds out after the driver's own check.
    server.act("os-migrateLive", as_admin=True, host=None, block_migration=False)
    server.until_refused("is not on shared storage")
    assert [group["region"] for group in groups(rig, server.host)] == [before["region"]]


@pytest.mark.long
def test_a_group_is_drawn_together_and_its_stream_outlives_migrating_apart_and_back(rig):
    # With a window too, for which post-copy is off: a host may lack the userfaultfd that it needs.
    streamer, listener = pair(rig, rig.flavor(160, 16, min_mb=128, swap_mb=16, pipe="true"))
    home = listener.host
    (group,) = groups(rig, home)
    assert (group["name"], group["project"]) == ("db", rig.project.id)

    start_migration(listener)
    finish_migration(listener)
    assert listener.host != home
    check_stream(streamer, piped=False)

    start_migration(streamer)
    finish_migration(streamer)
    check_stream(streamer, piped=True)
    until(lambda: not rig.status(home)["host"]["pool_granted_mb"], "the old region to go")


@pytest.mark.long
def test_a_stream_outlives_a_suspend_a_cold_snapshot_and_a_refused_migration(rig, flavor):
    # On the test cloud, this one suspends an instance to snapshot it.
    streamer, listener = pair(rig, flavor, rig.hosts()[1])
    listener.do("suspend", "SUSPENDED")
    listener.do("resume")
    check_stream(streamer, piped=True)
    snapshot(rig, listener)
    check_stream(streamer, piped=True)

    listener.do("pause", "PAUSED")
    start_migration(listener)
    until(lambda: listener.migration().status == "error", "a refusal", context=listener.migration)
    listener.until("PAUSED")
    listener.do("unpause")
    check_stream(streamer, piped=True)

    listener.do("rescue", "RESCUE", adminPass="test")
    listener.do("unrescue")
    listener.until_bricks("balloon", "demand", "pipe")


@pytest.mark.long
def test_only_a_shared_network_has_a_pipe_and_a_port_can_be_added(rig, flavor):
    red, blue = rig.network(), rig.network()
    script = f"{DAEMON}while :; do ip link set eth0 up; ip link set eth1 up; sleep 1; done"
    one, other = (
        rig.boot(flavor, script, metadata={KEY: "db"}, networks=[{"uuid": network.id}])
        for network in (red, blue)
    )
    for server in (one, other):
        server.until_bricks("balloon", "demand", "pipe")
    assert (one.host, member(one)["peers"]) == (other.host, [])
    port = rig.tenant.compute.create_server_interface(other.id, net_id=red.id)
    until(lambda: member(one)["peers"], "a pipe", context=lambda: groups(rig, one.host))
    rig.tenant.compute.delete_server_interface(port, other.id)
    until(lambda: not member(one)["peers"], "no pipe")


@pytest.mark.long
def test_it_takes_both_consents_and_another_projects_group_is_another(rig, flavor, cloud):
    compute, named = cloud.computes[0], {"metadata": {KEY: "db"}}
    here = {"script": DAEMON, "host": compute.name}
    public = rig.image(public=True, **{KEY: "db"})
    ours = rig.boot(flavor, **here, **named)
    outsiders = [
        rig.boot(flavor, **here, image=public),
        rig.boot(rig.flavor(160, min_mb=128), **here, **named),
    ]
    theirs = rig.admin.compute.create_server(
        name="memlego-test-theirs",
        flavor_id=flavor.id,
        image_id=public.id,
        networks="none",
        availability_zone=f"nova:{compute.name}",
        user_data="bWVtbGVnby1ndWVzdGQK",  # memlego-guestd
    )
    try:
        until(lambda: len(groups(rig, compute.name)) == 2, "two groups", 240)
        for server in outsiders:
            server.until_bricks("balloon", "demand")
        maps = [regions_mapped(compute, each.id) for each in (ours, theirs, *outsiders)]
    finally:
        rig.admin.compute.delete_server(theirs)
    assert [len(each) for each in maps] == [1, 1, 0, 0]
    assert maps[0] != maps[1]
    for why in ("does not own the image", "does not allow pipes"):
        assert why in compute.log("n-cpu")

    rig.tenant.compute.set_server_metadata(ours.id, **{KEY: ""})
    ours.do("reboot", type="HARD")
    ours.until_bricks("balloon", "demand")
    bad = rig.create(flavor, metadata={KEY: "a/b"})
    bad.until("ERROR")
    assert "is not a trust group's name" in bad.fault


def regions_mapped(compute, uuid):
    pid = compute.run("pgrep", "-f", f"qemu-system.*-uuid {uuid}").stdout.strip()
    lines = compute.path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "memfd:memlego." in line}


@pytest.mark.long
def test_soft_anti_affinity_outweighs_the_group(rig, flavor):
    apart = rig.tenant.compute.create_server_group(name="apart", policy="soft-anti-affinity")
    rig.callback(rig.tenant.compute.delete_server_group, apart)
    fields = {"metadata": {KEY: "db"}, "hints": {"group": apart.id}}
    servers = [rig.boot(flavor, **fields) for _ in range(2)]
    assert sorted(server.host for server in servers) == rig.hosts()
