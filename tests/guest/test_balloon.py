# SPDX-License-Identifier: Apache-2.0
"""The balloon brick on stock guests: no daemon, no module and no swap."""

import pytest

from memlego_plugin.sandbox.load import Load
from memlego_plugin.sandbox.meter import Meter
from tests.guest.rig import running

RAM_MB = 480
FLOOR_MB = 160
BUDGET_MB = 3 * 64 + RAM_MB + 2 * FLOOR_MB + 32
GUESTS = {"auto": "autodeflate=on", "fixed": "autodeflate=off,kernel=6.12", "third": ""}
BUSY_MB = 300


@pytest.fixture(scope="module")
def host():
    keys = f"ram_mb={RAM_MB},min_mb={FLOOR_MB},daemon=off"
    with running("balloon", BUDGET_MB, 0, *(f"{n}:{keys},{k}" for n, k in GUESTS.items())) as rig:
        yield rig


@pytest.fixture
def rig(host):
    host.mend()
    yield host
    host.check_logs(*GUESTS)


def grow(rig, name, load):
    """As a service does: never by more than the guest has free."""
    enough = "awk '/MemAvailable/ { exit $2 < 40 * 1024 }' /proc/meminfo"
    for held_mb in range(20, BUSY_MB + 1, 20):
        rig.run(name, f"until {enough}; do sleep 0.2; done")
        load.do(f"resize {held_mb}")
        assert all(guest["current_mb"] >= FLOOR_MB for guest in rig.status()["guests"])


def settled(rig):
    status = rig.status()
    still = all(guest["current_mb"] == guest["target_mb"] for guest in status["guests"])
    return still and status["host"]["used_mb"] <= BUDGET_MB


def test_memory_follows_the_load_from_guest_to_guest_within_the_budget(rig):
    assert sum(guest["ram_mb"] for guest in rig.status()["guests"]) > BUDGET_MB
    with Meter(rig) as meter:
        for name in ("auto", "fixed"):
            with Load(rig, name) as load:
                grow(rig, name, load)
                assert load.do("verify").count == BUSY_MB * 256
                load.do("resize 0")
    assert BUSY_MB + 3 * 100 < meter.peak_mb <= BUDGET_MB


@pytest.mark.long
def test_when_a_guest_deflates_by_itself_the_others_make_room(rig):
    before_mb = rig.guest("auto")["current_mb"]
    assert before_mb < BUSY_MB
    with Load(rig, "auto") as load:
        with rig.stopped(int(rig.paths.agent_pid.read_text())):
            load.do(f"resize {BUSY_MB}")
        rig.until_guest("auto", lambda guest: guest["target_mb"] > BUSY_MB + 50)
        rig.until(lambda: "'auto' does not cooperate" in (rig.paths.logs / "agent.log").read_text())
        rig.until(lambda: settled(rig))
        assert Meter(rig).held_mb() <= BUDGET_MB
        assert load.do("verify").count == BUSY_MB * 256
        load.do("resize 0")


@pytest.mark.long
def test_a_hung_qemu_delays_no_other_guest(rig):
    # Leave the slack with the guest that will go on answering.
    with Load(rig, "third") as load:
        grow(rig, "third", load)
        load.do("resize 0")
    before_mb = rig.guest("fixed")["current_mb"]
    with rig.stopped(rig.qemu("auto")), Load(rig, "fixed") as load:
        rig.until_missing("auto", "balloon", "libvirt does not answer")
        available_kb = int(rig.run("fixed", "awk '/MemAvailable/ { print $2 }' /proc/meminfo"))
        load.do(f"resize {available_kb // 1024 - 20}")
        rig.until_guest("fixed", lambda guest: guest["current_mb"] >= before_mb + 20, timeout_s=25)
        load.do("resize 0")
    rig.until_bricks("auto", "balloon")


def test_a_new_agent_takes_up_the_guests_as_they_are(rig):
    qemus = [rig.qemu(name) for name in GUESTS]
    rig.kill(rig.paths.agent_pid)
    rig.mend()
    with Load(rig, "auto") as load:
        grow(rig, "auto", load)
        load.do("resize 0")
    assert [rig.qemu(name) for name in GUESTS] == qemus


def test_a_balloon_moved_by_hand_is_put_back(rig):
    def actual_mb():
        return int(rig.virsh("dommemstat", "third").stdout.split("actual")[1].split()[0]) / 1024

    with rig.stopped(int(rig.paths.agent_pid.read_text())):
        rig.virsh("setmem", "third", f"{FLOOR_MB - 10}M", "--live")
        rig.until(lambda: actual_mb() < FLOOR_MB)
    rig.until(lambda: actual_mb() >= FLOOR_MB)


@pytest.mark.long
def test_a_guest_that_unloads_its_balloon_is_charged_and_the_others_keep_their_floors(rig):
    rig.run("third", "rmmod virtio_balloon")
    with Load(rig, "third") as load:
        load.do("resize 340")
        rig.until_missing("third", "balloon", "no statistics")
        rig.until(lambda: settled(rig))
        assert rig.guest("third")["charged_mb"] >= RAM_MB
        assert all(guest["current_mb"] >= FLOOR_MB for guest in rig.status()["guests"])
        assert Meter(rig).held_mb() <= BUDGET_MB
    rig.run("third", "modprobe virtio_balloon")
    rig.until_bricks("third", "balloon")


def test_a_start_waits_until_the_others_have_made_room(rig):
    rig.virsh("destroy", "third")
    rig.until(lambda: sum(guest["current_mb"] for guest in rig.status()["guests"]) > 780)
    rig.virsh("start", "third")
    assert sum(rig.guest(name)["current_mb"] for name in ("auto", "fixed")) <= 2 * FLOOR_MB + 32
    rig.mend()


def test_unset_is_refused_when_the_whole_guest_would_not_fit(rig):
    refused = rig.cli("domain", "unset", "third", check=False)
    assert (refused.returncode, "raise budget_mb" in refused.stderr) == (3, True)
    assert rig.guest("third")["min_mb"] == FLOOR_MB
