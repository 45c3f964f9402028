# SPDX-License-Identifier: Apache-2.0
"""The real pool and ledger over random histories, on windows that only keep count."""

import errno
import json
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from memlego_plugin import chunks
from memlego_plugin.errors import MemLegoError
from memlego_plugin.pool.account import Account
from memlego_plugin.pool.ledger import Entry, Ledger
from memlego_plugin.pool.pool import Pool

POOL_CHUNKS = 24
WINDOW_MB = 32
UUIDS = [str(UUID(int=number)) for number in range(3)]
GUESTS = st.sampled_from(UUIDS)
U = UUIDS[0]


class Crash(BaseException):
    """kill -9: nothing of the agent's runs after it."""


class Machine:
    """The host's memory. Each frame backs one chunk of one window, or none."""

    def __init__(self):
        self.free_frames = list(range(100))
        self.windows = {}
        self.fault = None
        self.steps_to_fault = 0

    def step(self):
        self.steps_to_fault -= 1
        if self.fault and self.steps_to_fault < 0:
            fault, self.fault = self.fault, None
            raise fault


class FakeWindow:
    fills_when_read = True

    def __init__(self, machine, mount):
        self._machine, self.path = machine, mount
        self.frames, self.marked, self._size_mb = {}, 0, 0

    def exists(self):
        return bool(self._size_mb)

    def create(self, size_mb, owner):
        self.path.mkdir(exist_ok=True)
        self._size_mb = size_mb

    def remove(self):
        self.punch_all_but(0)
        self._size_mb = 0

    def size_mb(self):
        return self._size_mb

    def backed_count(self):
        return len(self.frames)

    def backed(self):
        return self.marked

    def back(self, wanted):
        for chunk in members(wanted) - self.frames.keys():
            self._machine.step()
            self.frames[chunk] = self._machine.free_frames.pop()

    def mark(self, unused):
        self._machine.step()
        self.marked |= unused

    def punch_all_but(self, kept):
        self._machine.step()
        for chunk in self.frames.keys() - members(kept):
            self._machine.free_frames.append(self.frames.pop(chunk))
        self.marked &= kept


class FaultyLedger(Ledger):
    def __init__(self, machine, directory):
        super().__init__(directory)
        self._machine = machine

    def write(self, entry, is_grant=False):
        self._machine.step()
        with mock.patch("os.fsync"), mock.patch("os.fdatasync"):
            super().write(entry, is_grant)


def members(chunk_set):
    return {chunk for start, end in chunks.to_runs(chunk_set) for chunk in range(start, end)}


class PoolHistory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        self.root = Path(self.scratch.name)
        self.machine = Machine()
        self.ledger = FaultyLedger(self.machine, self.root / "ledger")
        self.believed = {uuid: {} for uuid in UUIDS}
        """What each guest was told that it holds, and the frame that had its data then."""
        self.restart()

    def teardown(self):
        self.scratch.cleanup()

    def window(self, uuid):
        mount = self.root / "pool" / uuid
        return self.machine.windows.setdefault(uuid, FakeWindow(self.machine, mount))

    def account(self, uuid):
        return self.pool.open(Entry(uuid))

    def attempt(self, action):
        try:
            with suppress(OSError):
                return action()
        except Crash:
            self.restart()
        return None

    @rule()
    def restart(self):
        self.machine.fault = None
        self.pool = Pool(POOL_CHUNKS * 2, self.root / "pool", self.ledger, link_for=Path)
        self.pool._window = self.window
        self.pool.load()
        for uuid in self.believed:
            self.account(uuid).provide_window(WINDOW_MB, (0, 0))
            # As on its guest's first report.
            self.account(uuid).trim()

    @rule(uuid=GUESTS, damage=st.sampled_from([None, b"", b'{"version": 1, "hel', b"[]"]))
    def lose_the_ledger(self, uuid, damage):
        path = self.root / "ledger" / f"{uuid}.json"
        path.unlink()
        if damage is not None:
            path.write_bytes(damage)
        self.restart()

    @rule(crash=st.booleans(), steps=st.integers(0, 6))
    def plant_a_fault(self, crash, steps):
        self.machine.fault = Crash() if crash else OSError(errno.ENOSPC, "planted")
        self.machine.steps_to_fault = steps

    @rule(uuid=GUESTS, count=st.integers(1, 20), heard=st.booleans())
    def grant(self, uuid, count, heard):
        new = members(self.attempt(lambda: self.account(uuid).grant(count)) or 0)
        assert len(new) <= count
        assert not new & self.believed[uuid].keys()
        assert new <= members(self.ledger.read()[uuid].held), "told before it was written"
        if heard:
            self.believed[uuid] |= {chunk: self.window(uuid).frames[chunk] for chunk in new}

    @rule(uuid=GUESTS, dropped=st.sets(st.integers(0, 15)))
    def release(self, uuid, dropped):
        self.believed[uuid] = {c: f for c, f in self.believed[uuid].items() if c not in dropped}
        claims = sum(1 << chunk for chunk in self.believed[uuid])
        self.attempt(lambda: self.account(uuid).keep(claims))

    @invariant()
    def what_a_guest_holds_is_its_own_and_has_never_moved(self):
        for uuid, held in self.believed.items():
            assert held.items() <= self.window(uuid).frames.items()
            assert held.keys() <= members(self.account(uuid).entry.held)

    @invariant()
    def no_frame_has_two_owners(self):
        frames = [frame for held in self.believed.values() for frame in held.values()]
        assert len(frames) == len(set(frames))

    @invariant()
    def the_pool_is_never_overdrawn_and_charges_all_that_is_backed(self):
        backed = sum(len(window.frames) for window in self.machine.windows.values())
        assert backed <= POOL_CHUNKS
        assert backed <= self.pool.charged_chunks()


