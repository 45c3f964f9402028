# SPDX-License-Identifier: Apache-2.0
"""Which huge pages the cold brick reads back, and how it finds them."""

import ctypes
import mmap
import os
import time

import pytest

from memlego_plugin.bricks.cold.prefetch import Prefetcher
from memlego_plugin.host import pagemap


@pytest.fixture
def play(monkeypatch):
    """Shows a prefetcher one scan after another, and returns what it has read at the last."""

    def play(*scans, most_mb=100, gap_s=1):
        prefetcher, read = Prefetcher(), []
        monkeypatch.setattr(pagemap, "read_back", lambda _, addresses: read.extend(addresses))
        for index, scan in enumerate(scans):
            read.clear()
            monkeypatch.setattr(pagemap, "swapped", lambda _, scan=scan: dict(scan))
            monkeypatch.setattr(time, "monotonic", lambda index=index: index * gap_s)
            prefetcher.run(1, 0, most_mb)
        return read

    return play


def test_a_huge_page_that_is_coming_back_is_read_and_one_that_stays_mixed_is_not(play):
    assert play({1: 512, 2: 300, 3: 512}, {1: 480, 2: 300, 3: 500}) == [1]


def test_faults_add_up_within_the_window_and_a_trickle_does_not(play):
    scans = [{1: count} for count in range(512, 479, -8)]
    assert play(*scans) == [1]
    assert play(*scans, gap_s=20) == []


def test_with_little_room_the_one_that_is_furthest_along_goes_first(play):
    assert play({1: 512, 2: 512}, {1: 470, 2: 400}, most_mb=3) == [2]


def test_one_that_could_not_be_read_needs_new_evidence(play):
    assert play({1: 512}, {1: 400}, {1: 400}) == []


def test_it_looks_only_when_the_guest_has_faulted_since_it_last_did(monkeypatch):
    monkeypatch.setattr(pagemap, "swapped", lambda _: {})
    prefetcher = Prefetcher()
    prefetcher.run(1, 10, 100)
    later = time.monotonic() + 60
    assert [prefetcher.is_due(mb, later) for mb in (10, 10.01, 11)] == [False, False, True]


def test_the_scan_counts_pages_in_swap_and_passes_over_huge_pages_with_holes(monkeypatch):
    present, swapped, hole = (bytes(7) + bytes([top]) for top in (0x81, 0x40, 0))
    entries = present * 512 + swapped * 100 + present * 412 + swapped * 511 + hole + swapped * 512
    monkeypatch.setattr(pagemap, "_stretches", lambda _: [(0, 4 * pagemap.HUGE_BYTES)])
    monkeypatch.setattr(os, "pread", lambda _fd, length, offset: entries[offset:][:length])
    assert pagemap.swapped(os.getpid()) == {pagemap.HUGE_BYTES: 100, 3 * pagemap.HUGE_BYTES: 512}


def test_the_scan_covers_a_large_anonymous_mapping_in_whole_huge_pages():
    with mmap.mmap(-1, 600 << 20, mmap.MAP_PRIVATE) as memory:
        middle = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + (300 << 20)
        stretches = list(pagemap._stretches(os.getpid()))
    assert any(start <= middle < end for start, end in stretches)
    assert not any(address % pagemap.HUGE_BYTES for each in stretches for address in each)
