# SPDX-License-Identifier: Apache-2.0
"""The real agent and libvirt, with KVM guests that swap into memlegofs. They run in order."""

import subprocess
from pathlib import Path

import pytest

from memlego_plugin.sandbox import layout
from memlego_plugin.sandbox.load import Load
from memlego_plugin.sandbox.meter import Meter
from tests.emulated_host import SCRATCH
from tests.guest import dirty_rate
from tests.host import hardened

RAM_MB, FLOOR_MB, POOL_MB, WINDOW_MB = 256, 128, 96, 256
BUDGET_MB = 2 * (FLOOR_MB + 64) + (RAM_MB - FLOOR_MB) + POOL_MB
KEYS = f"ram_mb={RAM_MB},min_mb={FLOOR_MB},swap_mb={WINDOW_MB},swap_disk_mb=384,pipe=true"
GUESTS = "good", "evil"
DATA_MB = 220


@pytest.fixture(scope="module")
def rig():
    with hardened.running(BUDGET_MB, POOL_MB, f"good:{KEYS}", f"evil:{KEYS}") as rig:
        yield rig
        rig.check_logs("good")


@pytest.fixture(scope="module")
def load(rig):
    with Load(rig, "good") as load:
        load.do(f"resize {DATA_MB}")
        rig.swap_until("good", load, 16)
        yield load


def verify(load):
    assert load.do("verify").count == DATA_MB * 256


def cgroup_of(rig, name):
    return next(hardened.GUESTS_CGROUP.glob(f"qemu-*-{name}.libvirt-qemu"))


def test_a_confined_qemu_swaps_into_memlegofs_and_can_open_only_its_own_window(rig, load):
    verify(load)
    assert "on memlegofs" in rig.cli("status").stdout
    assert rig.guest("good")["window"] == {
        "back_end": "memlegofs",
        "stray_pages": 0,
        "excess_mb": 0,
    }
    profile = f"libvirt-{rig.uuid('good')}"
    assert Path(f"/proc/{rig.qemu('good')}/attr/current").read_text() == f"{profile} (enforce)\n"
    agent = Path(f"/proc/{rig.paths.agent_pid.read_text().strip()}/status").read_text()
    held = int(agent.split("CapEff:")[1].split()[0], 16)
    assert held.bit_count() == len(hardened.unit_capabilities())

    # Both QEMUs are one user, so only AppArmor stands between them.
    for name, allowed in (("good", True), ("evil", False)):
        user = "setpriv", f"--reuid={layout.qemu_ids()[0]}"
        opening = "/bin/sh", "-c", f": <>/dev/shm/memlego-{rig.uuid(name)}"
        command = [*rig.namespace.enter(), *user, "aa-exec", "-p", profile, "--", *opening]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (not result.returncode) == allowed, result.stderr
        assert allowed or "Permission denied" in result.stderr


def test_kvm_tells_dirty_rates_and_no_window_is_read_for_that(rig):
    dirty_rate.check(rig, "evil", "good")
    assert [rig.guest(name)["window"]["stray_pages"] for name in GUESTS] == [0, 0]


def test_confined_qemus_reach_their_groups_region_which_the_reserve_makes_way_for(rig):
    for name in GUESTS:
        rig.cli("domain", "set", name, "--trust-group=g")
    for name in GUESTS:
        rig.until_bricks(name, "balloon", "demand", "swap", "pipe")
    rig.run("good", "ping -c 3 -W 30 evil")
    rig.until(lambda: all(m["rx_packets"] for m in rig.status()["groups"][0]["members"]))
    assert rig.status()["host"]["pool_reserved_mb"] == POOL_MB - 32
    for name in GUESTS:
        rig.cli("domain", "set", name, "--trust-group=")
    rig.until(lambda: rig.status()["host"]["pool_reserved_mb"] == POOL_MB)


