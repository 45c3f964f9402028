# SPDX-License-Identifier: Apache-2.0
"""What libvirt can do to a managed domain, and what becomes of its window."""

import os
from pathlib import Path

import pytest

from memlego_plugin.errors import MemLegoError
from memlego_plugin.sandbox.load import Load
from tests import stack
from tests.guest.rig import IDLE_CREDIT_MB, running

DATA_MB = 250
GUEST = "g:ram_mb=256,min_mb=256,swap_mb=200,swap_disk_mb=512"


@pytest.fixture(scope="module")
def host():
    with running("lifecycle", 640, 200, GUEST) as rig:
        yield rig


@pytest.fixture
def rig(host):
    host.mend()
    yield host
    host.check_logs()


@pytest.fixture
def swapped(rig):
    """A load with a good part of its data in the pool."""
    with Load(rig, "g") as load:
        load.do(f"resize {DATA_MB}")
        rig.swap_until("g", load, 50)
        yield load


def check_restored(rig, load):
    rig.until_bricks("g", "balloon", "demand", "swap")
    rig.until(lambda: rig.backed_mb("g") == rig.guest("g")["swap_mb"] < 200)
    assert load.do("verify").count == DATA_MB * 256
    load.do("resize 0")


def boot_id(rig):
    try:
        return rig.run("g", "cat /proc/sys/kernel/random/boot_id")
    except MemLegoError:
        return None


def test_the_host_runs_the_stack_asked_for_and_the_guest_has_huge_pages(rig):
    agent = int(rig.paths.agent_pid.read_text())
    stack.check_running(rig.virsh, rig.qemu("g"), agent)
    stack.check_huge_pages(rig.qemu("g"))
    # That is what keeps it from tuning this machine's khugepaged.
    assert "THP_enabled:\t0" in Path(f"/proc/{agent}/status").read_text()


def test_qemu_is_not_root_and_alone_may_open_its_window(rig):
    window = rig.window(rig.uuid("g")).stat()
    assert window.st_uid == os.stat(f"/proc/{rig.qemu('g')}").st_uid != 0  # noqa: PTH116
    assert window.st_mode & 0o777 == 0o600


@pytest.mark.long
def test_managedsave_while_swapping_keeps_the_data_and_leaves_nothing_inflated(rig, swapped):
    swapped.begin("touch 5")
    rig.virsh("managedsave", "g")
    rig.until_guest("g", lambda guest: guest["state"] == "saved")
    rig.until(lambda: 50 <= rig.backed_mb("g") == rig.guest("g")["swap_mb"] < 200)
    assert "saved image" in rig.cli("domain", "unset", "g", check=False).stderr
    rig.virsh("start", "g")
    swapped.finish()
    check_restored(rig, swapped)


@pytest.mark.long
def test_a_pause_keeps_the_chunks(rig, swapped):
    rig.virsh("suspend", "g")
    rig.until_guest("g", lambda guest: guest["state"] == "paused")
    rig.virsh("resume", "g")
    check_restored(rig, swapped)


@pytest.mark.parametrize("how", ["reboot", "reset"])
@pytest.mark.long
def test_after_a_reboot_the_old_chunks_go_and_the_bricks_return(rig, swapped, how):
    before = boot_id(rig)
    rig.virsh(how, "g")
    rig.until(lambda: boot_id(rig) not in (None, before))
    rig.until_bricks("g", "balloon", "demand", "swap")
    rig.until(lambda: rig.backed_mb("g") == IDLE_CREDIT_MB)


def test_a_stopped_guest_keeps_its_floor_and_an_empty_window_and_starts_without_the_agent(
    rig, swapped
):
    rig.virsh("destroy", "g")
    rig.until(lambda: rig.backed_mb("g") == 0)
    rig.until(lambda: rig.status()["host"]["used_mb"] == 0)
    assert rig.guest("g")["min_mb"] == 256
    rig.kill(rig.paths.agent_pid)
    rig.virsh("start", "g")
    rig.mend()
    assert rig.guest("g")["bricks"] == ["balloon", "demand", "swap"]


@pytest.mark.long
def test_unset_drains_a_running_guest_and_its_window_goes_when_it_stops(rig, swapped):
    uuid = rig.uuid("g")
    rig.cli("domain", "unset", "g")
    rig.until(lambda: rig.backed_mb("g") == 0)
    assert swapped.do("verify").count == DATA_MB * 256
    assert (rig.guest("g")["min_mb"], rig.guest("g")["bricks"]) == (None, [])
    rig.virsh("destroy", "g")
    rig.until(lambda: not rig.window(uuid).parent.exists())
    assert "memlego" not in rig.virsh("dumpxml", "g").stdout.replace("memlego0", "")

    # Set on a running guest, the balloon works at once and swap after a restart.
    rig.virsh("start", "g")
    said = rig.cli("domain", "set", "g", "--min-mb", "256", "--swap-mb", "200").stdout
    assert "next stopped and started" in said
    rig.until_bricks("g", "balloon")
    rig.until_missing("g", "demand", "stop and start it")
    rig.until_missing("g", "swap", "stop and start it")
    rig.virsh("destroy", "g")
    rig.virsh("start", "g")
    rig.until_bricks("g", "balloon", "demand", "swap")


def test_an_undefined_domain_keeps_its_window_until_its_qemu_is_gone(rig, swapped):
    uuid = rig.uuid("g")
    rig.virsh("undefine", "g")
    assert swapped.do("verify").count == DATA_MB * 256
    rig.kill(rig.paths.agent_pid)
    rig.virsh("destroy", "g")
    rig.mend()
    rig.until(lambda: not rig.window(uuid).parent.exists())
    assert uuid not in str([*rig.namespace.path("/dev/shm").iterdir(), *rig.paths.state.rglob("*")])
