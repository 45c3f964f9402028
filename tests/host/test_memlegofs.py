# SPDX-License-Identifier: Apache-2.0
"""What only the host module promises."""

import ctypes
import errno
import mmap
import os
import subprocess
from pathlib import Path

import pytest

from memlego_plugin import linux, tools
from memlego_plugin.chunks import CHUNK_BYTES
from memlego_plugin.pool.ledger import Entry, Ledger
from memlego_plugin.pool.pool import Pool
from memlego_plugin.pool.reserve import FILE_SYSTEM, Reserve, ReservedWindow
from tests.emulated_host import SCRATCH
from tests.host.windows import PAGE, QEMU, WINDOW_MB, ZEROS, free_mb, mapped, start

RESERVE_CHUNKS = 8


@pytest.fixture
def reserve(home):
    reserve = Reserve(home / "reserve")
    reserve.step_towards(RESERVE_CHUNKS)
    return reserve


def window_on(reserve, name, size_mb=WINDOW_MB):
    window = ReservedWindow(reserve, name, reserve.mount.with_name(name))
    window.create(size_mb, QEMU)
    return window


def fails(code, action, *arguments):
    with pytest.raises(OSError, match=f"Errno {code}]"):
        action(*arguments)


def address(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def test_a_mount_takes_its_memory_at_once_or_is_refused(home):
    before_mb = free_mb()
    linux.mount("x", home, FILE_SYSTEM, 0, "size=128M")
    assert 120 < before_mb - free_mb() < 136
    for options, code in (("size=1t", errno.ENOMEM), ("size=3m", 22), ("size=lots", 22)):
        fails(code, linux.mount, "", home, "", linux.MS_REMOUNT, options)
    assert f"{home} {FILE_SYSTEM} rw,relatime,size=128m" in Path("/proc/mounts").read_text()
    fails(errno.EINVAL, linux.mount, "x", home, FILE_SYSTEM, 0)


def test_a_grant_is_whole_or_nothing_and_statfs_tells(reserve):
    with window_on(reserve, "a").path.open("r+b") as file:
        os.posix_fallocate(file.fileno(), 0, 5 * CHUNK_BYTES)
        fails(errno.ENOSPC, os.posix_fallocate, file.fileno(), 4 * CHUNK_BYTES, 5 * CHUNK_BYTES)
        fails(errno.EFBIG, os.posix_fallocate, file.fileno(), WINDOW_MB << 20, CHUNK_BYTES)
        fails(errno.EINVAL, linux.punch_hole, file.fileno(), PAGE, CHUNK_BYTES)
        fails(errno.ENOSPC, os.pwrite, file.fileno(), b"x", 5 * CHUNK_BYTES)
        fails(errno.EBUSY, linux.mount, "", reserve.mount, "", linux.MS_REMOUNT, "size=8m")
        assert reserve.counts() == (RESERVE_CHUNKS, 5)
        file.truncate(2 * CHUNK_BYTES)
        assert reserve.counts() == (RESERVE_CHUNKS, 2)


def test_reading_takes_no_memory_and_writing_takes_a_chunk_from_outside_the_reserve(reserve):
    window, before_mb = window_on(reserve, "a", 256), free_mb()
    with mapped(window) as memory, mapped(window) as again:
        assert not any(memory[::PAGE])
        assert before_mb - free_mb() < 8
        assert (window.stray_pages(), window.backed()) == (len(memory) // PAGE, 0)
        again[: 64 * CHUNK_BYTES : CHUNK_BYTES] = b"x" * 64
        assert memory[::CHUNK_BYTES] == b"x" * 64 + bytes(64)
        assert not any(memory[PAGE::CHUNK_BYTES])
        assert (window.backed(), reserve.counts()) == (2**64 - 1, (RESERVE_CHUNKS, 0))
        window.punch_all_but(0)
        assert before_mb - free_mb() < 8


@pytest.mark.parametrize("user", [QEMU, None], ids=["as its user", "as root"])
def test_qemu_can_neither_grant_nor_revoke(reserve, user):
    window = window_on(reserve, "a")
    window.back(1)

    def qemu():
        with window.path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
            memory[0] = 1
            fails(errno.EPERM, linux.punch_hole, file.fileno(), 0, CHUNK_BYTES)
            fails(errno.EPERM, os.posix_fallocate, file.fileno(), CHUNK_BYTES, CHUNK_BYTES)
            fails(errno.EPERM, memory.madvise, mmap.MADV_REMOVE)
            fails(errno.EINVAL, mmap.mmap, file.fileno(), 0, mmap.MAP_PRIVATE)
            memory.madvise(mmap.MADV_DONTNEED)
            assert memory[0] == 1
        if user:
            fails(errno.EPERM, os.truncate, window.path, 0)
            with window.path.open("r+b") as file:
                fails(errno.EPERM, linux.punch_hole, file.fileno(), 0, CHUNK_BYTES)

    assert start(qemu, user)() == 0
    assert window.backed() == 1


def test_a_page_that_is_pinned_when_it_is_revoked_goes_to_nobody_else(reserve):
    a, b, everything = window_on(reserve, "a"), window_on(reserve, "b"), 2**RESERVE_CHUNKS - 1
    a.back(everything)
    reader, writer = os.pipe()
    with mapped(a) as memory:
        memory[:PAGE] = b"a" * PAGE
        # The pipe holds the page itself, as a device would for a transfer.
        piece = (ctypes.c_size_t * 2)(address(memory), PAGE)
        assert ctypes.CDLL(None).vmsplice(writer, piece, 1, 0) == PAGE
        a.punch_all_but(0)
    assert os.getxattr(a.path, "user.memlego.pinned_pages") == b"1"
    b.back(everything)
    assert reserve.counts() == (RESERVE_CHUNKS, RESERVE_CHUNKS)
    with mapped(b) as memory:
        assert memory[: RESERVE_CHUNKS * CHUNK_BYTES] == ZEROS * RESERVE_CHUNKS
        memory[::PAGE] = b"b" * (len(memory) // PAGE)
    assert os.read(reader, PAGE) == b"a" * PAGE
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize("node", [0, 1])
def test_chunks_come_from_the_node_that_the_guest_runs_on(reserve, node):
    window = window_on(reserve, "a")

    def guest():
        os.sched_setaffinity(0, [node])
        with mapped(window) as memory:
            agent = start(lambda: (os.sched_setaffinity(0, [1 - node]), window.back(0b111)))
            assert agent() == 0
            assert not any(memory[: 3 * CHUNK_BYTES : CHUNK_BYTES])
            lines = Path("/proc/self/numa_maps").read_text().splitlines()
            assert f" N{node}=1536 " in next(line for line in lines if str(window.path) in line)

    assert start(guest)() == 0


def test_the_reserve_makes_way_for_burst_and_regions_and_grows_back(home):
    pool = Pool(256, home / "pool", Ledger(home / "ledger"), home.joinpath)
    pool.load()
    a = pool.open(Entry("a"))
    a.provide_window(WINDOW_MB, QEMU)
    a.grant(4)
    for change, left_mb in (
        (lambda: None, 256),
        (lambda: pool.promise_hotplug(a, 128), 128),
        (lambda: pool.promise_region(32), 96),
        (lambda: pool.promise_hotplug(a, 0), 224),
    ):
        change()
        pool.fit_reserve()
        assert pool.reserve.counts() == (left_mb // 2, 4)


def test_unloading_races_with_use_and_nothing_leaks(home):
    def use():
        reserve = Reserve(home / "reserve")
        reserve.step_towards(32)
        window = window_on(reserve, "a", 64)
        window.back(2**24 - 1)
        with mapped(window) as memory:
            window.remove()
            linux.unmount(reserve.mount)
            # Only the mapping keeps the file, the mount and the module now.
            memory[:: 64 * PAGE] = b"x" * (len(memory) // (64 * PAGE))
            assert subprocess.run(
                ["rmmod", FILE_SYSTEM], capture_output=True, check=False
            ).returncode

    def reload():
        while not (home / "done").exists():
            if not subprocess.run(
                ["rmmod", FILE_SYSTEM], capture_output=True, check=False
            ).returncode:
                tools.run("insmod", SCRATCH / f"{FILE_SYSTEM}.ko")

    use()
    before_mb, reloader, uses = free_mb(), start(reload), 0
    try:
        while uses < 8:
            try:
                use()
                uses += 1
            except OSError as error:
                if error.errno != errno.ENODEV:
                    raise
    finally:
        (home / "done").touch()
        assert reloader() == 0
    assert before_mb - free_mb() < 16
