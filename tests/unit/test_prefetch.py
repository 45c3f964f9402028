# SPDX-License-Identifier: Apache-2.0
"""Which huge pages the cold brick reads back, and how it finds them."""

import ctypes
import mmap
import os
import time

import pytest

from memlego_plugin.bricks.cold.prefetch import Orders, Prefetcher, Target
from memlego_plugin.bricks.cold.returns import Returns
from memlego_plugin.host import cgroups, pagemap


@pytest.fixture
def play(monkeypatch):
    """Shows one scan after another, and returns what is to be read after the last."""

    def play(*scans, most=50, gap_s=1):
        returns = Returns()
        for index, scan in enumerate(scans):
            monkeypatch.setattr(pagemap, "swapped", lambda *_, scan=scan: dict(scan))
            monkeypatch.setattr(time, "monotonic", lambda index=index: index * gap_s)
            chosen = returns.scan(os.getpid(), 0, most)
        return chosen

    return play


def test_a_huge_page_that_is_coming_back_is_read_and_one_that_stays_mixed_is_not(play):
    assert play({1: 512, 2: 300, 3: 512}, {1: 480, 2: 300, 3: 500}) == [1]


def test_what_came_back_before_the_first_scan_counts_unless_it_is_much(play):
    assert play({1: 496, 2: 400}, {1: 480, 2: 384}) == [1]


def test_faults_add_up_within_the_window_and_a_trickle_does_not(play):
    scans = [{1: count} for count in range(512, 479, -8)]
    assert play(*scans) == [1]
    assert play(*scans, gap_s=20) == []


def test_with_little_room_the_one_that_is_furthest_along_goes_first(play):
    assert play({1: 512, 2: 512}, {1: 470, 2: 400}, most=1) == [2]


def test_one_that_could_not_be_read_needs_new_evidence(play):
    assert play({1: 512}, {1: 400}, {1: 400}) == []


def test_a_scan_needs_new_faults_and_more_of_them_if_it_takes_long(monkeypatch):
    for scan_s, faults, news in ((0, (100, 103, 104), [0, 0, 4]), (0.1, (220, 230), [0, 130])):
        monkeypatch.setattr(time, "thread_time", iter((0, scan_s)).__next__)
        returns = Returns()
        returns.scan(os.getpid(), 100, 0)
        assert [*map(returns.news, faults)] == news


@pytest.mark.parametrize(
    ("room_mb", "growing", "read"),
    [(0, "012", []), (6, "012", [2, 2, 1]), (99, "012", [2, 2, 1, 1]), (99, "01", [1, 1])],
)
def test_of_the_guests_that_have_grown_the_one_that_faults_most_has_the_room_first(
    monkeypatch, room_mb, growing, read
):
    def charged_bytes(group):
        return (100 << 20) + looks * (group.name in growing)

    prefetcher, done = Prefetcher(host=None), []
    targets = [Target(pid, cgroups.ROOT / str(pid), Returns(), 100) for pid in range(3)]
    prefetcher.orders = Orders(targets, room_mb)
    monkeypatch.setattr(cgroups, "charged_bytes", charged_bytes)
    monkeypatch.setattr(cgroups, "faults", lambda group: looks * (50 * int(group.name) or 1))
    monkeypatch.setattr(pagemap, "stretches", lambda _: ())
    monkeypatch.setattr(pagemap, "swapped", lambda *_: dict.fromkeys("ab", 512 // looks))
    monkeypatch.setattr(pagemap, "read_back", lambda pid, pages: done.extend([pid] * len(pages)))
    for looks in (1, 2):  # noqa: B007
        prefetcher.look(tick_s=60)
    assert done == read


def test_the_scan_counts_pages_in_swap_and_passes_over_huge_pages_with_holes(monkeypatch):
    present, swapped, hole = (bytes(7) + bytes([top]) for top in (0x81, 0x40, 0))
    entries = present * 512 + swapped * 100 + present * 412 + swapped * 511 + hole + swapped * 512
    monkeypatch.setattr(os, "pread", lambda _fd, length, offset: entries[offset:][:length])
    found = pagemap.swapped(os.getpid(), [(0, 4 * pagemap.HUGE_BYTES)])
    assert found == {pagemap.HUGE_BYTES: 100, 3 * pagemap.HUGE_BYTES: 512}


def test_the_scan_covers_a_large_anonymous_mapping_in_whole_huge_pages():
    with mmap.mmap(-1, 600 << 20, mmap.MAP_PRIVATE) as memory:
        middle = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + (300 << 20)
        stretches = list(pagemap.stretches(os.getpid()))
    assert any(start <= middle < end for start, end in stretches)
    assert not any(address % pagemap.HUGE_BYTES for each in stretches for address in each)
