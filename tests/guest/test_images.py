# SPDX-License-Identifier: Apache-2.0
"""libvirt saves, loads, dumps and moves a guest that has data in the pool, with no wrapper.

tests/host/test_images.py runs the same on memlegofs.
"""

import pytest

from tests.guest import images
from tests.guest.detached import DetachedLoad
from tests.guest.rig import running

DATA_MB, POOL_MB, STORED_MB = 190, 96, 24
# The budget has no room for the whole window.
BUDGET_MB = 192 + 96 + POOL_MB
GUEST = "g:ram_mb=192,min_mb=192,swap_mb=258,swap_disk_mb=384"
BRICKS = "balloon", "demand", "swap"

LONG_WITHOUT_AGENT = pytest.mark.parametrize(
    "rig", ["agent up", pytest.param("agent down", marks=pytest.mark.long)], indirect=True
)


@pytest.fixture(scope="module")
def host():
    with images.able_to_snapshot_and_migrate(), running("images", BUDGET_MB, POOL_MB, GUEST) as rig:
        yield rig
        rig.check_logs("g")


@pytest.fixture(scope="module")
def load(host):
    with DetachedLoad(host, "g") as load:
        load.do(f"resize {DATA_MB}")
        yield load


@pytest.fixture(params=["agent up", "agent down"])
def rig(request, host, load):
    host.mend()
    host.swap_until("g", load, STORED_MB)
    if request.param == "agent down":
        host.kill(host.paths.agent_pid)
    return host


def is_trimmed(rig):
    guest = rig.guest("g")
    return rig.backed_mb("g") <= guest["swap_mb"] <= POOL_MB and not guest["window"]["excess_mb"]


def check(rig, load):
    """The data is read only once the agent has punched out what it takes for free."""
    rig.mend()
    rig.until(lambda: is_trimmed(rig))
    guest = rig.guest("g")
    assert guest["swap"]["stored_mb"] > 0
    assert not guest["confinement"]
    assert load.do("verify").count == DATA_MB * 256


def test_reading_all_its_memory_stops_no_guest(rig, load):
    qemu = rig.qemu("g")
    load.begin("touch 5")
    for read in (images.measure_dirty_rate, images.dump, images.take_live_snapshot):
        read(rig, "g")
    load.finish()
    assert rig.qemu("g") == qemu
    check(rig, load)


def test_a_saved_guest_comes_back_whole(rig, load):
    load.begin("touch 3")
    images.save_and_restore(rig, "g")
    images.managedsave_and_start(rig, "g")
    load.finish()
    check(rig, load)


@LONG_WITHOUT_AGENT
def test_a_snapshot_brings_back_chunks_that_the_guest_has_given_up_since(rig, load):
    has_agent = rig.namespace.runs(rig.paths.agent_pid)
    with images.snapshot(rig, "g"):
        rig.mend()
        load.do("resize 0")
        rig.until(lambda: rig.backed_mb("g") < STORED_MB)
        if not has_agent:
            rig.kill(rig.paths.agent_pid)
    check(rig, load)


@LONG_WITHOUT_AGENT
def test_a_guest_migrates_there_and_back(rig, load):
    with images.second_host(rig, "g") as other:
        load.begin("touch 3")
        images.migrate(rig, other, "g")
        other.until_bricks("g", *BRICKS)
        other.until(lambda: is_trimmed(other))
        images.migrate(other, rig, "g")
    load.finish()
    check(rig, load)


@pytest.mark.parametrize("rig", ["agent up"], indirect=True)
def test_with_no_hook_and_no_word_from_the_guest_no_byte_goes_and_no_zeros_stay(rig, load):
    hook = rig.paths.libvirt / "etc/hooks/qemu.d/memlego"
    working = hook.read_text()
    rig.run("g", "touch /etc/memlego-guestd.off; pkill -9 -x memlego-guestd")
    try:
        hook.write_text("#!/bin/sh\ncat >/dev/null\n")
        with images.snapshot(rig, "g"):
            rig.run("g", "rm /etc/memlego-guestd.off")
            load.do("resize 0")
            rig.until(lambda: rig.backed_mb("g") < STORED_MB)
    finally:
        hook.write_text(working)

    def is_charged():
        guest = rig.guest("g")
        return rig.backed_mb("g") <= guest["swap_mb"] + guest["window"]["excess_mb"] <= POOL_MB + 16

    rig.until(is_charged)
    assert rig.guest("g")["window"]["excess_mb"]
    assert load.do("verify").count == DATA_MB * 256
    rig.run("g", "rm /etc/memlego-guestd.off")
    check(rig, load)
