# SPDX-License-Identifier: Apache-2.0
"""A host that real guests starve is relieved, by the command and by a real Watcher."""

import json
import signal
import subprocess
from pathlib import Path

import pytest
from lxml import html

from memlego_plugin import tools
from tests.openstack.cloud import watcher
from tests.openstack.test_scheduling import room_for_two_mb
from tests.openstack.waiting import until

pytestmark = pytest.mark.long

WITH_PLOTS = Path(__file__).parents[2] / ".venv/bin/memlego"


def starve(rig, host, fields=({}, {}), **keys):
    """With two instances whose data does not fit. They touch it slowly enough to migrate."""
    room_mb = room_for_two_mb(rig, host)
    script = f"""wait_for_nudge; load resize {room_mb * 7 // 16}; say loaded
    until load touch 1; nudged; do sleep 1; done
    load verify; say verified"""
    # With a window, for which post-copy is off: the test cloud's QEMU has no userfaultfd.
    flavor = rig.flavor(room_mb * 2 // 3, 512, min_mb=128, swap_mb=2, **keys)
    servers = [rig.boot(flavor, script, host=host, **own) for own in fields]
    for server in servers:
        server.hear("up")
        server.until_bricks("balloon")
    for server in servers:
        server.nudge()
    for server in servers:
        server.hear("loaded")
    until(lambda: rig.status(host)["host"]["starved"], "want", context=lambda: rig.status(host))
    return servers


def check_relieved(rig, servers):
    assert sorted(server.host for server in servers) == rig.hosts()
    for server in servers:
        server.nudge()
        server.hear("verified")
    until(lambda: not rig.ask("capacity")["cloud"]["starved_hosts"], "relief", pause_s=5)
    assert rig.ask("rebalance", "--apply") == {"moves": [], "unrelieved": {}}


@pytest.mark.timeout(900)
def test_apply_ends_starvation_though_it_is_refused_interrupted_and_repeated(cloud, rig, tmp_path):
    (home, other), compute = cloud.computes, rig.admin.compute
    servers = starve(rig, home.name)
    until(lambda: cloud.report(home.name).need.is_starved, "its report")
    assert "the host is starved" in home.run("memlego", "doctor", check=False).stdout
    small = rig.flavor(64, min_mb=32)
    told = rig.ask("capacity", "--flavor", small.name)
    assert (told["cloud"]["starved_hosts"], told["hosts"][0]["fits"]) == ([home.name], 0)
    rig.create(rig.flavor(32), host=home.name).until("ERROR")
    assert f"{home.name}: its guests are short of memory" in cloud.controller.log("n-sch")
    _, *words = rig.command("report", "--all-hosts", "--html", tmp_path / "cloud.html")
    printed = tools.run(WITH_PLOTS, *words)
    assert f"Starved, and taking no instance: {home.name}" in printed
    assert len(html.parse(tmp_path / "cloud.html").xpath("//img")) >= 3

    # The planner does not know of aggregates, so it is the scheduler that refuses.
    aggregate = compute.create_aggregate(name=small.name)
    rig.callback(compute.delete_aggregate, aggregate)
    compute.set_aggregate_metadata(aggregate, {"trait:HW_GPU_API_VULKAN": "required"})
    compute.add_host_to_aggregate(aggregate, other.name)
    try:
        told = rig.ask("rebalance", "--apply")
    finally:
        compute.remove_host_from_aggregate(aggregate, other.name)
    assert [move["result"] for move in told["moves"]] == ["failed", "failed"], told
    assert ("No valid host" in told["moves"][0]["detail"], [*told["unrelieved"]]) == (
        True,
        [home.name],
    )

    (move,) = rig.ask("rebalance")["moves"]
    assert (move["source"], move["destination"]) == (home.name, other.name)
    assert {server.host for server in servers} == {home.name}
    with subprocess.Popen(rig.command("rebalance", "--apply"), stdout=subprocess.PIPE) as first:
        assert any(b"started" in line for line in first.stdout)
        first.send_signal(signal.SIGTERM)
    told = rig.ask("rebalance", "--apply")
    assert told["moves"] == [], json.dumps(told)
    for server in servers:
        server.until("ACTIVE")
    check_relieved(rig, servers)


@pytest.mark.timeout(900)
def test_apply_waits_for_the_move_and_a_locked_instance_stays(cloud, rig):
    locked, free = servers = starve(rig, cloud.computes[0].name)
    locked.act("lock", as_admin=True)
    try:
        assert f"({free.id}): moved." in rig.memlego("rebalance", "--apply").stdout
    finally:
        locked.act("unlock", as_admin=True)
    check_relieved(rig, servers)


def in_server_group(rig, policy):
    compute = rig.tenant.compute
    group = compute.create_server_group(name=policy, policy=policy)
    rig.callback(compute.delete_server_group, group)
    return {"hints": {"group": group.id}}


def check_no_move(rig, host, reason):
    def refusal():
        plan = rig.ask("rebalance")
        assert plan["moves"] == []
        return plan["unrelieved"].get(host)

    assert reason in until(refusal, "a plan", pause_s=2)


@pytest.mark.timeout(900)
def test_a_trust_group_is_not_split(cloud, rig):
    home = cloud.computes[0].name
    starve(rig, home, [{"metadata": {"memlego_trust_group": "db"}}] * 2, pipe="true")
    check_no_move(rig, home, "no other host in its zone can take")


@pytest.mark.timeout(900)
def test_a_server_group_with_affinity_stays(cloud, rig):
    home = cloud.computes[0].name
    starve(rig, home, [in_server_group(rig, "affinity")] * 2)
    check_no_move(rig, home, "its server group must stay on one host")


@pytest.mark.timeout(900)
def test_no_move_is_planned_to_a_host_that_anti_affinity_bars(cloud, rig):
    home, other = (compute.name for compute in cloud.computes)
    apart = in_server_group(rig, "anti-affinity")
    rig.boot(rig.flavor(96, min_mb=64), host=other, **apart)
    barred, free = starve(rig, home, [apart, {}])
    (move,) = until(lambda: rig.ask("rebalance")["moves"], "a plan", pause_s=2)
    assert (move["uuid"], move["destination"]) == (free.id, other)
    free.act("lock", as_admin=True)
    try:
        check_no_move(rig, barred.host, "no other host in its zone can take")
    finally:
        free.act("unlock", as_admin=True)


@pytest.mark.timeout(900)
def test_a_real_watcher_runs_the_strategy(cloud, rig):
    with watcher.running(cloud.controller, rig.admin) as call:
        servers = starve(rig, cloud.computes[0].name)
        audit = {"goal": "memory_relief", "strategy": "memlego_rebalance", "audit_type": "ONESHOT"}
        uuid = call("audits", audit | {"auto_trigger": True})["uuid"]

        def state():
            assert call(f"audits/{uuid}")["state"] != "FAILED", cloud.controller.log("w-eng")[
                -5000:
            ]
            plans = call(f"action_plans?audit_uuid={uuid}")["action_plans"]
            return plans and plans[0]["state"] in ("SUCCEEDED", "FAILED") and plans[0]["state"]

        assert until(state, "its plan", 300, pause_s=2) == "SUCCEEDED"
        assert [each["action_type"] for each in call("actions")["actions"]] == ["migrate"]
    check_relieved(rig, servers)
