# SPDX-License-Identifier: Apache-2.0
"""What the agent relies on, on either back end."""

import mmap
import os
import time
from contextlib import suppress
from unittest import mock
from uuid import NAMESPACE_OID, uuid5

import pytest

from memlego_plugin import chunks
from memlego_plugin.chunks import CHUNK_BYTES
from memlego_plugin.core import windows
from memlego_plugin.core.loops import trimmer
from memlego_plugin.host import procfs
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


def uuid_of(name):
    return str(uuid5(NAMESPACE_OID, name))


def account(pool, name, owner=QEMU):
    account = pool.open(Entry(uuid_of(name)))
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
    assert (a.window.backed(), a.window.backed_count()) == (0b101, 2)
    with a.window.path.open("rb") as file:
        assert os.lseek(file.fileno(), 0, os.SEEK_HOLE) <= CHUNK_BYTES
        assert os.pread(file.fileno(), 2 * CHUNK_BYTES, CHUNK_BYTES) == ZEROS + data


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
        assert ours[chunk(0)] == ZEROS


def test_writing_all_over_a_window_loses_no_write_and_takes_nothing_from_a_neighbour(restart):
    pool = restart()
    evil, good = account(pool, "evil"), account(pool, "good")
    evil.grant(1)
    good.grant(1)
    pages = b"x" * (WINDOW_MB << 8)

    def scribble():
        with mapped(evil.window) as memory:
            memory[::PAGE] = pages

    assert start(scribble, QEMU)() == 0
    assert evil.excess_chunks() == WINDOW_CHUNKS - 1
    assert good.grant(WINDOW_CHUNKS).bit_count() == POOL_CHUNKS - 2
    assert not pool.reserve or pool.reserve.counts() == (POOL_CHUNKS, POOL_CHUNKS)
    with mapped(good.window) as theirs, mapped(evil.window) as ours:
        assert theirs[chunk(0)] == theirs[chunk(1)] == ZEROS
        assert ours[::PAGE] == pages
        evil.trim()
        assert (evil.excess_chunks(), ours[0], ours[chunk(1)]) == (0, ord("x"), ZEROS)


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


def test_an_image_from_elsewhere_loads_whole_and_what_was_only_read_goes_with_no_claim(restart):
    b, data = account(restart(), "b"), os.urandom(CHUNK_BYTES - PAGE)
    with mapped(b.window) as memory:
        assert not any(memory[::PAGE])
        memory[chunk(3)] = data + bytes(PAGE)
        # The hint is wrong about this one.
        memory[chunk(5)] = bytes(PAGE) + data
        assert b.excess_chunks() == (WINDOW_CHUNKS if b.window.fills_when_read else 2)
        with mock.patch.object(procfs, "find_qemu", return_value=os.getpid()):
            # A few pages may be waiting for another CPU to list them.
            assert trimmer._reclaim_strays(b) in (2, 3)
        b.adopt(0b101000)
        assert (b.window.backed(), b.excess_chunks()) == (0b101000, 0)
        assert (memory[chunk(3)][:-PAGE], memory[chunk(5)][PAGE:]) == (data, data)


def test_a_new_agent_finds_the_grants_even_with_no_ledger(restart, home):
    account(restart(), "a").grant(2)
    (home / f"ledger/{uuid_of('a')}.json").unlink()
    a = restart().open(Entry(uuid_of("a")))
    assert (a.entry.held, a.entry.owner) == (0b11, QEMU)
    assert (home / uuid_of("a")).readlink() == a.window.path
    a.remove()
    assert not a.window.path.parent.exists()
    assert not restart().charged_chunks()


def test_the_next_qemu_gets_no_window_on_a_module_that_loses_writes(restart, home):
    before = account(restart("memlegofs"), "a").window
    with mock.patch.object(reserve, "keeps_every_write", return_value=False):
        pool = Pool(16, home / "pool", Ledger(home / "ledger"), home.joinpath)
        a = pool.load()[uuid_of("a")]
        assert a.window.path == before.path
        windows.prepare(pool, a, WINDOW_MB, QEMU, saved=True)
    assert (a.window.back_end, a.window.exists(), before.exists()) == ("tmpfs", True, False)


def test_a_window_stays_where_it_is_when_the_module_is_loaded_later(restart):
    first = account(restart(), "a")
    first.grant(3)
    pool = restart("memlegofs")
    assert pool.open(Entry(uuid_of("a"))).window.path == first.window.path
    assert account(pool, "b").window.back_end == "memlegofs"
    assert pool.reserve.counts()[0] == POOL_CHUNKS - 3 * first.window.fills_when_read


def test_no_window_shows_anothers_bytes_while_all_are_granted_revoked_mapped_and_removed(restart):
    pool, until = restart(), time.monotonic() + RACE_S
    accounts = {name: account(pool, name) for name in "ab"}

    def use(name):
        allowed = {0, ord(name)}
        while time.monotonic() < until:
            with suppress(FileNotFoundError, ValueError), mapped(accounts[name].window) as memory:

                def touch():
                    while time.monotonic() < until:
                        assert set(memory[: 2 * CHUNK_BYTES : 16 * PAGE]) <= allowed
                        memory[: 2 * CHUNK_BYTES : 16 * PAGE] = name.encode() * 64
                        memory.madvise(mmap.MADV_DONTNEED, 0, CHUNK_BYTES // 2)
                        if not os.urandom(1)[0] % 16:
                            return

                assert start(touch)() == 0

    def churn(name):
        window = accounts[name].window
        while time.monotonic() < until:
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
    assert (a.grant(2), a.grant_revocable(3)) == (0b11, 3)
    a = restart().open(Entry(uuid_of("a")))
    assert (a.window.backed(), a.entry.swap_chunks, a.entry.cache_chunks) == (cached | 0b11, 2, 3)
    kept = 3 if a.window.fills_when_read else 1
    assert a.revoke(1) == 3 - kept
    assert a.window.backed() == chunks.last(kept, WINDOW_CHUNKS) | 0b11
    a.keep(0b11)
    assert (a.revoke(0), a.entry.cache_chunks, a.window.backed()) == (0, 0, 0b11)
