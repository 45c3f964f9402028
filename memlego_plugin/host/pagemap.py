# SPDX-License-Identifier: Apache-2.0
"""Which parts of a QEMU's memory are in swap, and reading them back as huge pages."""

import errno
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from memlego_plugin import linux

HUGE_BYTES = 2 << 20
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
PAGES_PER_HUGE = HUGE_BYTES // PAGE_BYTES

_ENTRY_BYTES = 8
# The last byte of an entry has a bit for a page that is present, and one for a page in swap.
_KINDS = b"-" * 0x40 + b"s" * 0x40 + b"p" * 0x80
_ANONYMOUS = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) rw-p 0+ 00:00 0 *$", re.MULTILINE)
# Nothing but a guest's memory is that large in a QEMU.
_LEAST_BYTES = 64 << 20
_BYTES_A_READ = 256 << 20
_TRIES = 3
_DISK_S = 0.005

Stretch = tuple[int, int]


def swapped(pid: int, among: Sequence[Stretch]) -> dict[int, int]:
    """For the address of each huge page that is partly or wholly in swap, how many pages are.

    Those with holes are left out, as a huge page would take back what the guest has given up.
    """
    counts = {}
    with Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as pagemap:
        for start, end in among:
            length, offset = (size // PAGE_BYTES * _ENTRY_BYTES for size in (end - start, start))
            entries = os.pread(pagemap.fileno(), length, offset)
            kinds, at = entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(_KINDS), 0
            while (found := kinds.find(b"s", at)) >= 0:
                first = found - found % PAGES_PER_HUGE
                at = first + PAGES_PER_HUGE
                if kinds.find(b"-", first, at) < 0:
                    counts[start + first * PAGE_BYTES] = kinds.count(b"s", first, at)
    return counts


def read_back(pid: int, addresses: Sequence[int]) -> None:
    """The guest then takes one fault for each of these huge pages, and waits for no disk."""
    pidfd = os.pidfd_open(pid)
    try:
        # This starts all the reads at once, where collapsing would wait for them one by one.
        for address in addresses:
            linux.advise(pidfd, address, HUGE_BYTES, linux.MADV_WILLNEED)
        for address in addresses:
            try:
                _collapse(pidfd, address)
            except OSError as error:
                # The small pages are at least in RAM, and each further try would compact in vain.
                if error.errno == errno.ENOMEM:
                    return
    finally:
        os.close(pidfd)


def _collapse(pidfd: int, address: int) -> None:
    for _ in range(_TRIES):
        with suppress(BlockingIOError):
            linux.advise(pidfd, address, HUGE_BYTES, linux.MADV_COLLAPSE)
            return
        time.sleep(_DISK_S)


def stretches(pid: int) -> Iterator[Stretch]:
    """Where its guest's memory is, in whole huge pages."""
    for found in _ANONYMOUS.finditer(Path(f"/proc/{pid}/maps").read_bytes()):
        start, end = (int(address, 16) for address in found.groups())
        if end - start >= _LEAST_BYTES:
            start, end = start + -start % HUGE_BYTES, end - end % HUGE_BYTES
            for at in range(start, end, _BYTES_A_READ):
                yield at, min(at + _BYTES_A_READ, end)