def test_a_save_and_a_restore_do_not_fill_the_window(rig, load):
    rig.swap_until("good", load, 16)
    with Meter(rig, 1) as meter:
        rig.virsh("managedsave", "good")
    assert meter.peak_mb <= BUDGET_MB
    rig.virsh("start", "good")
    # QEMU has read it all.
    assert rig.guest("good")["window"]["stray_pages"] >= (WINDOW_MB - POOL_MB) * 256
    assert rig.status()["host"]["pool_reserved_mb"] == POOL_MB
    verify(load)


def test_a_guest_that_writes_its_whole_window_keeps_none_of_it_and_harms_nobody(rig, load):
    rig.push("evil", SCRATCH / "window_tool", "/usr/bin")
    rig.run("evil", "touch /etc/memlego-guestd.off; pkill -x memlego-guestd; swapoff -a")
    rig.run("evil", "rmmod memlego", timeout_s=300)
    rig.run("evil", f"window_tool fill 0 {WINDOW_MB // 2}", timeout_s=900)
    rig.until(lambda: rig.backed_mb("evil") <= rig.guest("evil")["swap_mb"])
    evil = rig.guest("evil")
    assert (evil["state"], rig.status()["host"]["pool_reserved_mb"]) == ("running", POOL_MB)
    assert rig.guest("good")["current_mb"] >= FLOOR_MB
    verify(load)


def test_a_guest_that_unloads_its_balloon_is_confined_until_it_gives_back(rig, load):
    rig.run("evil", "rmmod virtio_balloon", timeout_s=300)
    with Load(rig, "evil") as hoard:
        hoard.do("resize 170")
        rig.until(
            lambda: (
                load.do("touch 3") and (rig.guest("evil")["confinement"] or {}).get("soft_limit_mb")
            )
        )
        limit_mb = rig.guest("evil")["confinement"]["soft_limit_mb"]
        assert FLOOR_MB + 64 <= limit_mb < RAM_MB + 32
        assert int((cgroup_of(rig, "evil") / "memory.high").read_text()) == limit_mb << 20
        assert "evil does not give back" in rig.cli("status").stdout
        rig.until(lambda: load.do("touch 3") and rig.guest("good")["current_mb"] > FLOOR_MB + 32)
        assert int((cgroup_of(rig, "evil") / "memory.swap.current").read_text())

        rig.kill(rig.paths.agent_pid)
        rig.mend_host()
        rig.until_guest("evil", lambda guest: guest["confinement"])
        assert hoard.do("verify").count == 170 * 256
    rig.run("evil", "modprobe virtio_balloon")
    rig.until(lambda: (cgroup_of(rig, "evil") / "memory.high").read_text() == "max\n")
    rig.until(lambda: "confined" not in rig.virsh("dumpxml", "evil").stdout)
    verify(load)


def test_all_take_their_ram_back_at_once_with_the_agent_alive_and_dead_and_none_is_killed(
    rig, load
):
    # As on a host that has no more RAM than the budget.
    (hardened.GUESTS_CGROUP / "memory.max").write_text(f"{BUDGET_MB - POOL_MB}M")
    qemus = [rig.qemu(name) for name in GUESTS]
    for agent_lives in (True, False):
        if not agent_lives:
            for name in GUESTS:
                rig.run(name, "modprobe virtio_balloon")
            rig.until(lambda: sum(rig.guest(n)["current_mb"] for n in GUESTS) < 2 * RAM_MB - 64)
            rig.kill(rig.paths.agent_pid)
        with Load(rig, "evil") as hoard:
            for name in GUESTS:
                rig.run(name, "rmmod virtio_balloon", timeout_s=300)
            hoard.begin("resize 170")
            verify(load)
            hoard.finish()
            assert hoard.do("verify").count == 170 * 256
        assert [rig.qemu(name) for name in GUESTS] == qemus
    events = (hardened.GUESTS_CGROUP / "memory.events").read_text()
    assert "\noom_kill 0" in events
    assert "\nmax 0" not in events
