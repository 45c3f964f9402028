# SPDX-License-Identifier: Apache-2.0
"""Every swapped byte comes back, on each kernel. The load checks all that it reads."""

import shutil
from contextlib import contextmanager

import pytest

from memlego_plugin.sandbox import kernels
from memlego_plugin.sandbox.load import Load
from tests.guest.debug_kernel import DEBUG_KERNEL, OTHER_KERNELS, SANITIZERS_ARE_ON
from tests.guest.rig import IDLE_CREDIT_MB, running
from tests.guest.swap_disk import CONFINE, failing_writes, holding_next_write, with_format_node

CEILING_MB = 128
FITS_MB = 230
"""Spills out of the guest's RAM, but not out of the pool."""
OVERFLOWS_MB = 340
PAGE_OUT = "cd /run/cgroup/load; echo 0 >memory.high; echo max >memory.high"


@pytest.fixture(scope="module", params=[*kernels.SERIES, *OTHER_KERNELS, DEBUG_KERNEL])
def host(request):
    is_debug = request.param == kernels.DEBUG
    # KASAN and lockdep keep the difference to themselves.
    ram_mb = 352 if is_debug else 256
    guest = f"g:ram_mb={ram_mb},min_mb={ram_mb},swap_mb={CEILING_MB},swap_disk_mb=512,vcpus=2"
    guest += f",kernel={request.param}"
    release = kernels.fetch(request.param, print).release
    with (
        with_format_node(),
        running(f"swap-{request.param}", ram_mb + 256, CEILING_MB, guest) as rig,
    ):
        yield rig
        rig.run("g", SANITIZERS_ARE_ON if is_debug else f"uname -r | grep -Fx {release}")


@pytest.fixture
def rig(host):
    host.mend()
    yield host
    host.check_logs("g")


@pytest.fixture
def load(rig):
    with Load(rig, "g") as load:
        yield load
        load.do("resize 0")


def counter(rig, name):
    return rig.until(lambda: rig.guest("g")["swap"])[name]


def verify(load, mb):
    assert load.do("verify").count == mb * 256


def swap_areas(rig):
    return [line.split()[0] for line in rig.run("g", "cat /proc/swaps").splitlines()[1:]]


@contextmanager
def full_pool(rig):
    rig.resize_pool(2)
    try:
        rig.until(lambda: rig.backed_mb("g") <= 2)
        yield
    finally:
        rig.resize_pool(CEILING_MB)


def test_the_daemon_is_small_and_locked_and_the_disk_is_held_exclusively(rig):
    lines = rig.run("g", "grep ^Vm /proc/$(pidof memlego-guestd)/status").splitlines()
    kb = {line.split(":")[0]: int(line.split()[1]) for line in lines}
    assert 0 < kb["VmRSS"] < 2048
    assert kb["VmLck"] >= kb["VmSize"] - 32  # all but the kernel's own vdso pages
    assert swap_areas(rig) == ["/dev/memlego-swap"]
    assert "busy" in rig.run("g", "! swapon /dev/vdb 2>&1")


def test_both_vcpus_are_up_for_the_races(rig):
    assert rig.run("g", "cat /sys/devices/system/cpu/online").strip() == "0-1"


def test_the_window_is_mapped_write_back(rig):
    start = rig.run("g", "grep memlego /proc/iomem").split("-")[0].strip()
    types = rig.run("g", "mount -t debugfs d /mnt; cat /mnt/x86/pat_memtype_list; umount /mnt")
    assert any(f"{start}-" in line and "write-back" in line for line in types.splitlines())


def test_the_share_grows_and_shrinks_with_use(rig, load):
    load.do(f"resize {FITS_MB}")
    rig.swap_until("g", load, 30)
    assert rig.backed_mb("g") >= 30
    verify(load, FITS_MB)
    load.do("resize 0")
    rig.until_guest(
        "g", lambda g: g["swap_mb"] <= g["swap"]["stored_mb"] + 2 * IDLE_CREDIT_MB <= 40
    )
    rig.until(lambda: rig.backed_mb("g") == rig.guest("g")["swap_mb"])


def test_chunks_left_full_of_holes_are_compacted_and_given_back(rig, load):
    load.do("resize 270")
    rig.swap_until("g", load, 70)
    freed = load.do("thin 85").count
    rig.until_guest("g", lambda g: g["swap_mb"] <= g["swap"]["stored_mb"] * 4 / 3 + 14 < 50)
    assert load.do("verify").count == 270 * 256 - freed


