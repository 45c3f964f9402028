# SPDX-License-Identifier: Apache-2.0
"""On each kernel: what the cache's place in another driver's queue must outlive, and what loads."""

import json
import re
import subprocess

import pytest

from memlego_plugin.sandbox import kernels
from memlego_plugin.spec.model import BRICKS
from tests import storage
from tests.guest.debug_kernel import DEBUG_KERNEL, OTHER_KERNELS
from tests.guest.rig import running

pytestmark = pytest.mark.long

KEYS = "swap_mb=16,swap_disk_mb=32,cache_mb=8,cache_disks=all,pipe=on,trust_group=t"
# Each block is read often enough to be stored and to be hit, before it is written again.
CHURN = """
n=0
while :; do
    n=$((n + 1))
    yes $n | head -c 16384 >/run/piece
    dd if=/run/piece of={disk} bs=4k conv=nocreat oflag=direct 2>/dev/null || exit 0
    for pass in 1 2 3; do
        dd if={disk} of=/run/read bs=4k count=4 iflag=direct 2>/dev/null || exit 0
        cmp /run/piece /run/read
    done
done
"""


@pytest.fixture(scope="module", params=[*kernels.SERIES, *OTHER_KERNELS, DEBUG_KERNEL])
def rig(request):
    guest = f"g:ram_mb=384,min_mb=384,vcpus=2,{KEYS},kernel={request.param}"
    # Its driver refuses the virtio-mem of QEMU 8.1 and later.
    guest += ",burst_mb=128" * (request.param != "5.10")
    with running(f"kernel-{request.param}", 768, 64, guest) as rig:
        rig.kernel = request.param
        yield rig


def told(rig):
    return json.loads(rig.run("g", "memlego-guest status --json"))


def test_every_brick_loads_that_the_kernel_can_have_and_both_sides_say_why_not(rig):
    has_pipes = rig.kernel != "5.10"
    lacking = () if has_pipes else ("burst", "pipe")
    rig.until_bricks("g", *(brick for brick in BRICKS if brick not in lacking))
    for said in (rig.guest("g"), told(rig)):
        assert has_pipes or "CONFIG_NETFILTER_EGRESS" in said["missing_bricks"]["pipe"]


@pytest.mark.parametrize("target", ["vdd", "sda"])
def test_a_busy_cached_disk_changes_its_scheduler_loses_the_module_and_is_unplugged(rig, target):
    def hits_go_on():
        before = told(rig)["cache_hits"]
        rig.until(lambda: name in (now := told(rig))["cached_disks"] and now["cache_hits"] > before)
        assert churn.poll() is None, churn.stderr.read()

    if target == "sda":
        rig.run("g", "modprobe -a virtio_scsi sd_mod")
        controller = "<controller type='scsi' model='virtio-scsi'/>"
        rig.virsh("attach-device", "g", "/dev/stdin", input=controller)
    if rig.kernel != kernels.DEBUG:
        rig.run("g", "modprobe -a kyber-iosched mq-deadline")
    rig.cli("domain", "set", "g", f"--cache-disks={target}")
    storage.plug(rig, "g", target, 16)
    # So that the cache does not step aside.
    rig.virsh("blkdeviotune", "g", target, "--total-iops-sec=50", "--live")
    disk = storage.device(rig, "g", target)
    name, command = disk[5:], rig.command("g", ["sh", "-ec", CHURN.format(disk=disk)])
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as churn:
        try:
            schedulers = re.findall(
                r"[\w-]+", rig.run("g", f"cat /sys/block/{name}/queue/scheduler")
            )
            assert len(schedulers) > 1 or rig.kernel == kernels.DEBUG
            for scheduler in 2 * schedulers:
                rig.run("g", f"echo {scheduler} >/sys/block/{name}/queue/scheduler")
                hits_go_on()
            rig.run("g", "swapoff -a; until rmmod memlego; do sleep 0.1; done; swapon /dev/vdb")
            rig.until(lambda: told(rig)["cached_disks"] == [name])
            hits_go_on()
            rig.virsh("detach-disk", "g", target, "--persistent")
            assert not churn.wait(120), churn.stderr.read()
        finally:
            churn.kill()
    rig.until(lambda: told(rig)["cached_disks"] == [])
    rig.check_logs("g")
