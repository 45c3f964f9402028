# SPDX-License-Identifier: Apache-2.0
"""The units as shipped, under a real systemd, with a KVM guest. They run in order.

It is root's own manager, since the system's must be process 1. Both confine a service alike.
"""

import shlex
from pathlib import Path
from unittest import mock

import pytest

from memlego_plugin import linux, tools
from memlego_plugin.sandbox.load import Load
from memlego_plugin.sandbox.namespace import Namespace
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.up import up
from tests import stack
from tests.emulated_host import SCRATCH
from tests.host.hardened import SlowRig, unit_capabilities

CHECKOUT = Path(__file__).parents[2]
SERVICE, MOUNT = "memlego-agent.service", "run-memlego-pool-reserve.mount"
POOL_MB, DATA_MB = 96, 170
GUEST = "g:ram_mb=192,min_mb=192,swap_mb=64,swap_disk_mb=256,pipe=true"
MAX_PTES_NONE = Path("/sys/kernel/mm/transparent_hugepage/khugepaged/max_ptes_none")
RUNTIME = "XDG_RUNTIME_DIR=/run/manager"
MANAGER = f"""
    mkdir -p /run/manager /run/systemd/system
    mount -t cgroup2 none /sys/fs/cgroup
    mkdir /sys/fs/cgroup/manager
    echo $$ >/sys/fs/cgroup/manager/cgroup.procs
    exec env {RUNTIME} SYSTEMD_UNIT_PATH="$0": /lib/systemd/systemd --user --unit=basic.target
"""


def systemctl(rig, *words):
    return tools.run(*rig.namespace.enter(), "env", RUNTIME, "systemctl", "--user", *words).strip()


def agent(rig):
    return int(systemctl(rig, "show", "--value", "--property=MainPID", SERVICE))


def through_systemd(rig, spawn):
    def wrapper(namespace, command, log, pid_file):
        if log.stem != "agent":
            return spawn(namespace, command, log, pid_file)
        program = Path("/usr/local/bin/memlego-agent")
        program.write_text(
            f"#!/bin/sh\necho $$ >{pid_file}\nexec env PYTHONPATH={CHECKOUT} "
            f"{shlex.join(command)} >>{log} 2>&1\n"
        )
        program.chmod(0o755)
        manager = ["sh", "-ec", MANAGER, str(CHECKOUT / "etc/systemd")]
        process = spawn(namespace, manager, log.with_stem("systemd"), SCRATCH / "systemd.pid")
        socket = namespace.path(Path("/run/manager/systemd/private"))
        rig.until(lambda: socket.exists() or process.poll() is not None)
        systemctl(rig, "start", MOUNT, SERVICE)
        return process

    return wrapper


@pytest.fixture(scope="module")
def rig():
    rig = SlowRig(SCRATCH / "box")
    try:
        with (
            mock.patch.object(Namespace, "spawn", through_systemd(rig, Namespace.spawn)),
            mock.patch.object(linux, "disable_huge_pages", return_value=None),
        ):
            up(rig, Plan.checked(512, POOL_MB, [GUEST]), "kvm")
        yield rig
        rig.check_logs("g")
    finally:
        for name in ("systemd", "agent"):
            print((rig.paths.logs / f"{name}.log").read_text()[-4000:])
        rig.down()


@pytest.fixture(scope="module")
def load(rig):
    with Load(rig, "g") as load:
        load.do(f"resize {DATA_MB}")
        rig.swap_until("g", load, 8)
        yield load


def test_the_agent_is_confined_and_fills_the_mount_units_reserve(rig, load):
    lines = Path(f"/proc/{agent(rig)}/status").read_text().splitlines()
    status = dict(line.split(":\t", 1) for line in lines)
    assert (status["Seccomp"], status["NoNewPrivs"]) == ("2", "1")
    assert int(status["CapEff"], 16).bit_count() == len(unit_capabilities())
    assert systemctl(rig, "is-active", MOUNT) == "active"
    host = rig.status()["host"]
    assert (host["pool_back_end"], host["pool_reserved_mb"]) == ("memlegofs", POOL_MB)
    rig.until(lambda: MAX_PTES_NONE.read_text() == "0\n")


def test_the_guest_runs_on_the_stack_asked_for(rig):
    stack.check_running(rig.virsh, rig.qemu("g"), agent(rig))


def test_a_reload_changes_the_pool(rig):
    rig.write_pool_size(112)
    systemctl(rig, "reload", SERVICE)
    rig.until(lambda: rig.status()["host"]["pool_reserved_mb"] == 112)


def test_it_is_restarted_when_killed_and_its_helpers_and_the_guest_go_on(rig, load):
    rig.cli("domain", "set", "g", "--trust-group=g")
    rig.until_bricks("g", "balloon", "demand", "swap", "pipe")
    cgroup = systemctl(rig, "show", "--value", "--property=ControlGroup", SERVICE)
    processes = Path(f"/sys/fs/cgroup{cgroup}/cgroup.procs")
    first = agent(rig)
    helpers = set(processes.read_text().split()) - {str(first)}
    assert helpers

    systemctl(rig, "kill", "--kill-whom=main", "--signal=KILL", SERVICE)
    rig.until(
        lambda: agent(rig) not in (0, first) and not rig.cli("status", check=False).returncode
    )
    rig.until_bricks("g", "balloon", "demand", "swap", "pipe")
    systemctl(rig, "stop", SERVICE)
    assert systemctl(rig, "show", "--value", "--property=Result", SERVICE) == "success"
    assert set(processes.read_text().split()) == helpers
    assert load.do("verify").count == DATA_MB * 256


def test_an_agent_that_only_observes_puts_khugepaged_back(rig):
    with rig.configured("[host]\nmode = observe"):
        systemctl(rig, "start", SERVICE)
        rig.until(lambda: MAX_PTES_NONE.read_text() == "511\n")
