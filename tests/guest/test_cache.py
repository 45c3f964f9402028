# SPDX-License-Identifier: Apache-2.0
"""The cache brick, on a root disk that is in use and on disks that come and go."""

import json
import os

import pytest

from memlego_plugin.errors import MemLegoError
from memlego_plugin.sandbox.load import Load
from tests import storage
from tests.guest.rig import running

POOL_MB, CACHE_MB, FILE_MB = 48, 32, 8
BLOCKS = FILE_MB * 256
GUEST = f"g:ram_mb=192,min_mb=192,swap_mb=64,swap_disk_mb=256,cache_mb={CACHE_MB},cache_disks=vda"


@pytest.fixture(scope="module")
def rig():
    with running("cache", 512, POOL_MB, GUEST) as rig:
        yield rig
        rig.check_logs("g")


@pytest.fixture(scope="module")
def load(rig):
    with Load(rig, "g") as load:
        load.do(f"file-resize {FILE_MB}")
        yield load


def disk_reads(rig):
    return int(rig.virsh("domblkstat", "g", "vda").stdout.split()[2])


def missed(rig, load, reads=2000):
    """By QEMU's count, and not the guest's."""
    before = disk_reads(rig)
    load.do(f"file-direct {reads}")
    return (disk_reads(rig) - before) / reads


def warm(rig, load):
    rig.until(lambda: missed(rig, load, 2 * BLOCKS) < 0.02)


def told(rig):
    return json.loads(rig.run("g", "memlego-guest status --json"))


def test_reads_stay_off_the_disk_and_never_give_what_was_overwritten(rig, load):
    warm(rig, load)
    load.do(f"file-resize {FILE_MB}")
    assert missed(rig, load, 200) > 0.8
    warm(rig, load)
    rig.until_guest("g", lambda guest: guest["cache"]["hits"] > BLOCKS)
    assert "g caches in" in rig.cli("top").stdout
    rig.until_guest("g", lambda guest: rig.backed_mb("g") == guest["swap_mb"] + guest["cache_mb"])


def test_a_stream_goes_past_and_one_reading_of_much_else_displaces_nothing(rig, load):
    before = rig.guest("g")["cache"]
    rig.run("g", "dd if=/dev/vda of=/dev/null bs=32k count=1000 skip=20000 iflag=direct")
    rig.until_guest("g", lambda guest: guest["cache"]["bypassed"] > before["bypassed"] + 900)
    assert rig.guest("g")["cache"]["stored_mb"] <= before["stored_mb"] + 2
    with Load(rig, "g") as other:
        other.do(f"file-resize {8 * CACHE_MB}")
        rig.until(
            lambda: (
                other.do("file-direct 3000")
                and rig.guest("g")["cache"]["stored_mb"] >= CACHE_MB - 1
            )
        )
        other.do("file-direct 4000")
    assert missed(rig, load) < 0.05


def test_blocks_that_vanish_unannounced_are_misses(rig, load):
    """As on memlegofs. Here the chunks stay, and only their bytes go."""
    with rig.window(rig.uuid("g")).open("r+b") as window:
        window.seek(-CACHE_MB << 20, os.SEEK_END)
        window.write(bytes(CACHE_MB << 20))
    warm(rig, load)
    rig.until_guest("g", lambda guest: guest["cache"]["lost_blocks"] > BLOCKS / 4)


@pytest.mark.long
def test_it_outlives_the_agent_and_the_daemon_and_is_dropped_for_a_save(rig, load):
    warm(rig, load)
    rig.run("g", "pkill -9 -x memlego-guestd")
    rig.restart_agent()
    assert missed(rig, load) < 0.05
    with rig.agent.holding("freeze", name="g"):
        assert (rig.guest("g")["cache_mb"], told(rig)["cached_disks"]) == (0, ["vda"])
        assert missed(rig, load, 200) > 0.9
    warm(rig, load)


@pytest.mark.long
def test_swap_wins(rig, load):
    with Load(rig, "g") as hoard:
        hoard.do("resize 200")
        rig.until(lambda: hoard.do("touch 1") and not rig.guest("g")["cache_mb"])
        assert rig.guest("g")["totals"]["cache_revoked_mb"] >= FILE_MB
        assert hoard.do("verify").count == 200 * 256
    warm(rig, load)


@pytest.mark.parametrize("target", ["vdd", "sda"])
@pytest.mark.long
def test_a_tenant_names_a_disk_but_never_a_shared_one_and_it_can_be_unplugged(rig, target):
    if target == "sda":
        rig.run("g", "modprobe -a virtio_scsi sd_mod")
        controller = "<controller type='scsi' model='virtio-scsi'/>"
        rig.virsh("attach-device", "g", "/dev/stdin", input=controller)
    storage.plug(rig, "g", target, 16, serial=f"own-{target}")
    disk = storage.device(rig, "g", f"own-{target}")
    assert "is cached" in rig.run("g", f"memlego-guest cache add {disk}")
    script = f"""
        for word in old new; do
            yes $word | dd of={disk} bs=4k count=4 iflag=fullblock oflag=direct
            for pass in 1 2 3 4; do dd if={disk} bs=4k count=1 iflag=direct | head -1; done
        done"""
    hits = told(rig)["cache_hits"]
    assert rig.run("g", script).split() == ["old"] * 4 + ["new"] * 4
    rig.until(lambda: told(rig)["cache_hits"] > hits)
    rig.virsh("detach-disk", "g", target, "--persistent")
    rig.until(lambda: told(rig)["cached_disks"] == ["vda"])

    storage.plug(rig, "g", target, 16, "shareable", serial=f"shared-{target}")
    disk = storage.device(rig, "g", f"shared-{target}")
    with pytest.raises(MemLegoError, match="a shared disk is never cached"):
        rig.run("g", f"memlego-guest cache add {disk}")
    assert told(rig)["cached_disks"] == ["vda"]


def test_without_its_spec_the_guest_gives_all_back_and_reads_on(rig, load):
    assert "g has plain RAM and disk" in rig.cli("drain").stdout
    assert missed(rig, load, 200) > 0.9
    rig.until(lambda: told(rig)["cached_disks"] == [])
