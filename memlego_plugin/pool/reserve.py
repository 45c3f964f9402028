# SPDX-License-Identifier: Apache-2.0
"""The pool on memlegofs: one mount that holds its memory ahead of any grant, and windows on it."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from memlego_plugin import chunks, linux
from memlego_plugin.chunks import CHUNK_BYTES
from memlego_plugin.pool.window import MOUNT_FLAGS, Window

FILE_SYSTEM = "memlegofs"
DIRECTORY = "reserve"
"""Its mount point, among the pool's tmpfs mounts."""

# The kernel clears what it adds, and grants wait meanwhile.
_STEP_CHUNKS = 32


def is_loaded() -> bool:
    return FILE_SYSTEM in Path("/proc/filesystems").read_text().split()


def keeps_every_write() -> bool:
    """The first release has no version, and loses what QEMU loads outside the grants."""
    return Path(f"/sys/module/{FILE_SYSTEM}/version").exists()


class Reserve:
    """Methods may block, and are safe to call from any thread. Failures are OSErrors."""

    def __init__(self, mount: Path) -> None:
        """Mounts it, empty, unless an earlier agent has."""
        self.mount = mount
        self._lock = threading.Lock()
        mount.mkdir(mode=0o711, exist_ok=True)
        if not mount.is_mount():
            linux.mount("memlego", mount, FILE_SYSTEM, MOUNT_FLAGS, "size=0")

    def counts(self) -> tuple[int, int]:
        """Its chunks, and how many of them are granted."""
        stats = os.statvfs(self.mount)
        per_chunk = CHUNK_BYTES // stats.f_frsize
        return stats.f_blocks // per_chunk, (stats.f_blocks - stats.f_bfree) // per_chunk

    def step_towards(self, free: int) -> bool:
        """Move towards having that many chunks beyond those granted. Returns whether it has."""
        with self._lock:
            total, granted = self.counts()
            wanted = min(granted + free, total + _STEP_CHUNKS)
            if wanted != total:
                self._resize(wanted)
            return wanted != total

    @contextmanager
    def with_free(self, count: int) -> Iterator[None]:
        """A grant does not wait for the reserve to have caught up with the pool."""
        with self._lock:
            total, granted = self.counts()
            if granted + count > total:
                self._resize(granted + count)
            yield

    def _resize(self, count: int) -> None:
        linux.mount(
            "", self.mount, "", MOUNT_FLAGS | linux.MS_REMOUNT, f"size={count * CHUNK_BYTES}"
        )


class ReservedWindow(Window):
    """A read outside its chunks takes no memory, and a write there takes none of the reserve."""

    back_end = FILE_SYSTEM
    fills_when_read = False
    _faulted_bytes = 1

    def __init__(self, reserve: Reserve, name: str, link: Path) -> None:
        super().__init__(reserve.mount / name, link)
        self._reserve = reserve

    def exists(self) -> bool:
        return self.path.exists()

    def back(self, wanted: int) -> None:
        with self._reserve.with_free(self._count_holes(wanted)):
            super().back(wanted)

    def mark(self, unused: int) -> None:
        """They show already."""

    def stray_pages(self) -> int | None:
        with suppress(OSError):
            return int(os.getxattr(self.path, "user.memlego.stray_pages"))
        return None

    def _count_holes(self, among: int) -> int:
        """A write outside the grants may have backed some of them."""
        starts = (n * CHUNK_BYTES for run in chunks.to_runs(among) for n in range(*run))
        with self._open() as fd:
            return sum(os.lseek(fd, start, os.SEEK_HOLE) == start for start in starts)

    def _make_home(self, size_mb: int) -> None:
        self._mount.mkdir(mode=0o711, exist_ok=True)

    def _remove_home(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._mount)
