# SPDX-License-Identifier: Apache-2.0
"""A guest with data in the pool hibernates, fails to, and suspends to RAM."""

from contextlib import contextmanager

import pytest

from memlego_plugin.sandbox import kernels
from tests.guest import members
from tests.guest.detached import Detached, DetachedLoad
from tests.guest.hibernation import RefusedError, hibernate, suspend_to_ram
from tests.guest.members import Shm, address, member, nic_bytes
from tests.guest.rig import running
from tests.guest.swap_disk import CONFINE, failing_writes, with_format_node

LOAD_MB, STORED_MB, FILE_MB = 40, 12, 2
SEGMENT = 1 << 20
BRICKS = {"balloon", "demand", "swap", "cache", "pipe"}
# MEMLEGO_SWAP_OFFER and MEMLEGO_CACHE_RESIZE, then the chunks that MEMLEGO_GET_STATE lists.
TAKE_GRANTS = """perl -e '
open my $control, "+<", "/dev/memlego" or die $!;
ioctl $control, 0x5008d703, my $offer = pack "LLa4096", 4, 0, "\\x0f" or die $!;
ioctl $control, 0x4008d706, my $size = pack "LL", 2, 2 or die $!;
ioctl $control, 0x9020d700, my $state = "\\0" x 4128 or die $!;
print unpack "%32b*", substr $state, 32, 4096'
"""
SETUPS = [
    pytest.param((kernels.SERIES[0], "pc"), id=kernels.SERIES[0]),
    pytest.param((kernels.SERIES[-1], "q35"), id=kernels.SERIES[-1], marks=pytest.mark.long),
]


@pytest.fixture(scope="module", params=SETUPS)
def host(request, tmp_path_factory):
    """a has every brick but burst, and b is its peer, with burst."""
    kernel, machine = request.param
    programs = members.build_programs(tmp_path_factory.mktemp("hibernation"))
    both = f"ram_mb=256,min_mb=192,swap_disk_mb=384,pipe=true,trust_group=g,kernel={kernel}"
    a = f"a:{both},swap_mb=48,cache_mb=16,cache_disks=vda,machine={machine}"
    b = f"b:{both},swap_mb=16,burst_mb=128"
    with (
        with_format_node(),
        running(f"hibernation-{kernel}", 1100, 128, a, b) as rig,
    ):
        for name in "ab":
            members.install_programs(rig, name, programs)
        rig.run("b", "memlego-net serve")
        yield rig


@pytest.fixture(scope="module")
def load(host):
    load = DetachedLoad(host, "a", CONFINE)
    load.do(f"file-resize {FILE_MB}")
    load.do(f"resize {LOAD_MB}")
    use_every_brick(host, load)
    return load


@pytest.fixture
def rig(host, load):
    """Each brick works before the test and after it, and no byte has changed."""
    yield host
    assert load.do("verify").count == LOAD_MB * 256
    use_every_brick(host, load)
    host.check_logs("a", "b")
    assert " is ignored for " not in (host.paths.logs / "agent.log").read_text()


def use_every_brick(rig, load):
    rig.until_guest("a", lambda guest: set(guest["bricks"]) == BRICKS)
    rig.swap_until("a", load, STORED_MB)
    hits = rig.guest("a")["cache"]["hits"]
    rig.until(lambda: load.do("file-direct 600") and rig.guest("a")["cache"]["hits"] > hits)
    assert rig.guest("a")["cache"]["lost_blocks"] == 0
    until_piped(rig)


def until_piped(rig):
    rig.until(lambda: member(rig, "a").get("peers") and member(rig, "b").get("peers"))
    assert nic_bytes(rig, "a", f"memlego-net check {address('b')} 500000 0.1") < 20_000


@contextmanager
def shared_segment(rig):
    """Yields a's owner and b's. It is full of sevens."""
    with Detached(rig, "a", "shm_tool /run/said") as ours, Shm(rig, "b") as theirs:
        assert theirs("malloc", SEGMENT, "kept") == int(ours.ask("malloc kept 0"))
        theirs("fill", 7)
        yield ours, theirs


def assert_shared(ours, theirs):
    theirs("fill", 8)
    assert (ours.ask("count - 8"), ours.ask("owners - 0")) == (str(SEGMENT), "2")


def assert_cut_off(rig, ours, theirs):
    rig.until(lambda: theirs("owners") == 1)
    theirs("fill", 8)
    assert (ours.ask("count - 7"), ours.ask("size - 0")) == (str(SEGMENT), "ENOTCONN")
    rig.until(lambda: ours.ask("malloc kept 0") == str(SEGMENT))
    assert ours.ask("count - 8") == str(SEGMENT)


