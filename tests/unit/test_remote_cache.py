# SPDX-License-Identifier: Apache-2.0
"""Who lends to whom, and what a relay does with a guest's bytes."""

import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.exceptions import InvalidTag
from hypothesis import given
from hypothesis import strategies as st

from memlego_plugin.bricks.cache import relay
from memlego_plugin.bricks.cache.relay import BLOCK_BYTES, COMMAND, GET, PUT, GuestError
from memlego_plugin.policy import lending

SESSION, SLOTS = 0x1122334455667788, 4
GREETING = SESSION.to_bytes(8, "little")
sizes = st.integers(0, 1 << 20)


@given(st.integers(-1000, 1 << 20), sizes, sizes)
def test_no_more_is_lent_than_is_spare_and_a_steady_host_keeps_its_size(spare_mb, before_mb, most):
    lent_mb = lending.lent_mb(spare_mb, min(before_mb, most), most)
    assert 0 <= lent_mb <= min(max(spare_mb, 0), most)
    assert not lent_mb or lending.lent_mb(spare_mb, lent_mb, most) == lent_mb


def test_half_is_lent_and_all_of_it_goes_when_it_no_longer_fits():
    steps = [(1000, 0), (500, 500), (499, 500), (1999, 500), (2000, 500), (127, 0)]
    assert [lending.lent_mb(*step, 1 << 20) for step in steps] == [500, 500, 0, 500, 1000, 0]


def test_lenders_get_guests_by_their_sizes_and_one_that_leaves_moves_only_its_own():
    before = {n: lending.choose_lender(f"g{n}", {"a": 1, "b": 3, "c": 4}) for n in range(2000)}
    assert Counter(before.values()) == pytest.approx({"a": 250, "b": 750, "c": 1000}, rel=0.15)
    stayed = (n for n, lender in before.items() if lender != "c")
    assert all(lending.choose_lender(f"g{n}", {"a": 1, "b": 3}) == before[n] for n in stayed)


class Memcached(dict):
    def set_many(self, items, noreply):
        self.update(items)

    def get_many(self, keys):
        return {key: self[key] for key in keys if key in self}


def answers(*pieces, store=None):
    guest, port = socket.socketpair()
    with guest, ThreadPoolExecutor(1) as thread:
        relayed = thread.submit(
            relay.relay, port, store or relay.Store(Memcached()), SESSION, SLOTS
        )
        relayed.add_done_callback(lambda _: port.close())
        for piece in pieces:
            guest.sendall(piece)
        guest.shutdown(socket.SHUT_WR)
        relayed.result()
        return guest.makefile("rb").read()


commands = st.tuples(st.integers(0, SLOTS - 1), st.none() | st.binary(min_size=1, max_size=1))


@given(st.binary(max_size=20), st.lists(commands, max_size=12), st.integers(0, 9000))
def test_each_get_has_the_last_put_however_the_bytes_are_cut(left_over, steps, cut):
    sent, expected, held = left_over + GREETING, b"", {}
    for slot, byte in steps:
        sent += COMMAND.pack(PUT if byte else GET, slot) + (byte or b"") * BLOCK_BYTES
        held |= {slot: byte} if byte else {}
        expected += b"" if byte else held.get(slot, b"\0") * BLOCK_BYTES
    assert answers(sent[:cut], sent[cut:]) == expected


@pytest.mark.parametrize(("operation", "slot"), [(0, 0), (3, 0), (GET, SLOTS), (PUT, 2**32 - 1)])
def test_a_guest_has_only_its_slots_and_two_operations(operation, slot):
    with pytest.raises(GuestError, match=f"operation {operation} for slot {slot}"):
        answers(GREETING + COMMAND.pack(operation, slot))


def test_equal_blocks_look_different_and_none_can_be_moved_to_another_slot_or_guest():
    lender = Memcached()
    mine, theirs = relay.Store(lender), relay.Store(lender)
    for store in (mine, theirs):
        store.put(dict.fromkeys((0, 1), b"secret" * 600))
    first, *others = lender
    assert len({item[-100:] for item in lender.values()}) == 4
    assert not any(b"secret" in item for item in lender.values())
    for other in others:
        lender[first] = lender[other]
        with pytest.raises(InvalidTag):
            mine.get([0])
