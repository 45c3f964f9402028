# SPDX-License-Identifier: Apache-2.0
"""Floors are never oversubscribed, and instances that exceed the budget share it."""

import json
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from uuid import uuid4

import oslo_messaging
import pytest

from memlego_plugin.api import rpc
from memlego_plugin.api.client import Client
from memlego_plugin.spec.flavor import FLOOR_CLASS
from memlego_plugin.telemetry import alerts
from tests.openstack.cloud import settings
from tests.openstack.rig import DAEMON
from tests.openstack.test_operations import finish_migration, start_migration
from tests.openstack.waiting import until

OVERHEAD_MB = 100


def room_for_two_mb(rig, host):
    status = rig.status(host)["host"]
    return status["budget_mb"] - status["pool_mb"] - 2 * OVERHEAD_MB


def boot_ten(rig, flavor):
    rig.image()
    with ThreadPoolExecutor(10) as pool:
        servers = list(pool.map(lambda _: rig.create(flavor), range(10)))
    winners = [server for server in servers if server.settle() == "ACTIVE"]
    return winners, [server for server in servers if server not in winners]


def test_ten_concurrent_boots_never_oversubscribe_the_floors(rig):
    hosts = rig.hosts()
    floor_mb = room_for_two_mb(rig, hosts[0]) // 2 - 32
    flavor = rig.flavor(floor_mb + 16, min_mb=floor_mb)

    def fits():
        return [host["fits"] for host in rig.ask("capacity", "--flavor", flavor.name)["hosts"]]

    # The last test's instances are in the hosts' reports for a few seconds more.
    until(lambda: fits() == [2, 2], "room", context=fits)
    winners, losers = boot_ten(rig, flavor)

    assert sorted(server.host for server in winners) == sorted(2 * hosts)
    for server in losers:
        # Both are nova's NoValidHost. Placement's own retries can let a few too many through
        # on MariaDB, and those get the second when the agents refuse them.
        assert server.fault.startswith(("No valid host", "Exceeded maximum number of retries"))
    for host in hosts:
        assert rig.placement(host, "usages")[FLOOR_CLASS] == 2 * floor_mb
        assert [guest["min_mb"] for guest in rig.status(host)["guests"]] == 2 * [floor_mb]

    def reasons():
        return rig.ask("why", losers[0].id)["hosts"]

    too_small = f"is too small for floors {3 * floor_mb} + "
    until(lambda: all(too_small in reasons()[host] for host in hosts), "why", context=reasons)
    told = rig.memlego("why", losers[0].show().name).stdout
    assert f"nova said: {losers[0].fault.strip()}\n{', '.join(hosts)}: a budget of" in told
    cloud = rig.ask("capacity", "--flavor", flavor.name)["cloud"]
    assert (cloud["fits"], cloud["sold_mb"]) == (0, 4 * flavor.ram)
    assert 0 < cloud["resident_mb"] < cloud["sold_mb"] + 4 * OVERHEAD_MB


def test_a_boot_that_an_agent_refuses_goes_to_another_host(cloud, rig):
    full, other = cloud.computes
    flavor = rig.flavor(192, min_mb=128)
    # The first is the scheduler's favourite, and cannot tell it that it has filled up.
    group = rig.admin.compute.create_aggregate(name=flavor.name)
    rig.callback(rig.admin.compute.delete_aggregate, group)
    rig.admin.compute.set_aggregate_metadata(group, {"memlego_weight_multiplier": "100"})
    rig.admin.compute.add_host_to_aggregate(group, full.name)
    try:
        with ExitStack() as filling:
            with full.paused("n-cpu"):
                agent = Client(full.path("/run/memlego/agent.sock"))
                filling.enter_context(agent.holding("admit", uuid=str(uuid4()), ram_mb=700))
                server = rig.create(flavor)
                until(lambda: rig.placement(full.name, "usages")[FLOOR_CLASS], "its choice")
            server.until("ACTIVE")
    finally:
        rig.admin.compute.remove_host_from_aggregate(group, full.name)
    assert server.host == other.name
    # nova would shun a host whose build has failed. This report is later than the refusal.
    until(lambda: not cloud.report(full.name).visitors, "its report", timeout_s=30)
    assert cloud.stats(full.name)["failed_builds"] == "0"
    assert "is not admitted: a budget of 1100 MiB is too small" in full.log("memlego-agent")
    assert f"{full.name} weighs" in cloud.controller.log("n-sch")


