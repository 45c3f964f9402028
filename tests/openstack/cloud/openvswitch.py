# SPDX-License-Identifier: Apache-2.0
"""Open vSwitch on a compute, with its datapath in user space, and neutron's agent for it."""

from memlego_plugin.sandbox import cache
from tests.openstack.cloud import settings
from tests.openstack.cloud.machine import SERVICES

_PROGRAMS = "usr/bin", "usr/sbin", "usr/lib/openvswitch-switch"
_DATABASE = "/var/lib/openvswitch/conf.db"
_SOCKET = "/run/openvswitch/db.sock"
_IN_SYNC = "rpc_loop - iteration:0 completed"


def packages():
    return [cache.package(f"openvswitch-{name}") for name in ("switch", "common")]


def _with_programs(compute):
    folders = [str(package / folder) for package in packages() for folder in _PROGRAMS]
    return f"env PATH={':'.join(folders)}:{SERVICES}/bin:{compute.environment['PATH']}"


def start(compute):
    run = _with_programs(compute)
    compute.run("mkdir", "-p", "/run/openvswitch", "/var/lib/openvswitch")
    if not compute.path(_DATABASE).exists():
        schema = packages()[0] / "usr/share/openvswitch/vswitch.ovsschema"
        compute.run(*run.split(), "ovsdb-tool", "create", _DATABASE, schema)
    remotes = f"--remote=punix:{_SOCKET} --remote=ptcp:6640:127.0.0.1"
    compute.start("ovsdb", f"{run} ovsdb-server {_DATABASE} {remotes} --pidfile")
    compute.wait_for("ovsdb", compute.path(_SOCKET).exists)
    compute.start("vswitchd", f"{run} ovs-vswitchd --disable-system --pidfile")
    bridge = "--may-exist add-br uplink -- set bridge uplink datapath_type=netdev"
    port = "--may-exist add-port uplink to-tenants"
    compute.run(*f"{run} ovs-vsctl init -- {bridge} -- {port}".split())


def start_agent(compute):
    """Once neutron listens, or the agent would wait a minute for its first answer."""
    if not compute.path("/run/q-agt.process").exists():
        compute.write("/etc/neutron/neutron.conf", settings.ini(settings.OVS_AGENT))
        starts = compute.log("q-agt").count(_IN_SYNC)
        compute.start("q-agt", f"{_with_programs(compute)} neutron-openvswitch-agent")
        compute.wait_for("q-agt", lambda: compute.log("q-agt").count(_IN_SYNC) > starts)