def test_near_the_ceiling_old_chunks_move_to_disk_while_two_loads_race_with_that(rig, load):
    demoted_mb = counter(rig, "demoted_mb")
    with Load(rig, "g") as other:
        for command in (f"resize {OVERFLOWS_MB // 2}", "touch 6", "verify"):
            other.begin(command)
            load.do(command)
            other.finish()
            assert rig.backed_mb("g") <= CEILING_MB
    assert counter(rig, "demoted_mb") > demoted_mb + 30


def test_with_no_room_in_the_pool_the_disk_is_written_and_read_in_large_pieces(rig, load):
    def pages_in_each(direction):
        after = requests()
        count, size = (
            after[key] - before[key] for key in (f"{direction}_req", f"{direction}_bytes")
        )
        return size / 4096 / count

    def requests():
        lines = rig.virsh("domblkstat", "g", "vdb").stdout.strip().splitlines()
        return {line.split()[1]: int(line.split()[2]) for line in lines}

    with full_pool(rig):
        before = requests()
        load.do(f"resize {FITS_MB + 20}")
        verify(load, FITS_MB + 20)
        assert pages_in_each("wr") > 4
        assert pages_in_each("rd") > 4
        # Pages that were read ahead are written again before they are asked for.
        load.do("touch 2")
        verify(load, FITS_MB + 20)


def test_pages_that_the_disk_refuses_stay_in_memory_until_it_takes_them(rig):
    with full_pool(rig), Load(rig, "g", CONFINE) as load:
        load.do("resize 1")
        with failing_writes(rig, "g"):
            rig.run("g", PAGE_OUT)
            rig.until(lambda: "its pages stay in memory" in rig.run("g", "dmesg"))
        # These push them out of the buffer.
        load.do("resize 32")
        verify(load, 32)


def test_a_slow_write_of_a_freed_page_does_not_land_on_what_is_written_there_next(rig):
    """Such as a hibernation image."""
    disk, area = "/dev/memlego-swap", "bs=1M count=8"
    is_waiting = "grep -q buffer_wait_for_write /proc/$(pidof dd)/stack"
    with full_pool(rig):
        rig.run("g", f"pkill -STOP -x memlego-guestd; swapoff {disk}; mkswap {disk} 8192")
        try:
            rig.run("g", f"swapon {disk}; dd if=/dev/urandom of=/run/image {area}")
            with holding_next_write(rig, "g"):
                with Load(rig, "g", CONFINE) as load:
                    load.do("resize 1")
                    rig.run("g", PAGE_OUT)
                    rig.until(lambda: int(rig.run("g", "cat /sys/block/vdb/inflight").split()[1]))
                    rig.run("g", f"swapoff {disk}")
                rig.run("g", f"dd if=/run/image of={disk} {area} oflag=direct >/dev/null 2>&1 &")
                rig.run("g", f"while pidof dd && ! {is_waiting}; do sleep 0.1; done")
            rig.run("g", "while pidof dd; do sleep 0.1; done")
            rig.run("g", f"dd if={disk} {area} iflag=direct | cmp - /run/image")
        finally:
            rig.run("g", f"rm -f /run/image; swapoff {disk} || true; mkswap {disk}; swapon {disk}")
            rig.run("g", "pkill -CONT -x memlego-guestd")


@pytest.mark.long
def test_huge_pages_are_split_between_the_window_and_the_disk(rig, load):
    def swapped_whole():
        return int(rig.run("g", "awk '$1 == \"thp_swpout\" { print $2 }' /proc/vmstat"))

    def swap_some_whole():
        # The tests before have left memory in pieces, and the kernel may find no huge page.
        load.do("resize 0")
        rig.run("g", "echo 3 >/proc/sys/vm/drop_caches; echo 1 >/proc/sys/vm/compact_memory")
        # With no agent to grant more, the credit runs out in the middle of one.
        with rig.stopped(int(rig.paths.agent_pid.read_text())):
            load.do("resize 260")
        return swapped_whole() > before

    before, written_mb = swapped_whole(), counter(rig, "written_through_mb")
    rig.run("g", "cd /sys/kernel/mm/transparent_hugepage; echo always | tee enabled defrag")
    try:
        rig.until(swap_some_whole)
        rig.until(lambda: counter(rig, "written_through_mb") > written_mb)
        verify(load, 260)
    finally:
        rig.run("g", "echo never >/sys/kernel/mm/transparent_hugepage/enabled")


@pytest.mark.long
def test_chunks_move_to_disk_when_the_host_asks(rig, load):
    load.do("resize 270")
    rig.swap_until("g", load, 70)
    load.begin("touch 4")
    rig.cli("domain", "set", "g", "--swap-mb", "16")
    rig.until(lambda: rig.backed_mb("g") <= 16)
    load.finish()
    verify(load, 270)
    rig.cli("domain", "set", "g", "--swap-mb", str(CEILING_MB))