def test_the_scheduler_hears_of_a_change_with_no_periodic_update(cloud, rig):
    """The test cloud has one only every hour."""
    compute = cloud.computes[0]
    agent = Client(compute.path("/run/memlego/agent.sock"))
    with agent.holding("admit", uuid=(uuid := str(uuid4())), ram_mb=100):
        until(lambda: uuid in cloud.report(compute.name).visitors, "its report")
    until(lambda: not cloud.report(compute.name).visitors, "its report")


@pytest.mark.long
@pytest.mark.parametrize("order", [1, -1])
def test_of_two_hosts_that_have_sold_the_same_the_one_in_less_use_is_chosen(cloud, rig, order):
    def need_mb(host):
        return cloud.report(host).need.need_mb

    (busy, idle), flavor = rig.hosts()[::order], rig.flavor(384, min_mb=128)
    rig.boot(flavor, host=idle).hear("up")
    rig.boot(flavor, "load resize 240; say loaded; wait_for_nudge", host=busy).hear("loaded")
    until(lambda: need_mb(busy) > need_mb(idle) + 100 > 100, "their reports")
    assert rig.boot(rig.flavor(96, min_mb=64)).host == idle


@pytest.mark.long
def test_a_flavor_works_under_unified_limits(cloud, rig):
    identity, controller = rig.admin.identity, cloud.controller
    flavor = rig.flavor(192, min_mb=128)
    nova = identity.find_service("nova")
    config = controller.path("/etc/nova/nova.conf")
    usual = config.read_text()
    with ExitStack() as stack:
        stack.callback(controller.restart_nova_api)
        stack.callback(config.write_text, usual)
        stack.callback(
            lambda: [*map(identity.delete_registered_limit, identity.registered_limits())]
        )
        for name in ("servers", "class:VCPU", "class:MEMORY_MB", "class:DISK_GB"):
            identity.create_registered_limit(
                service_id=nova.id, resource_name=name, default_limit=999
            )
        (endpoint,) = identity.endpoints(service_id=nova.id)
        config.write_text(usual + settings.ini(settings.unified_limits(endpoint.id)))
        controller.restart_nova_api()

        with pytest.raises(AssertionError, match=FLOOR_CLASS):
            rig.create(flavor)
        assert "run 'memlego flavor set'" in rig.memlego("doctor", check=False).stdout
        assert "unified limits" in rig.memlego("flavor", "set", flavor.name).stdout
        rig.boot(flavor)


@pytest.mark.long
def test_an_instance_that_is_bound_to_a_numa_node_is_managed_and_migrates(rig):
    flavor = rig.flavor(192, 128, extra_specs={"hw:numa_nodes": "1"}, min_mb=128, swap_mb=64)
    server = rig.boot(flavor, DAEMON)
    server.until_bricks("balloon", "demand", "swap")
    home = server.host
    start_migration(server)
    finish_migration(server)
    assert server.host != home
    server.until_bricks("balloon", "demand", "swap")


def traders(rig, host):
    """Two instances that cannot both have their load in RAM, and take it up or drop it by turns."""
    room_mb = room_for_two_mb(rig, host)
    ram_mb, load_mb = room_mb * 2 // 3, room_mb * 7 // 16
    script = f"""
    while wait_for_nudge; do
        load resize {load_mb}; say loaded
        until load touch 1; nudged; do :; done
        load verify; load resize 0; say idle
    done"""
    flavor = rig.flavor(ram_mb, 512, min_mb=128)
    servers = [rig.boot(flavor, script, host=host) for _ in range(2)]
    for server in servers:
        server.hear("up")
        server.until_bricks("balloon")
    assert 2 * ram_mb > room_mb
    return servers, load_mb


