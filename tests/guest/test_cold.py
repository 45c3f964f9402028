# SPDX-License-Identifier: Apache-2.0
"""The cold brick in an emulated host, on a stock guest that is larger than the whole budget."""

import json

import pytest

from memlego_plugin.sandbox.load import Load
from memlego_plugin.sandbox.meter import CgroupMeter
from tests.guest.paging import OVERHEAD_MB, kills, knob_mb, on_host
from tests.guest.rig import running

RAM_MB = 256
FLOOR_MB = 64
BUDGET_MB = 176
DATA_MB = 104


@pytest.fixture(scope="module")
def rig():
    guest = f"g:ram_mb={RAM_MB},min_mb={FLOOR_MB},daemon=off,kernel=6.12"
    with running("cold", BUDGET_MB, 0, guest, host_swap_mb=512) as rig:
        yield rig
        assert "Traceback" not in (rig.paths.logs / "agent.log").read_text()


@pytest.fixture(scope="module")
def load(rig):
    with Load(rig, "g") as load:
        load.do(f"resize {DATA_MB}")
        yield load


def test_what_does_not_fit_is_paged_out_and_the_guest_keeps_its_size(rig, load):
    def has_headroom():
        host = rig.status()["host"]
        return host["cold_mb"] >= 16 and host["resident_mb"] <= BUDGET_MB - host["headroom_mb"] // 2

    rig.until(has_headroom)
    guest = json.loads(rig.cli("status", "--json").stdout)["guests"][0]
    assert guest["bricks"] == ["balloon", "cold"]
    assert guest["current_mb"] == RAM_MB
    assert guest["cold_mb"] >= 16
    assert guest["cold"]["idle_s"] is not None
    assert guest["resident_mb"] >= FLOOR_MB + OVERHEAD_MB
    assert FLOOR_MB + OVERHEAD_MB <= guest["need_mb"] <= RAM_MB + OVERHEAD_MB
    assert knob_mb(rig, "min", "g") == knob_mb(rig, "min") == FLOOR_MB + OVERHEAD_MB


def test_with_the_agent_dead_the_budget_holds_and_no_byte_is_lost(rig, load):
    rig.kill(rig.paths.agent_pid)
    with CgroupMeter(rig) as meter:
        load.do(f"resize {DATA_MB + 24}")
        assert load.do("verify").count == (DATA_MB + 24) * 256
    assert FLOOR_MB < meter.peak_mb <= BUDGET_MB
    assert (kills(rig), kills(rig, "g")) == (0, 0)


def test_a_command_on_the_host_gives_its_output_and_its_status(rig):
    result = on_host(
        rig, "sh", "-c", 'cat /proc/swaps; echo "$0" >&2; exit 3', "a 'b'", check=False
    )
    assert (result.returncode, result.stderr) == (3, "a 'b'\n")
    assert "/dev/vda" in result.stdout


@pytest.mark.long
def test_the_doctor_says_what_to_set_and_the_journal_what_was_taken(rig, load):
    def advice():
        command = "memlego", "doctor", "--json", "--config-file", rig.paths.config
        found = json.loads(on_host(rig, *command, check=False).stdout)["findings"]
        return [each["fix"] for each in found if each["check"] == "cold"]

    rig.mend()
    assert advice() == [None]
    rig.run(None, "echo N >/sys/module/zswap/parameters/enabled")
    assert advice() == ["add zswap.enabled=Y to the kernel's command line"]
    rig.run(None, "echo Y >/sys/module/zswap/parameters/enabled")
    # The upper half of the headroom waits for memory to go cold.
    explain = "memlego", "explain", "g", "--config-file", rig.paths.config
    rig.until(lambda: "paged out by the host" in on_host(rig, *explain).stdout, 300)


@pytest.mark.long
def test_what_a_guest_keeps_using_stays_in_ram_while_the_rest_ages_and_goes(rig, load):
    def busy_until(condition):
        rig.until(lambda: load.do("touch 2") and condition(rig.guest("g")), 300)

    rig.mend()
    load.do("focus 8")
    busy_until(lambda guest: guest["cold"]["idle_s"] >= 30)
    before = rig.guest("g")
    load.do("grab 8")
    busy_until(lambda guest: guest["cold_mb"] >= before["cold_mb"] + 4)
    load.do("touch 5")
    assert rig.guest("g")["cold"]["refaulted_mb"] < before["cold"]["refaulted_mb"] + 8
    for command in ("grab 0", "focus 0"):
        load.do(command)


@pytest.mark.long
def test_a_guest_that_returns_to_its_cold_memory_has_it_read_back_ahead_and_intact(rig, load):
    def has_prefetched():
        load.do("touch 5")
        return rig.guest("g")["cold"]["prefetched_mb"]

    rig.mend()
    load.do("focus 16")
    rig.until(has_prefetched)
    load.do("focus 0")
    assert load.do("verify").count >= DATA_MB * 256


@pytest.mark.long
def test_what_the_guest_frees_goes_back_to_the_host(rig, load):
    def held_mb():
        guest = rig.guest("g")
        return guest["resident_mb"] + guest["cold_mb"]

    rig.mend()
    before_mb = held_mb()
    load.do("resize 0")
    rig.until(lambda: held_mb() < before_mb - DATA_MB // 2)


@pytest.mark.long
def test_a_guest_that_is_larger_than_the_budget_is_restored_whole(rig):
    rig.mend()
    rig.run("g", "head -c 16M /dev/urandom >/dev/shm/data; md5sum /dev/shm/data >/root/sum")
    rig.virsh("managedsave", "g")
    with CgroupMeter(rig) as meter:
        rig.virsh("start", "g")
    rig.run("g", "md5sum -c /root/sum")
    assert meter.peak_mb <= BUDGET_MB


@pytest.mark.long
def test_an_agent_with_the_brick_turned_off_takes_back_its_limit_and_protections(rig):
    rig.mend()
    assert knob_mb(rig, "high") <= BUDGET_MB
    with rig.configured("[cold]\nenabled = false"):
        rig.restart_agent()
        rig.until(lambda: knob_mb(rig, "high") is None)
        assert (knob_mb(rig, "min"), knob_mb(rig, "min", "g")) == (0, 0)
        rig.until_guest("g", lambda guest: guest["target_mb"] <= BUDGET_MB - OVERHEAD_MB)