def test_without_the_agent_the_disk_takes_the_rest_and_a_new_agent_takes_it_up(rig, load):
    def on_disk_mb():
        """A window that is near its limit already makes room for itself by demotion."""
        return counter(rig, "written_through_mb") + counter(rig, "demoted_mb")

    load.do(f"resize {FITS_MB}")
    before_mb = on_disk_mb()
    load.begin("touch 3")
    rig.kill(rig.paths.agent_pid)
    load.finish()
    load.do(f"resize {OVERFLOWS_MB}")
    load.begin("touch 5")
    rig.mend()
    load.finish()
    assert on_disk_mb() > before_mb + 30
    verify(load, OVERFLOWS_MB)


def test_a_lost_ledger_is_rebuilt(rig, load):
    load.do("resize 270")
    rig.swap_until("g", load, 70)
    rig.kill(rig.paths.agent_pid)
    shutil.rmtree(rig.paths.state / "ledger")
    rig.mend()
    assert rig.guest("g")["swap_mb"] >= 60
    verify(load, 270)


def test_the_daemon_can_be_killed_at_any_moment(rig, load):
    load.do("resize 270")
    rig.swap_until("g", load, 70)
    load.begin("resize 300")
    rig.run("g", "for i in $(seq 12); do pkill -9 memlego-guestd || true; sleep 0.4; done")
    load.finish()
    rig.run("g", "touch /etc/memlego-guestd.off; pkill -9 -f sbin/memlego-guest[d] || true")
    try:
        load.do(f"resize {OVERFLOWS_MB}")
        load.do("touch 2")
        rig.until_missing("g", "swap", "memlego-guestd is not running")
        assert rig.backed_mb("g") >= 60, "the host guessed that the data was dead"
    finally:
        rig.run("g", "rm /etc/memlego-guestd.off")
    rig.until_bricks("g", "balloon", "demand", "swap")
    verify(load, OVERFLOWS_MB)


def test_the_pool_goes_on_without_libvirtd(rig, load):
    rig.kill(rig.paths.libvirtd_pid)
    rig.until(lambda: rig.status()["host"]["libvirt"] == "down")
    load.do("resize 270")
    rig.swap_until("g", load, 70)
    rig.mend()
    verify(load, 270)


def test_swapoff_brings_it_all_back_and_frees_the_disk_and_the_chunks(rig, load):
    # The oldest pages end up on the disk and the later ones in the window.
    load.do(f"resize {OVERFLOWS_MB}")
    freed = load.do("thin 70").count
    rig.run("g", "swapoff /dev/memlego-swap")
    assert load.do("verify").count == OVERFLOWS_MB * 256 - freed
    rig.until_missing("g", "swap", "no swap disk")
    rig.until(lambda: rig.backed_mb("g") == 0)
    rig.run("g", "until rmmod memlego; do sleep 0.2; done; swapon /dev/vdb")
    rig.until_bricks("g", "balloon", "demand", "swap")


@pytest.mark.parametrize(
    ("sabotage", "repair", "reason"),
    [
        (
            "until rmmod memlego; do sleep 0.2; done; mv /lib/modules/*/memlego.ko /root",
            "mv /root/memlego.ko /lib/modules/$(uname -r)",
            "could not load memlego.ko",
        ),
        ("mkdir /dev/memlego-swap", "rmdir /dev/memlego-swap", "could not take over"),
    ],
    ids=["no module", "no device"],
)
def test_if_the_disk_cannot_be_taken_over_plain_swap_stays_on(rig, sabotage, repair, reason):
    rig.run("g", "swapoff /dev/memlego-swap; while [ -e /dev/memlego-swap ]; do sleep 0.1; done")
    rig.run("g", f"{sabotage}; until swapon /dev/vdb; do sleep 0.1; done")
    rig.until_missing("g", "swap", reason)
    rig.until(lambda: swap_areas(rig) == ["/dev/vdb"])
    rig.run("g", repair)
    rig.until_bricks("g", "balloon", "demand", "swap")


@pytest.mark.long
def test_a_window_that_is_taken_away_is_drained_first(rig, load):
    load.do("resize 270")
    rig.swap_until("g", load, 70)
    rig.run("g", "cd /sys/bus/pci/drivers/memlego; echo 0000:* >unbind")
    rig.until(lambda: rig.backed_mb("g") == 0)
    verify(load, 270)
    rig.until_missing("g", "swap", "did not find the window")
    load.do("resize 0")
    rig.run("g", "swapoff -a; until rmmod memlego; do sleep 0.2; done; swapon /dev/vdb")