@contextmanager
def notifications(rig):
    heard = queue.Queue()

    class Endpoint:
        def warn(self, _context, publisher, event, payload, _metadata):
            heard.put((publisher, event, payload))

    transport = oslo_messaging.get_notification_transport(rpc.configuration([rig.config]))
    targets = [oslo_messaging.Target(topic="notifications")]
    listener = oslo_messaging.get_notification_listener(transport, targets, [Endpoint()])
    listener.start()

    def hear(event, server):
        while True:
            _, kind, payload = heard.get(timeout=120)
            if kind == event and server.id in json.dumps(payload):
                return payload

    try:
        yield hear
    finally:
        listener.stop()
        listener.wait()


def test_two_instances_trade_memory_and_the_operator_hears_when_that_is_not_enough(rig):
    host = rig.hosts()[0]
    (first, second), load_mb = traders(rig, host)

    for busy, idle in ((first, second), (second, first)):
        busy.nudge()
        busy.hear("loaded")
        busy.until_guest(lambda guest: guest["current_mb"] > load_mb + 100, "RAM for its load")
        assert 128 <= idle.guest()["current_mb"] < load_mb
        if busy is first:
            busy.nudge()
            busy.hear("idle")

    with notifications(rig) as hear:
        first.nudge()
        payload = hear(alerts.OUT_OF_DONORS, first)
    assert (payload["version"], payload["host"]) == ("1.0", host)

    hosts = json.loads(rig.memlego("status", "--all-hosts", "--json").stdout)["hosts"]
    assert [each["host"]["name"] for each in hosts] == rig.hosts()
    assert {guest["uuid"] for guest in hosts[0]["guests"]} == {first.id, second.id}
    rated = rig.memlego("status", "--all-hosts", "--dirty-rate")
    assert ("dirty MiB/s" in rated.stdout, rated.stderr) == (True, ""), rated.stdout


def test_an_agent_of_the_first_rpc_version_is_asked_without_dirty_rates(rig):
    class Older:
        target = oslo_messaging.Target(version="1.0")

        def status(self, _):
            return {"result": "no rates"}

    caller = rpc.Caller(rpc.configuration([rig.config]))
    # A server also takes its turn at the calls for any host, so this test makes none.
    target = oslo_messaging.Target(topic=rpc.TOPIC, server="older")
    server = oslo_messaging.get_rpc_server(caller.transport, target, [Older()])
    server.start()
    try:
        assert caller.status_of("older") == caller.status_of("older", True) == "no rates"
    finally:
        server.stop()
        server.wait()
        caller.transport.cleanup()


@pytest.mark.long
def test_the_operator_hears_of_a_guest_that_stops_cooperating(rig):
    script = "wait_for_nudge; head -c 20000 /dev/zero >$(ls /dev/vport*)"
    server = rig.boot(rig.flavor(192, min_mb=128), script)
    server.hear("up")
    server.until_bricks("balloon")
    with notifications(rig) as hear:
        server.nudge()
        assert hear(alerts.UNCOOPERATIVE, server)["reason"] == "protocol"


# Last, as nova loses what it sends until all its services have found the broker again.
@pytest.mark.long
def test_with_the_broker_down_a_host_keeps_balancing_and_reports_later(cloud, rig):
    compute = cloud.computes[0]
    (first, second), load_mb = traders(rig, compute.name)

    def guest(server):
        status = json.loads(compute.run("memlego", "status", "--json").stdout)
        return next(each for each in status["guests"] if each["uuid"] == server.id)

    with cloud.without_broker():
        compute.restart("memlego-agent")
        compute.wait_for_agent()
        failed = rig.memlego("status", "--all-hosts", check=False)
        assert (failed.returncode, "message broker" in failed.stderr) == (4, True), failed.stderr
        # The second started last, and so has the more.
        assert guest(first)["current_mb"] < load_mb + 100
        compute.virsh("inject-nmi", first.id)
        until(lambda: guest(first)["current_mb"] > load_mb + 100, "RAM for its load")
        compute.virsh("inject-nmi", second.id)
        until(lambda: "Out of donors" in compute.log("memlego-agent").split("Budget")[-1], "want")
    with notifications(rig) as hear:
        hear(alerts.OUT_OF_DONORS, second)
