# SPDX-License-Identifier: Apache-2.0
"""A guest's window: a sparse file on a tmpfs with room for all of it, so that no touch fails."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from memlego_plugin import chunks, linux
from memlego_plugin.chunks import CHUNK_BYTES

MOUNT_FLAGS = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC
_PAGE_BYTES = 4096


class Window:
    """Chunk sets are those of `memlego_plugin.chunks`. Failures are OSErrors."""

    back_end = "tmpfs"
    fills_when_read = True
    _faulted_bytes = CHUNK_BYTES
    """How much of a chunk must be touched for all of it to be mapped."""

    def __init__(self, mount: Path, link: Path) -> None:
        self._mount = mount
        self._link = link
        self.path = mount / "window"

    def exists(self) -> bool:
        return self._mount.is_mount() and self.path.exists()

    def size_mb(self) -> int:
        return self.path.stat().st_size >> 20

    def create(self, size_mb: int, owner: tuple[int, int]) -> None:
        """Make whatever is missing, and keep what the window holds."""
        self._make_home(size_mb)
        with self._open(os.O_CREAT) as fd:
            os.ftruncate(fd, size_mb << 20)
            os.fchown(fd, *owner)
        if not (self._link.is_symlink() and self._link.readlink() == self.path):
            self._link.unlink(missing_ok=True)
            self._link.symlink_to(self.path)

    def remove(self) -> None:
        self._link.unlink(missing_ok=True)
        # A copy of the mount in another QEMU's namespace must not keep the memory.
        self.path.unlink(missing_ok=True)
        self._remove_home()

    def backed_count(self) -> int:
        return -(-self.path.stat().st_blocks * 512 // CHUNK_BYTES)

    def backed(self) -> int:
        found = offset = 0
        with self._open() as fd:
            try:
                while True:
                    chunk = os.lseek(fd, offset, os.SEEK_DATA) // CHUNK_BYTES
                    found |= 1 << chunk
                    offset = (chunk + 1) * CHUNK_BYTES
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
        return found

    def back(self, wanted: int) -> None:
        """Put memory behind chunks. What they hold already is kept."""
        with self._open() as fd:
            for start, end in chunks.to_runs(wanted):
                os.posix_fallocate(fd, start * CHUNK_BYTES, (end - start) * CHUNK_BYTES)

    def mark(self, unused: int) -> None:
        """Make new chunks show in `backed`: tmpfs calls a page a hole until it is written."""
        with self._open() as fd:
            for start, end in chunks.to_runs(unused):
                for chunk in range(start, end):
                    os.pwrite(fd, b"\0", chunk * CHUNK_BYTES)

    def map_into(self, pid: int, start: int, wanted: int) -> None:
        """By reading the process's memory, as no madvise that populates works from outside."""
        with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
            for first, end in chunks.to_runs(wanted):
                for chunk in range(first, end):
                    os.pread(memory.fileno(), self._faulted_bytes, start + chunk * CHUNK_BYTES)

    def punch_all_but(self, kept: int) -> None:
        """The pages go back to the host's kernel, which zeroes them for their next owner."""
        with self._open() as fd:
            count = max(os.fstat(fd).st_size // CHUNK_BYTES, chunks.MAX_CHUNKS)
            for start, end in chunks.to_runs(chunks.first(count) & ~kept):
                linux.punch_hole(fd, start * CHUNK_BYTES, (end - start) * CHUNK_BYTES)

    def looks_blank(self, among: int) -> int:
        """The chunks whose first page is zeros. That is a hint, as a write may come at any time."""
        with self._open() as fd:
            return sum(
                1 << chunk
                for start, end in chunks.to_runs(among)
                for chunk in range(start, end)
                if os.pread(fd, _PAGE_BYTES, chunk * CHUNK_BYTES) == bytes(_PAGE_BYTES)
            )

    def stray_pages(self) -> int | None:
        """How many ungranted pages have been touched, where that is known."""
        return None

    def _make_home(self, size_mb: int) -> None:
        self._mount.mkdir(mode=0o711, exist_ok=True)
        flags = MOUNT_FLAGS | linux.MS_REMOUNT * self._mount.is_mount()
        options = f"size={size_mb}m,nr_inodes=2,mode=0711"
        linux.mount("memlego", self._mount, "tmpfs", flags, options)

    def _remove_home(self) -> None:
        if self._mount.is_mount():
            linux.unmount(self._mount)
        if self._mount.exists():
            self._mount.rmdir()

    @contextmanager
    def _open(self, flags: int = 0) -> Iterator[int]:
        fd = os.open(self.path, os.O_RDWR | os.O_NOFOLLOW | os.O_CLOEXEC | flags, 0o600)
        try:
            yield fd
        finally:
            os.close(fd)
