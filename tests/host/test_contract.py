# SPDX-License-Identifier: Apache-2.0
"""What the agent relies on, on either back end."""

import mmap
import os
import signal
import time
from contextlib import suppress
from unittest import mock

import pytest

from memlego_plugin import chunks
from memlego_plugin.chunks import CHUNK_BYTES
from memlego_plugin.pool import reserve
from memlego_plugin.pool.ledger import Entry, Ledger
from memlego_plugin.pool.pool import Pool
from tests.host.windows import PAGE, QEMU, WINDOW_CHUNKS, WINDOW_MB, ZEROS, chunk, mapped, start

POOL_CHUNKS = 8
RACE_S = 6


@pytest.fixture(params=["tmpfs", "memlegofs"])
def restart(request, home):
    def restart(back_end=request.param):
        pool = Pool(2 * POOL_CHUNKS, home / "pool", Ledger(home / "ledger"), home.joinpath)
        with mock.patch.object(reserve, "is_loaded", return_value=back_end == "memlegofs"):
            pool.load()
        pool.fit_reserve()
        assert pool.back_end == back_end
        return pool

    return restart


def account(pool, name, owner=QEMU):
    account = pool.open(Entry(name))
    account.provide_window(WINDOW_MB, owner)
    return account


def test_a_grant_is_zeros_that_keep_what_is_written_and_shows_in_every_count(restart):
    a = account(restart(), "a")
    assert (a.window.backed(), a.window.size_mb()) == (0, WINDOW_MB)
    assert a.grant(3) == 0b111
    with mapped(a.window) as memory:
        assert memory[chunk(2)] == ZEROS
        memory[chunk(2)] = data = os.urandom(CHUNK_BYTES)
    a.keep(0b101)
    a.back_grants()
    assert (a.window.backed(), a.window.backed_count(), a.window.quota()) == (0b101, 2, 2)
    with a.window.path.open("rb") as file:
        assert os.lseek(file.fileno(), 0, os.SEEK_HOLE) <= CHUNK_BYTES
        assert os.pread(file.fileno(), 2 * CHUNK_BYTES, CHUNK_BYTES) == ZEROS + data
    with pytest.raises(OSError, match="Errno 22"):
        a.window.set_quota(1)


def test_a_revoked_chunk_leaves_the_mapping_at_once_and_its_next_owner_sees_zeros(restart):
    pool = restart()
    a, b = account(pool, "a"), account(pool, "b")
    assert (a.grant(WINDOW_CHUNKS).bit_count(), b.grant(1)) == (POOL_CHUNKS, 0)
    with mapped(a.window) as ours, mapped(b.window) as theirs:
        ours[chunk(0)] = b"a" * CHUNK_BYTES
        a.keep(~1)
        assert b.grant(1) == 1
        assert theirs[chunk(0)] == ZEROS
        theirs[chunk(0)] = b"b" * CHUNK_BYTES
        a.freeze()
        assert ours[chunk(0)] == ZEROS


def test_writing_all_over_a_window_takes_no_memory_and_harms_no_neighbour(restart):
    pool = restart()
    evil, good = account(pool, "evil"), account(pool, "good")
    evil.grant(1)
    good.grant(1)

    def scribble():
        signal.signal(signal.SIGBUS, signal.SIG_DFL)
        with mapped(evil.window) as memory:
            memory[::PAGE] = b"x" * (len(memory) // PAGE)

    assert start(scribble, QEMU)() == (-signal.SIGBUS if pool.back_end == "tmpfs" else 0)
    assert evil.window.backed_count() == 1
    assert good.grant(WINDOW_CHUNKS).bit_count() == POOL_CHUNKS - 2
    with mapped(good.window) as memory:
        assert memory[chunk(0)] == memory[chunk(1)] == ZEROS


def test_only_its_owner_can_open_a_window_and_nobody_can_list_or_add_one(restart):
    a = account(restart(), "a")

    def pry():
        for attempt in (
            a.window.path.open,
            a.window.path.unlink,
            a.window.path.with_name("more").touch,
            lambda: list(a.window.path.parent.parent.iterdir()),
        ):
            with pytest.raises(PermissionError):
                attempt()

    assert start(pry, (QEMU[0] + 1, QEMU[1]))() == 0
    assert start(lambda: a.window.path.open("r+b").close(), QEMU)() == 0


def test_a_save_reads_it_all_and_an_image_from_elsewhere_loads_whole(restart):
    pool = restart()
    a, b = account(pool, "a"), account(pool, "b")
    a.grant(WINDOW_CHUNKS)
    a.keep(0b1010)
    a.freeze()
    b.adopt_all()
    with mapped(a.window) as source, mapped(b.window) as target:
        source[chunk(3)] = data = os.urandom(CHUNK_BYTES)
        target[:] = source[:]
        assert a.window.backed_count() == (WINDOW_CHUNKS if pool.back_end == "tmpfs" else 2)
        for each in (a, b):
            each.thaw(each.epoch)
            each.keep(0b1010)
            assert each.window.backed() == 0b1010
        assert target[chunk(3)] == data


def test_a_new_agent_finds_the_grants_and_the_freeze_even_with_no_ledger(restart, home):
    a = account(restart(), "a")
    a.grant(2)
    a.freeze()
    (home / "ledger/a.json").unlink()
    a = restart().open(Entry("a"))
    assert (a.entry.held, a.entry.owner, a.frozen) == (0b11, QEMU, True)
    assert (home / "a").readlink() == a.window.path
    a.remove()
    assert not a.window.path.parent.exists()
    assert not restart().charged_chunks()


def test_a_window_stays_where_it_is_when_the_module_is_loaded_later(restart):
    first = account(restart(), "a")
    first.grant(3)
    pool = restart("memlegofs")
    assert pool.open(Entry("a")).window.path == first.window.path
    assert account(pool, "b").window.back_end == "memlegofs"
    assert pool.reserve.counts()[0] == POOL_CHUNKS - 3 * first.window.fills_when_touched


def test_no_window_shows_anothers_bytes_while_all_are_granted_revoked_mapped_and_removed(restart):
    pool, until = restart(), time.monotonic() + RACE_S
    accounts = {name: account(pool, name) for name in "ab"}

    def use(name):
        allowed = {0, ord(name)}
        while time.monotonic() < until:
            with suppress(FileNotFoundError, ValueError), mapped(accounts[name].window) as memory:

                def touch():
                    signal.signal(signal.SIGBUS, signal.SIG_DFL)
                    while time.monotonic() < until:
                        assert set(memory[: 2 * CHUNK_BYTES : 16 * PAGE]) <= allowed
                        memory[: 2 * CHUNK_BYTES : 16 * PAGE] = name.encode() * 64
                        memory.madvise(mmap.MADV_DONTNEED, 0, CHUNK_BYTES // 2)
                        if not os.urandom(1)[0] % 16:
                            return

                assert start(touch)() in (0, -signal.SIGBUS * (pool.back_end == "tmpfs"))

    def churn(name):
        window = accounts[name].window
        while time.monotonic() < until:
            window.set_quota(WINDOW_CHUNKS)
            for _ in range(8):
                window.back(0b11)
                window.punch_all_but(os.urandom(1)[0] % 4)
            window.remove()
            window.create(WINDOW_MB, QEMU)

    waits = [start(lambda w=work, n=name: w(n)) for work in (use, churn) for name in accounts]
    assert [wait() for wait in waits] == [0] * len(waits)
    assert not pool.reserve or pool.reserve.counts() == (POOL_CHUNKS, 0)


def test_cache_has_the_windows_end_and_only_memlegofs_takes_it_unasked(restart):
    pool = restart()
    a, cached = account(pool, "a"), chunks.last(3, WINDOW_CHUNKS)
    assert (a.grant(2), a.grow_cache(3)) == (0b11, 3)
    a = restart().open(Entry("a"))
    assert (a.window.backed(), a.entry.swap_chunks, a.entry.cache_chunks) == (cached | 0b11, 2, 3)
    kept = 3 if a.window.fills_when_touched else 1
    assert a.revoke_cache(1) == 3 - kept
    assert a.window.backed() == chunks.last(kept, WINDOW_CHUNKS) | 0b11
    a.keep(0b11)
    assert (a.revoke_cache(0), a.entry.cache_chunks, a.window.backed()) == (0, 0, 0b11)