def test_it_resumes_in_a_new_qemu_with_all_its_data_and_bricks(rig):
    with shared_segment(rig) as (ours, theirs):
        hibernate(rig, "a")
        rig.mend()
        assert_cut_off(rig, ours, theirs)


def test_a_hibernation_that_fails_late_cuts_nothing_off_and_leaves_old_grants_void(rig):
    with shared_segment(rig) as (ours, theirs):
        # No swap area begins there, which the kernel finds out once it has made the image.
        rig.run("a", "pkill -STOP -x memlego-guestd; echo 1 >/sys/power/resume_offset")
        with pytest.raises(RefusedError, match="Cannot find swap device"):
            hibernate(rig, "a")
        assert rig.run("a", TAKE_GRANTS) == "0"
        rig.run("a", "pkill -CONT -x memlego-guestd; echo 0 >/sys/power/resume_offset")
        assert_shared(ours, theirs)


def test_it_is_refused_if_the_swap_disk_does_not_take_the_pools_pages(rig):
    with failing_writes(rig, "a"), pytest.raises(RefusedError, match="cannot hibernate"):
        hibernate(rig, "a")


def test_suspend_to_ram_keeps_the_pool_and_the_segments(rig):
    with shared_segment(rig) as (ours, theirs):
        suspend_to_ram(rig, "a")
        assert rig.backed_mb("a") >= STORED_MB
        rig.virsh("dompmwakeup", "a")
        assert_shared(ours, theirs)


def test_linux_refuses_it_to_a_guest_with_burst_which_runs_on(host):
    until_piped(host)
    with shared_segment(host) as (ours, theirs):
        with pytest.raises(RefusedError, match=r"virtio_mem.*not supported"):
            hibernate(host, "b")
        assert_shared(ours, theirs)
    until_piped(host)
    host.check_logs("b")


@pytest.mark.long
def test_a_guest_whose_burst_is_plugged_in_loses_nothing_by_that_refusal(host):
    with DetachedLoad(host, "b") as load:
        load.do("resize 240")
        host.until(lambda: load.do("touch 1") and host.guest("b")["burst_mb"])
        with pytest.raises(RefusedError, match=r"virtio_mem.*not supported"):
            hibernate(host, "b")
        assert load.do("verify").count == 240 * 256
    host.check_logs("b")


def test_the_resume_device_follows_the_swap_area(host):
    def until_it_is(disk):
        host.until(
            lambda: (
                len(set(host.run("b", f"cat /sys/power/resume /sys/block/{disk}/dev").split())) == 1
            )
        )

    until_it_is("memlego-swap")
    # From this, initramfs-tools learns where to resume from.
    uuids = host.run("b", "blkid -s UUID -o value /dev/memlego-swap /dev/vdb").split()
    assert uuids[0] == uuids[1]
    host.run("b", "echo /dev/vdb >/sys/power/resume")
    until_it_is("memlego-swap")
    host.run("b", "swapoff /dev/memlego-swap; while [ -e /dev/memlego-swap ]; do sleep 0.1; done")
    until_it_is("vdb")
    host.run("b", "swapon /dev/vdb")
    until_it_is("memlego-swap")


@pytest.mark.long
def test_it_resumes_in_the_same_qemu_and_takes_the_same_region_up_again(rig, load):
    qemu = rig.qemu("a")
    # In that mode, Linux 6.1 finds any swap area busy, even a plain one.
    has_test_resume = not rig.run("a", "uname -r").startswith("6.1.")
    for mode in ["reboot", *["test_resume"] * has_test_resume]:
        use_every_brick(rig, load)
        with shared_segment(rig) as (ours, theirs):
            script = f"echo {mode} >disk; echo disk >state; echo platform >disk"
            rig.run("a", f"cd /sys/power; {script}", timeout_s=180)
            assert_cut_off(rig, ours, theirs)
    assert rig.qemu("a") == qemu


@pytest.mark.long
def test_a_window_that_was_resized_meanwhile_is_left_alone(host, load):
    hibernate(host, "a")
    host.cli("domain", "set", "a", "--swap-mb=100")
    host.virsh("start", "a")
    host.until_missing("a", "swap", "window")
    assert "the window has changed" in host.run("a", "dmesg")
    load.do("touch 1")
    assert load.do("verify").count == LOAD_MB * 256
    host.check_logs("a")
