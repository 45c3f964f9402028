# SPDX-License-Identifier: Apache-2.0
"""The burst brick, on a guest with no swap to hide behind."""

import pytest

from memlego_plugin.sandbox import kernels
from memlego_plugin.sandbox.load import Load
from memlego_plugin.sandbox.meter import Meter
from tests.guest.rig import running

RAM_MB = 256
BURST_MB = 256
POOL_MB = 256
BUDGET_MB = RAM_MB + 256 + POOL_MB + 2 * 64 - 64
DATA_MB = 300
BRICKS = ("balloon", "demand", "burst")


@pytest.fixture(
    scope="module",
    params=[kernels.SERIES[0], pytest.param(kernels.SERIES[1], marks=pytest.mark.long)],
)
def host(request):
    keys = f"ram_mb={RAM_MB},min_mb=128,burst_mb={BURST_MB},kernel={request.param}"
    guests = f"g:{keys}", f"rival:{keys},swap_disk_mb=384"
    with running(f"burst-{request.param}", BUDGET_MB, POOL_MB, *guests) as rig:
        yield rig


@pytest.fixture
def rig(host):
    host.mend()
    yield host
    assert host.status()["host"]["pool_granted_mb"] <= POOL_MB
    host.check_logs("g", "rival")


def plugged_mb(rig, name):
    """By the guest's own kernel."""
    script = "awk '/^Node/ { ours = /Movable/ } ours && /managed/ { print $2 }' /proc/zoneinfo"
    return int(rig.run(name, script)) // 256


def grow(rig, name, load, data_mb=DATA_MB, command="resize", step_mb=20):
    """In steps that a guest without swap survives, however slow the test machine is."""
    for held_mb in range(step_mb, data_mb + 1, step_mb):
        rig.run(name, "until awk '/MemAvailable/ { exit $2 < 26000 }' /proc/meminfo; do :; done")
        load.do(f"{command} {held_mb}")


def set_keys(rig, name, **keys):
    rig.agent.call("set_spec", name=name, keys={key: str(value) for key, value in keys.items()})


def test_burst_that_another_tool_plugs_is_taken_back(rig):
    rig.until(lambda: not rig.guest("g")["burst_mb"])
    with rig.stopped(int(rig.paths.agent_pid.read_text())):
        rig.virsh("update-memory-device", "g", "--live", "--requested-size=128MiB")
        rig.until(lambda: plugged_mb(rig, "g") == 128)
    rig.until(lambda: plugged_mb(rig, "g") == rig.guest("g")["burst_mb"] == 0)


def test_it_is_charged_to_the_pool_outlives_a_save_and_an_agent_and_goes_back(rig):
    def charged():
        return rig.guest("g")["burst_mb"], rig.status()["host"]["pool_granted_mb"]

    rig.until(lambda: charged() == (0, 0))
    with Load(rig, "g") as load:
        with Meter(rig) as meter:
            grow(rig, "g", load)
        assert DATA_MB + 150 < meter.peak_mb <= BUDGET_MB
        rig.until(lambda: charged() == (plugged_mb(rig, "g"),) * 2)
        before = charged()
        assert DATA_MB - RAM_MB < before[0] <= BURST_MB
        assert rig.guest("g")["current_mb"] == RAM_MB

        rig.virsh("managedsave", "g")
        rig.kill(rig.paths.agent_pid)
        rig.virsh("start", "g")
        rig.mend()
        assert load.do("verify").count == DATA_MB * 256
        assert charged() == before

        rig.virsh("managedsave", "g")
        rig.until_guest("g", lambda guest: guest["state"] == "saved")
        assert charged() == before
        rig.mend()
        assert load.do("verify").count == DATA_MB * 256
    rig.until(lambda: charged() == (0, 0))
    assert plugged_mb(rig, "g") == 0


@pytest.mark.long
@pytest.mark.parametrize(("programs_mb", "step_mb"), [(0, 20), (220, 2)])
def test_the_kernel_gets_burst_too_and_gives_most_of_it_back(rig, programs_mb, step_mb):
    """Programs leave the kernel less than one large step to grow into, until burst arrives."""
    rig.until(lambda: not rig.guest("g")["burst_mb"])
    with Load(rig, "g") as load:
        grow(rig, "g", load, programs_mb)
        grow(rig, "g", load, DATA_MB + 20 - programs_mb, "pipes", step_mb)
        assert load.do("verify").count == programs_mb * 256
        assert plugged_mb(rig, "g") < rig.guest("g")["burst_mb"] - 32
    try:
        rig.until_guest("g", lambda guest: guest["burst_mb"] <= BURST_MB // 3)
    finally:
        rig.virsh("destroy", "g")
        rig.mend()


@pytest.mark.long
def test_one_allocation_beyond_its_ram_needs_the_setting_that_status_names(rig):
    allocate = f"echo | dd of=/dev/null bs={RAM_MB + 100}M 2>&1"
    assert "memory exhausted" in rig.run("g", f"{allocate} || true")
    assert "sysctl vm.overcommit_memory=1" in rig.run("g", "memlego-guest status")
    rig.run("g", f"sysctl vm.overcommit_memory=1; {allocate}; sysctl vm.overcommit_memory=0")


@pytest.mark.long
def test_what_will_not_unplug_stays_charged_until_it_does(rig):
    with Load(rig, "g") as load:
        grow(rig, "g", load)
        before_mb = plugged_mb(rig, "g")
        set_keys(rig, "g", burst_mb=0)
        rig.until(lambda: DATA_MB - RAM_MB < rig.guest("g")["burst_mb"] < before_mb)
        assert rig.guest("g")["burst_mb"] >= plugged_mb(rig, "g")
        assert rig.meminfo_mb("g", "MemAvailable") >= 16, "it was left with nothing to live on"
        assert load.do("verify").count == DATA_MB * 256
    rig.until_guest("g", lambda guest: guest["burst_mb"] == 0)
    set_keys(rig, "g", burst_mb=BURST_MB)


@pytest.mark.long
def test_it_goes_back_when_the_host_needs_the_guests_ram(rig):
    with Load(rig, "rival") as rival, Load(rig, "g") as load, Meter(rig) as meter:
        rival.do(f"resize {DATA_MB}")
        rig.until_guest("rival", lambda guest: guest["burst_mb"] > 64)
        set_keys(rig, "g", shares=1_000_000)
        grow(rig, "g", load)
        rig.until_guest("rival", lambda guest: guest["burst_mb"] == 0)
        assert rig.guest("rival")["current_mb"] < RAM_MB
        for each in (load, rival):
            assert each.do("verify").count == DATA_MB * 256
    set_keys(rig, "g", shares=1000)
    assert meter.peak_mb <= BUDGET_MB


@pytest.mark.long
@pytest.mark.parametrize("how", ["reset", "destroy"])
def test_a_new_boot_starts_with_none(rig, how):
    with Load(rig, "g") as load:
        grow(rig, "g", load)
        rig.virsh(how, "g")
        rig.until_guest("g", lambda guest: guest["burst_mb"] == 0)
    rig.mend()
    rig.until_bricks("g", *BRICKS)
    assert plugged_mb(rig, "g") == 0
