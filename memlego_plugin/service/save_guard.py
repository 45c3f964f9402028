# SPDX-License-Identifier: Apache-2.0
"""Holds up 'virsh managedsave' until the guest's window can be read whole.

libvirt has no hook before a save, and its event comes too late to rely on. But it
creates the image before QEMU reads a byte, and fanotify can make that wait, or
fail. The guard is a process of its own so that saves stay safe without the agent.
"""

import logging
import os
import struct
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from memlego_plugin import conf, linux
from memlego_plugin.errors import MemLegoError
from memlego_plugin.pool.ledger import Ledger
from memlego_plugin.pool.pool import Pool
from memlego_plugin.service import state
from memlego_plugin.service.windows import IMAGE_SUFFIX

LOG = logging.getLogger(__name__)

_EVENT = struct.Struct("=IBBHQii")  # struct fanotify_event_metadata
_RESPONSE = struct.Struct("=iI")
_ALLOW, _DENY = 1, 2


def _lock_path(settings: conf.Settings) -> Path:
    return settings.state_dir / "save-guard.lock"


def start(settings: conf.Settings, files: Sequence[Path]) -> subprocess.Popen[bytes] | None:
    """Start a guard that outlives the caller, unless one runs already."""
    lock = linux.try_lock(_lock_path(settings))
    if lock is None:
        return None
    try:
        # Opens wait from here on, so there is no gap while Python starts.
        opens = linux.intercept_opens(settings.save_dir)
        try:
            return subprocess.Popen(
                [sys.executable, "-m", __name__, str(opens), *files],
                pass_fds=(lock, opens),
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        finally:
            os.close(opens)
    finally:
        os.close(lock)


def _may_write(settings: conf.Settings, image: Path) -> bool:
    name = image.name.removesuffix(IMAGE_SUFFIX)
    try:
        for entry in Ledger(settings.ledger_dir).read().values():
            if entry.name == name and entry.window_mb:

                def stand_in(pool: Pool, uuid: str = entry.uuid) -> None:
                    pool.load()[uuid].freeze()

                state.ask_or_stand_in(settings, "prepare_save", stand_in, uuid=entry.uuid)
    except (MemLegoError, OSError) as error:
        LOG.error("Refusing to save %r: %s", name, error)
        # libvirt would take the empty file for an image.
        with suppress(OSError):
            image.unlink()
        return False
    return True


def _decide(settings: conf.Settings, opens: int, fd: int) -> None:
    allowed = False
    try:
        # An image that is not empty is being read.
        allowed = os.fstat(fd).st_size > 0 or _may_write(
            settings, Path(f"/proc/self/fd/{fd}").readlink()
        )
    finally:
        os.write(opens, _RESPONSE.pack(fd, _ALLOW if allowed else _DENY))
        os.close(fd)


def _main(opens: int, files: Sequence[Path]) -> None:
    logging.basicConfig(format="%(asctime)s save guard %(levelname)s %(message)s")
    settings = conf.load(files)
    while True:
        for *_, fd, _pid in _EVENT.iter_unpack(os.read(opens, 64 * _EVENT.size)):
            threading.Thread(target=_decide, args=(settings, opens, fd)).start()


if __name__ == "__main__":
    _main(int(sys.argv[1]), [Path(name) for name in sys.argv[2:]])
