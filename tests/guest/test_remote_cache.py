# SPDX-License-Identifier: Apache-2.0
"""The remote cache. Each read checks its block, and the window holds only a part of the file."""

import json
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from memlego_plugin import tools
from memlego_plugin.sandbox import kernels
from memlego_plugin.sandbox.load import Load
from tests import lending, storage
from tests.guest.debug_kernel import DEBUG_KERNEL
from tests.guest.rig import running

CACHE_MB, FILE_MB = 2, 6
# The cache steps aside for a quicker disk, and on a busy machine a lender takes up to 8 ms.
IOPS = 60
BLOCKS = FILE_MB * 256


@pytest.fixture(scope="module", params=[kernels.SERIES[-1], DEBUG_KERNEL])
def rig(request):
    keys = f"ram_mb=384,min_mb=384,vcpus=2,cache_mb={CACHE_MB},cache_disks=all"
    with running("remote-cache", 512, CACHE_MB, f"g:{keys},kernel={request.param}") as rig:
        rig.lender = lending.Lender(rig, 64, borrow_ratio=16)
        rig.virsh("blkdeviotune", "g", "vda", f"--read-iops-sec={IOPS}", "--live")
        yield rig
        rig.check_logs("g")
        assert "Traceback" not in (rig.paths.logs / "lender.log").read_text()


@pytest.fixture(scope="module")
def load(rig):
    with Load(rig, "g") as load:
        load.do(f"file-resize {FILE_MB}")
        yield load


def remote(rig):
    return rig.guest("g")["remote_cache"] or {}


def reads_until(rig, load, condition):
    rig.until(lambda: load.do("file-direct 100") and condition(remote(rig)), 180)


def rises(rig, load, figure, by=1):
    before = remote(rig).get(figure, 0)
    reads_until(rig, load, lambda now: now.get(figure, 0) >= before + by)


def warm(rig, load):
    reads_until(rig, load, lambda now: now.get("stored_mb", 0) >= FILE_MB // 2)
    rises(rig, load, "hits", 200)


def test_reads_come_from_a_lender_that_holds_only_ciphertext(rig, load):
    warm(rig, load)
    assert remote(rig)["lender"] == lending.NAME
    assert f"MiB on {lending.NAME}" in " ".join(rig.cli("status").stdout.split())
    assert json.loads(rig.run("g", "memlego-guest status --json"))["remote_cache_hits"]
    # All but the first word of each of the file's blocks is zeros.
    items = rig.lender.items()
    assert len(items) >= BLOCKS // 3
    assert not any(bytes(16) in item for item in items.values())


def test_a_lender_that_gives_old_blocks_for_new_ones_causes_misses(rig, load):
    warm(rig, load)
    old = rig.lender.items()

    def is_caught():
        with rig.lender.client() as client:
            client.set_many(old)
        return load.do("file-direct 100") and remote(rig)["lost"] >= lost + 20

    lost = remote(rig)["lost"]
    load.do("file-rewrite")
    rig.until(is_caught)


@pytest.mark.long
def test_reads_go_on_while_the_relay_is_frozen(rig, load):
    warm(rig, load)
    with rig.stopped(rig.lender.relay):
        rises(rig, load, "timeouts")
        load.do("file-rewrite")
        load.do("file-direct 100")
    rises(rig, load, "hits", 200)


@pytest.mark.long
def test_a_lender_that_forges_a_block_is_left(rig, load):
    warm(rig, load)
    with rig.lender.client() as client:
        client.set_many({key: bytes(len(item)) for key, item in rig.lender.items().items()})
    reads_until(rig, load, lambda now: "forged" in (now["missing_because"] or ""))
    rig.lender.restart()


@pytest.mark.long
def test_a_lender_that_is_frozen_or_killed_is_left_and_found_again(rig, load):
    warm(rig, load)
    with rig.stopped(rig.lender.server):
        reads_until(rig, load, lambda now: "the lender failed" in (now["missing_because"] or ""))
    rig.lender.kill_server()
    warm(rig, load)
    rig.lender.kill_server()
    reads_until(rig, load, lambda now: not now["lender"])
    warm(rig, load)


@pytest.mark.long
def test_it_comes_back_after_the_agent_the_daemon_and_a_save(rig, load):
    def restarts():
        reads_until(rig, load, lambda now: now.get("stored_mb", 0) < FILE_MB // 2)
        warm(rig, load)

    warm(rig, load)
    rig.run("g", "pkill -9 -x memlego-guestd")
    restarts()
    rig.restart_agent()
    restarts()
    rig.virsh("managedsave", "g")
    rig.virsh("start", "g")
    restarts()


@pytest.mark.long
@pytest.mark.parametrize("target", ["vdd", "sda"])
def test_fio_finds_no_wrong_byte_while_the_relay_stops_and_goes(rig, target):
    if target == "sda":
        rig.run("g", "modprobe -a virtio_scsi sd_mod; umount /mnt/programs/mnt/data /mnt/data")
        controller = "<controller type='scsi' model='virtio-scsi'/>"
        rig.virsh("attach-device", "g", "/dev/stdin", input=controller)
    else:
        storage.plug(rig, "g", "vdc", storage.programs("fio") / "disk.raw")
        storage.mount_programs(rig, "g", "vdc")
    tools.run("mke2fs", "-qF", "-t", "ext4", "-b", "4096", rig.paths.root / "blank", "64M")
    storage.plug(rig, "g", target, rig.paths.root / "blank")
    disk = storage.device(rig, "g", target)
    rig.run("g", f"mount -o discard {disk} /mnt/data")
    rig.run("g", f"mount --bind /mnt/data {storage.PROGRAMS}/mnt/data")
    rig.virsh("blkdeviotune", "g", target, f"--read-iops-sec={IOPS}", "--live")
    rig.until(lambda: remote(rig).get("lender"))
    before = remote(rig)
    with ThreadPoolExecutor(1) as thread:
        fio = thread.submit(rig.run, "g", storage.verifying(40), 600)
        while not fio.done():
            with rig.stopped(rig.lender.relay):
                wait([fio], 0.4)
            wait([fio], 4)
        fio.result()
    assert remote(rig)["hits"] > before["hits"] + 200
    assert remote(rig)["timeouts"] > before["timeouts"]


@pytest.mark.long
def test_it_steps_aside_for_a_quicker_disk_and_comes_back(rig, load):
    rig.lender.delay(60)
    rises(rig, load, "bypassed", 500)
    before = remote(rig)
    rises(rig, load, "bypassed", 500)
    assert remote(rig)["hits"] < before["hits"] + 50
    rig.lender.delay(0)
    warm(rig, load)


@pytest.mark.long
def test_a_drain_takes_the_port_away_and_the_memory_back(rig, load):
    rig.cli("drain")
    assert "org.memlego.remote" not in rig.virsh("dumpxml", "g").stdout
    load.do("file-direct 100")
    server = rig.lender.server
    rig.lender.agent.call("drain")
    rig.until(lambda: not rig.namespace.has(server))
    assert rig.lender.agent.call("status")["host"]["lent_mb"] == 0
