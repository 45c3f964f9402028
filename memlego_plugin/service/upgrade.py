# SPDX-License-Identifier: Apache-2.0
"""What an earlier release has left running on the host."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from memlego_plugin.host import procfs


def end_save_guard(state_dir: Path) -> None:
    """It outlives its agent, and would fail each managed save and shrink other guests' mounts."""
    lock = state_dir / "save-guard.lock"
    for pid in procfs.pids() if lock.exists() else ():
        process = Path(f"/proc/{pid}")
        with suppress(OSError):
            is_guard = (
                b"\0memlego_plugin.service.save_guard\0" in (process / "cmdline").read_bytes()
            )
            if is_guard and any(fd.samefile(lock) for fd in (process / "fd").iterdir()):
                os.kill(pid, signal.SIGKILL)
    with suppress(OSError):
        lock.unlink()
