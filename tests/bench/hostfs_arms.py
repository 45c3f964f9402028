# SPDX-License-Identifier: Apache-2.0
"""Runs in the emulated host of the hostfs benchmark, and prints each run as a line of JSON."""

import json
import sys
import time
from pathlib import Path

from memlego_plugin import chunks, linux
from memlego_plugin.pool.reserve import Reserve, ReservedWindow
from memlego_plugin.pool.window import Window
from tests.emulated_host import is_inside
from tests.host.windows import PAGE, QEMU, mapped

ARMS = ("tmpfs", "memlegofs")
GRANT_MB = 128
ROUNDS = 21
PASSES = 20

_HOME = Path("/run/hostfs")
_CHUNKS = GRANT_MB // chunks.CHUNK_MB
_PAGES = (GRANT_MB << 20) // PAGE


def _seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _measure(window):
    """Granting and revoking take the steps that an account does."""

    def grant():
        window.back(chunks.first(_CHUNKS))
        window.mark(chunks.first(_CHUNKS))

    def touch(passes):
        for _ in range(passes):
            memory[::PAGE] = memory[::PAGE]

    def revoke():
        window.punch_all_but(0)

    with mapped(window) as memory:
        runs = {"grant": {"ms": 1000 * _seconds(grant)}}
        runs["first touch"] = {"per_second": _PAGES / _seconds(lambda: touch(1))}
        runs["touch"] = {"per_second": PASSES * _PAGES / _seconds(lambda: touch(PASSES))}
        held_mb = window.backed_count() * chunks.CHUNK_MB
        runs["revoke"] = {"ms": 1000 * _seconds(revoke)}
    for work, measures in runs.items():
        print(json.dumps({"work": work, "arm": window.back_end, "held_mb": held_mb, **measures}))


def main():
    if not is_inside():
        sys.exit("this is not an emulated host: run 'make bench B=hostfs'")
    _HOME.mkdir()
    reserve = Reserve(_HOME / "reserve")
    while reserve.step_towards(_CHUNKS):
        pass
    windows = Window(_HOME / "a", _HOME / "a.link"), ReservedWindow(reserve, "b", _HOME / "b.link")
    for window in windows:
        window.create(GRANT_MB, QEMU)
    for index in range(ROUNDS):
        for window in windows[:: (-1) ** index]:
            _measure(window)
    linux.unmount(reserve.mount)


if __name__ == "__main__":
    main()
