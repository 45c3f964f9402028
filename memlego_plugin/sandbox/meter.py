# SPDX-License-Identifier: Apache-2.0
"""What a sandbox's QEMUs and pool really hold, by the kernel's count and not the agent's."""

import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen

from typing_extensions import Self

from memlego_plugin import conf
from memlego_plugin.host import procfs
from memlego_plugin.pool import reserve
from memlego_plugin.sandbox import layout
from memlego_plugin.sandbox.sandbox import Sandbox

_PERIOD_S = 0.1
# A write starts the count again, for that descriptor only.
_PEAK = f"""
import os
peak = os.open("{layout.MACHINES_CGROUP}/memory.peak", os.O_RDWR)
os.write(peak, b"0")
input("ready\\n")
print(int(os.pread(peak, 32, 0)) >> 20)
"""


class Meter:
    """Follows the peak while it is entered. The guests must stay running meanwhile."""

    def __init__(self, sandbox: Sandbox, period_s: float = _PERIOD_S) -> None:
        self._period_s = period_s
        self.peak_mb = 0
        guests = sandbox.status()["guests"]
        found = [(procfs.find_qemu(guest["uuid"]), guest["trust_group"]) for guest in guests]
        self._qemus = [pid for pid, _ in found if pid]
        self._regions_from = [pid for pid, group in found if pid and group]
        pool_dir = conf.load([sandbox.paths.config]).pool_dir
        self._mounts = [sandbox.namespace.path(p) for p in (pool_dir, layout.RAM_DISKS_INSIDE)]
        self._reserve = self._mounts[0] / reserve.DIRECTORY
        self._done = threading.Event()

    def held_mb(self) -> int:
        regions = dict(region for pid in self._regions_from for region in _regions(pid))
        files_mb = sum(map(_allocated_bytes, self._mounts), sum(regions.values())) >> 20
        # The kernel does not count a window on memlegofs as shared memory.
        shared_mb = files_mb - (_allocated_bytes(self._reserve) >> 20)
        qemus_mb = sum(procfs.resident_mb(pid, shared_mb) for pid in self._qemus)
        return files_mb + (_free_bytes(self._reserve) >> 20) + qemus_mb

    def __enter__(self) -> Self:
        self._done.clear()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _follow(self) -> None:
        while True:
            self.peak_mb = max(self.peak_mb, self.held_mb())
            if self._done.wait(self._period_s):
                return


class CgroupMeter:
    """The same for the QEMUs and zswap of an emulated host, whose kernel follows the peak."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._command = sandbox.host.command([sys.executable, "-ISc", _PEAK])
        self.peak_mb = 0

    def __enter__(self) -> Self:
        self._process = Popen(self._command, stdin=PIPE, stdout=PIPE, text=True)
        assert self._process.stdout
        self._process.stdout.readline()
        return self

    def __exit__(self, *_: object) -> None:
        self.peak_mb = int(self._process.communicate("\n")[0])


def _allocated_bytes(directory: Path) -> int:
    return sum(file.stat().st_blocks * 512 for file in directory.rglob("*"))


def _free_bytes(mount: Path) -> int:
    return shutil.disk_usage(mount).free if mount.exists() else 0


def _regions(pid: int) -> Iterator[tuple[int, int]]:
    """The inode and the bytes of each trust group's region that a QEMU has open."""
    for fd in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(OSError):
            if fd.readlink().name.startswith("memfd:memlego."):
                file = fd.stat()
                yield file.st_ino, file.st_blocks * 512