TestPoolHistory = PoolHistory.TestCase
TestPoolHistory.settings = settings(max_examples=150, stateful_step_count=40)


@given(st.sets(st.integers(0, 200)), st.integers(0, 50))
def test_chunk_sets(numbers, count):
    chunk_set = sum(1 << n for n in numbers)
    assert members(chunk_set) == numbers
    assert chunks.from_runs(chunks.to_runs(chunk_set)) == chunk_set
    assert members(chunks.lowest(chunk_set, count)) == set(sorted(numbers)[:count])


FORMAT_1 = {
    "version": 1,
    "uuid": U,
    "name": "db",
    "admitted": [512, 128],
    "window_mb": 64,
    "owner": [64055, 108],
    "held": [[0, 2], [5, 6]],
}


def test_ledger_format_1_is_read_and_written(tmp_path):
    entry = Entry(U, "db", (512, 128), 64, (64055, 108), 0b100011)
    (tmp_path / f"{U}.json").write_text(json.dumps(FORMAT_1))
    assert Ledger(tmp_path).read() == {U: entry}
    Ledger(tmp_path / "copy").write(entry)
    assert json.loads((tmp_path / f"copy/{U}.json").read_text()) == FORMAT_1


@pytest.mark.parametrize("key", ["version", "admitted", "window_mb", "owner", "held", "burst_mb"])
@pytest.mark.parametrize(
    "text",
    ["1e999", "NaN", "-2", "[1e999, 1]", "[[0, 1000000000000]]", "9" * 30, "[" * 100_000],
    ids=lambda text: text[:12],
)
def test_an_impossible_entry_counts_as_lost(tmp_path, key, text):
    document = json.dumps(FORMAT_1 | {key: "?"}).replace('"?"', text)
    (tmp_path / f"{U}.json").write_text(document)
    assert Ledger(tmp_path).read() == {}


@pytest.mark.parametrize("name", [f"{U}.bak.json", f"copy of {U}.json", "backup.json"])
def test_a_copy_of_an_entry_is_no_guest(tmp_path, name):
    (tmp_path / name).write_text(json.dumps(FORMAT_1))
    assert Ledger(tmp_path).read() == {}


def test_an_entry_from_a_later_release_is_refused_and_not_rebuilt(tmp_path):
    (tmp_path / f"{U}.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(MemLegoError, match="has format 2"):
        Ledger(tmp_path).read()


def test_on_a_disk_that_cannot_be_written_nothing_is_granted_and_all_else_goes_on(tmp_path):
    window, ledger = FakeWindow(Machine(), tmp_path / "window"), Ledger(tmp_path)
    account = Account(Entry(U), window, ledger, lambda each, n: setattr(each, "promised", n))
    account.provide_window(WINDOW_MB, (0, 0))
    assert account.grant(3) == 0b111
    with mock.patch.object(ledger, "write", side_effect=OSError(errno.EROFS, "read-only")):
        with pytest.raises(OSError, match="read-only"):
            account.grant(1)
        account.adopt(0b1001)
        assert (account.entry.held, window.backed()) == (0b1001, 0b1)
    account.trim()
    assert ledger.read()[U].held == 0b1001
