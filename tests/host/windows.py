# SPDX-License-Identifier: Apache-2.0
"""Using a window as a QEMU would."""

import mmap
import os
import traceback
from contextlib import contextmanager
from pathlib import Path

from memlego_plugin.chunks import CHUNK_BYTES, CHUNK_MB
from memlego_plugin.host import procfs

QEMU = (64055, 64055)
WINDOW_CHUNKS = 16
WINDOW_MB = WINDOW_CHUNKS * CHUNK_MB
PAGE = mmap.PAGESIZE
ZEROS = bytes(CHUNK_BYTES)


def chunk(index):
    return slice(index * CHUNK_BYTES, (index + 1) * CHUNK_BYTES)


@contextmanager
def mapped(window):
    with window.path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        yield memory


def start(action, user=None):
    """In a process of its own. Returns what waits for its exit code."""
    if not (pid := os.fork()):
        try:
            if user:
                os.setgid(user[1])
                os.setuid(user[0])
            action()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def free_mb():
    """With the pages that each CPU keeps at hand, and those that could be had at once."""
    while True:
        at_hand_mb = _at_hand_mb()
        sizes = procfs.meminfo_kb()
        # Pages that a CPU gave up between the two files would be counted twice.
        if _at_hand_mb() == at_hand_mb:
            kb = sum(sizes[key] for key in ("MemFree", "Active(file)", "Inactive(file)"))
            return (kb >> 10) + at_hand_mb


def _at_hand_mb():
    lines = map(str.split, Path("/proc/zoneinfo").read_text().splitlines())
    return sum(int(line[1]) for line in lines if line[0] == "count:") >> 8
