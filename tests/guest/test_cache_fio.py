# SPDX-License-Identifier: Apache-2.0
"""fio checks every byte on a cached disk, while the host takes the cache away at random."""

import os
import random
import subprocess
import time
from contextlib import contextmanager

import pytest

from memlego_plugin import tools
from memlego_plugin.sandbox import kernels
from tests import storage
from tests.guest.debug_kernel import DEBUG_KERNEL, OTHER_KERNELS, SANITIZERS_ARE_ON
from tests.guest.rig import running

pytestmark = pytest.mark.long

POOL_MB = 16
GUEST = f"g:ram_mb=512,min_mb=512,vcpus=2,cache_mb={POOL_MB}"
RUN_S = 25


@pytest.fixture(scope="module", params=[*kernels.SERIES, *OTHER_KERNELS, DEBUG_KERNEL])
def rig(request):
    programs = storage.programs("fio") / "disk.raw"
    guest = f"{GUEST},kernel={request.param}"
    with running(f"fio-{request.param}", 768, POOL_MB, guest) as rig:
        storage.plug(rig, "g", "vdc", programs)
        tools.run("mke2fs", "-q", "-t", "ext4", "-b", "4096", rig.paths.root / "blank", "128M")
        storage.plug(rig, "g", "vdd", rig.paths.root / "blank")
        rig.cli("domain", "set", "g", "--cache-disks=vdd")
        mount(rig)
        yield rig
        rig.check_logs("g")
        if request.param == kernels.DEBUG:
            rig.run("g", SANITIZERS_ARE_ON)


def mount(rig):
    storage.mount_programs(rig, "g", "vdc")
    disk = storage.device(rig, "g", "vdd")
    rig.run(
        "g",
        f"mount -o discard {disk} /mnt/data; mount --bind /mnt/data {storage.PROGRAMS}/mnt/data",
    )
    rig.until_guest("g", lambda guest: guest["cache"] and guest["cache"]["disks"] == 1)


@contextmanager
def verifying(rig, seconds):
    command = rig.command("g", ["sh", "-ec", storage.verifying(seconds)])
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def disturb(rig, dice):
    """It asks for chunks back, or wipes one as memlegofs would."""
    if dice.random() < 0.4:
        rig.resize_pool(dice.choice((2, 6, POOL_MB, POOL_MB)))
    else:
        # The last chunk is never asked for.
        with rig.window(rig.uuid("g")).open("r+b") as window:
            window.seek(-2 << 20, os.SEEK_END)
            window.write(bytes(2 << 20))
    time.sleep(dice.uniform(0, 1))


def check_file_system(rig):
    rig.check_logs("g")
    rig.run("g", f"umount {storage.PROGRAMS}/mnt/data /mnt/data")
    tools.run("e2fsck", "-fn", rig.paths.guests / "g/vdd.raw")


def test_no_byte_is_wrong_and_the_file_system_is_clean_after_a_power_loss(rig, request):
    dice = random.Random(0)
    # Under KASAN few blocks are read again before they are taken.
    hits = 25 if request.node.callspec.params["rig"] == kernels.DEBUG else 500
    rig.until_guest("g", lambda guest: guest["cache_mb"])
    while (guest := rig.guest("g"))["cache"]["hits"] <= hits or not guest["cache"]["lost_blocks"]:
        with verifying(rig, RUN_S) as process:
            while process.poll() is None:
                disturb(rig, dice)
            assert not process.returncode, process.stderr.read()
    print(guest["cache"], guest["totals"])
    assert guest["totals"]["cache_revoked_mb"]
    # The twelfth counts discards.
    assert int(
        rig.run("g", f"cat /sys/block/{storage.device(rig, 'g', 'vdd')[5:]}/stat").split()[11]
    )
    rig.check_logs("g")

    rig.resize_pool(POOL_MB)
    rig.run("g", "head -c 4M /dev/urandom >/mnt/data/kept; cd /mnt/data; md5sum kept >sums; sync")
    with verifying(rig, 600):
        rig.until_guest("g", lambda now: now["cache"]["hits"] > guest["cache"]["hits"] + hits, 300)
        rig.virsh("destroy", "g")
    rig.until_guest("g", lambda now: now["state"] == "stopped")
    rig.mend()
    mount(rig)
    rig.run("g", "cd /mnt/data; md5sum -c sums; rm -f direct buffered")
    with verifying(rig, 5) as process:
        assert not process.wait(), process.stderr.read()
    check_file_system(rig)
