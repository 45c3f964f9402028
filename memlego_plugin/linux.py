# SPDX-License-Identifier: Apache-2.0
"""System calls that Python's library lacks, and small uses of those it has."""

import ctypes
import fcntl
import os
from pathlib import Path

MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_REMOUNT = 0x20
MS_BIND = 0x1000
MS_REC = 0x4000
MADV_WILLNEED = 3
MADV_COLLAPSE = 25

_MNT_DETACH = 0x2
_FALLOC_FL_KEEP_SIZE = 0x1
_FALLOC_FL_PUNCH_HOLE = 0x2
_SYS_PROCESS_MADVISE = 440
_MADV_PAGEOUT = 21
# One call takes less than 2 GiB.
_MOST_ADVISED_BYTES = 1 << 30
_PR_SET_THP_DISABLE = 41
_CLONE_NEWNET = 0x40000000

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object, about: object = None) -> int:
    result: int = getattr(_libc, name)(*arguments)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}", str(about) if about else None)
    return result


def mount(source: Path | str, target: Path | str, kind: str, flags: int, options: str = "") -> None:
    call(
        "mount",
        os.fsencode(source),
        os.fsencode(target),
        kind.encode(),
        ctypes.c_ulong(flags),
        options.encode(),
        about=target,
    )


def unmount(target: Path) -> None:
    call("umount2", os.fsencode(target), _MNT_DETACH, about=target)


def punch_hole(fd: int, offset: int, length: int) -> None:
    mode = _FALLOC_FL_PUNCH_HOLE | _FALLOC_FL_KEEP_SIZE
    call("fallocate", fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length))


def page_out(pidfd: int, address: int, length: int) -> None:
    """Reclaim a process's pages. Those that have never been written are dropped with no I/O."""
    for offset in range(0, length, _MOST_ADVISED_BYTES):
        advise(pidfd, address + offset, min(length - offset, _MOST_ADVISED_BYTES), _MADV_PAGEOUT)


def advise(pidfd: int, address: int, length: int, advice: int) -> None:
    vector = (ctypes.c_size_t * 2)(address, length)
    number, *rest = map(ctypes.c_long, (_SYS_PROCESS_MADVISE, 1, advice, 0))
    call("syscall", number, ctypes.c_long(pidfd), vector, *rest, about="process_madvise")


def disable_huge_pages() -> None:
    """For this process and all that it starts."""
    call("prctl", _PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def enter_network_namespace(existing: Path | None = None) -> None:
    """A new one, or that of a /proc/PID/ns/net. For this thread and all that it starts."""
    if existing:
        with existing.open("rb") as namespace:
            call("setns", namespace.fileno(), _CLONE_NEWNET, about=existing)
    else:
        call("unshare", _CLONE_NEWNET)


def write_whole(path: Path, text: str) -> None:
    """Whatever fails, the power included, the file has either the old text or the new."""
    draft = path.with_suffix(".new")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fdatasync(file.fileno())
    draft.replace(path)


def write_durably(path: Path, text: str) -> None:
    """The same, and it has the new one for good when this returns."""
    write_whole(path, text)
    directory = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def try_lock(path: Path) -> int | None:
    """A descriptor that holds the lock until it is closed, or None if another does."""
    fd = os.open(path, os.O_RDONLY | os.O_CLOEXEC | os.O_CREAT * (not path.is_dir()), 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd
