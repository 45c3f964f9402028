# SPDX-License-Identifier: Apache-2.0
"""Each brick in a guest of 128 GiB with a window of 32 GiB, of which it touches very little."""

import re

import pytest
from lxml import etree
from lxml.builder import E

from memlego_plugin import tools
from memlego_plugin.host import procfs
from memlego_plugin.sandbox import layout
from memlego_plugin.sandbox.load import Load
from tests.guest.rig import running

pytestmark = [pytest.mark.long, pytest.mark.timeout(1500)]

RAM_MB, HALF_WINDOW_MB, BURST_MB, POOL_MB = 128 << 10, 16 << 10, 384, 512
HOST_MB = 2 * RAM_MB
SMALL = "ram_mb=192,min_mb=192,pipe=true,trust_group=t,kernel=6.12"
_OVMF = "/usr/share/OVMF/OVMF_{}_4M.fd"
_IN_SMALL_GROUP = """
mount -t cgroup2 cgroup /sys/fs/cgroup; cd /sys/fs/cgroup
echo +memory >cgroup.subtree_control; mkdir small
echo 32M >small/memory.max; echo $$ >small/cgroup.procs
"""


def pretend_a_large_host(rig):
    rig.run(None, f"sed '1s/[0-9][0-9]*/{HOST_MB << 10}/' /proc/meminfo >/run/meminfo")
    rig.run(None, "mount --bind /run/meminfo /proc/meminfo")
    config = rig.paths.config
    config.write_text(re.sub("budget_mb .*", f"budget_mb = {HOST_MB}", config.read_text()))
    rig.restart_agent()


def enlarge(rig, firmware):
    rig.virsh("destroy", "g")
    rig.cli("domain", "unset", "g", inside=True)
    root = etree.fromstring(rig.virsh("dumpxml", "g").stdout)
    for tag in ("memory", "currentMemory"):
        root.find(tag).text = str(RAM_MB << 10)
    # The host would refuse that much private memory, touched or not.
    root.append(E.memoryBacking(E.source(type="memfd"), E.access(mode="shared")))
    root.find("os/cmdline").text += " init_on_alloc=0"
    if firmware == "uefi":
        root.find("os").append(E.loader(_OVMF.format("CODE"), readonly="yes", type="pflash"))
        variables = str(layout.GUESTS_INSIDE / "g/nvram")
        root.find("os").append(E.nvram(variables, template=_OVMF.format("VARS")))
    rig.virsh("define", "/dev/stdin", input=etree.tostring(root).decode())
    tools.run("truncate", f"--size={HALF_WINDOW_MB + 1}M", rig.paths.guests / "g/swap.raw")
    tools.run("mkswap", rig.paths.guests / "g/swap.raw")
    keys = {"min_mb": RAM_MB // 2, "burst_mb": BURST_MB, "pipe": "true", "trust_group": "t"}
    keys |= {"swap_mb": HALF_WINDOW_MB, "cache_mb": HALF_WINDOW_MB, "cache_disks": "vda"}
    options = (f"--{key.replace('_', '-')}={value}" for key, value in keys.items())
    rig.cli("domain", "set", "g", *options, inside=True)
    rig.virsh("start", "g")


@pytest.fixture(scope="module", params=[("bios", "pc"), ("uefi", "q35")], ids="-".join)
def rig(request):
    firmware, machine = request.param
    guests = f"g:{SMALL},swap_disk_mb=8,machine={machine}", f"peer:{SMALL}"
    with (
        pytest.MonkeyPatch.context() as patch,
        running(f"large-{firmware}", 1200, POOL_MB, *guests) as rig,
    ):
        patch.setattr(procfs, "ram_mb", lambda: HOST_MB)
        pretend_a_large_host(rig)
        enlarge(rig, firmware)
        bricks = ["balloon", "demand", "burst", "swap", "cache", "pipe"]
        rig.until_guest("g", lambda guest: guest["bricks"] == bricks, 600)
        assert rig.run("g", "ls /sys/firmware").count("efi") == (firmware == "uefi")
        yield rig
        rig.check_logs("g")


def test_it_has_its_ram_and_its_window(rig):
    assert rig.meminfo_mb("g", "MemTotal") > 0.97 * RAM_MB
    assert rig.window(rig.uuid("g")).stat().st_size == 2 * HALF_WINDOW_MB << 20


def test_it_swaps_to_the_start_of_the_window_and_caches_at_its_end(rig):
    with Load(rig, "g", _IN_SMALL_GROUP) as load:
        load.do("resize 96")
        rig.swap_until("g", load, 40)
        assert load.do("verify").count == 96 * 256
    with Load(rig, "g") as load:
        load.do("file-resize 4")
        rig.until(lambda: load.do("file-direct 2000") and rig.guest("g")["cache"]["hits"] > 1000)


def test_its_traffic_takes_the_pipe(rig):
    def piped_bytes():
        return min(member["rx_bytes"] for member in rig.status()["groups"][0]["members"])

    rig.until(lambda: rig.run("g", "ping -c 1 -s 8000 peer") and piped_bytes() > 8000)


def test_its_balloon_moves(rig):
    def inflated_mb():
        script = "awk '/^balloon_in/ { n += $2 } /^balloon_de/ { n -= $2 } END { print n }'"
        return int(rig.run("g", f"{script} /proc/vmstat")) // 256

    with rig.stopped(int(rig.paths.agent_pid.read_text())):
        rig.virsh("setmem", "g", str(RAM_MB - 64 << 10))
        rig.until(lambda: inflated_mb() == 64)
    rig.until(lambda: inflated_mb() == 0)


def test_it_gets_burst_in_small_blocks_and_gives_it_back(rig):
    assert int(rig.run("g", "cat /sys/devices/system/memory/block_size_bytes"), 16) == 128 << 20
    total_mb = rig.meminfo_mb("g", "MemTotal")
    # Huge pages are taken without being touched.
    rig.run("g", f"echo {int(0.94 * total_mb) // 2} >/proc/sys/vm/nr_hugepages", 900)
    rig.until(lambda: rig.meminfo_mb("g", "MemTotal") == total_mb + BURST_MB)
    rig.run("g", "echo 0 >/proc/sys/vm/nr_hugepages", 900)
    rig.until_guest("g", lambda guest: guest["burst_mb"] <= 32, 300)
