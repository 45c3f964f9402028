# SPDX-License-Identifier: Apache-2.0
"""The load of the overcommit benchmark: warm page caches, then Redis peaks that overlap."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from memlego_plugin.sandbox.load import Load, start_redis

GUESTS = ("ash", "beech", "cedar")
RAM_MB = 256
BUDGET_MB = 544
DATA_MB = 112
"""Twice this is about what the budget has left after three idle guests and their QEMUs."""
PEAK_S = 45
FILE_DISK = "files.raw"
"""Has /file, as large as a guest's RAM."""

_STAGGER_S = PEAK_S * 2 / 3
_MOUNT = """
mount -o ro /dev/"$(basename "$(dirname "$(grep -lx files /sys/block/vd*/serial)")")" /mnt
"""


def prepare(sandbox):
    _in_each(lambda name: start_redis(sandbox, name, _MOUNT))


def warm(sandbox):
    """Fill each guest's page cache."""
    _in_each(lambda name: sandbox.run(name, "dd if=/mnt/file of=/dev/null bs=1M", timeout_s=300))


def peaks(sandbox):
    """Give each guest one peak. Returns each one's operations, and the seconds that all took."""
    with ExitStack() as stack:
        loads = {name: stack.enter_context(Load(sandbox, name)) for name in GUESTS}
        for load in loads.values():
            load.do(f"redis-resize {DATA_MB}")
        began = time.monotonic()

        def peak(name):
            # By the clock: demand does not wait for a host that has fallen behind.
            time.sleep(GUESTS.index(name) * _STAGGER_S)
            work = loads[name].do(f"redis-serve {PEAK_S}")
            seconds = time.monotonic() - began
            loads[name].do("redis-flush")
            return work.count, seconds

        counts, ends = zip(*_in_each(peak), strict=True)
    return dict(zip(GUESTS, counts, strict=True)), max(ends)


def _in_each(work):
    with ThreadPoolExecutor(len(GUESTS)) as threads:
        return list(threads.map(work, GUESTS))
