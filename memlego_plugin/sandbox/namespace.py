# SPDX-License-Identifier: Apache-2.0
"""A sandbox's mount and network namespaces, and the processes that live in them."""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from memlego_plugin import linux, tools
from memlego_plugin.errors import MemLegoError, UnavailableError
from memlego_plugin.host import procfs
from memlego_plugin.sandbox import inside, layout
from memlego_plugin.sandbox.layout import Layout

_ENTER_S = 0.005
_EXIT_S = 30.0


class Namespace:
    """Lasts as long as any of its processes, and takes its mounts with it."""

    def __init__(self, paths: Layout) -> None:
        self._paths = paths

    def has(self, pid: int) -> bool:
        """By what the process sees, since pids and namespace numbers are both reused."""
        try:
            return Path(f"/proc/{pid}/root{layout.GUESTS_INSIDE}").samefile(self._paths.guests)
        except OSError:
            return False

    def members(self) -> list[int]:
        return list(filter(self.has, procfs.pids()))

    def create(self, accel: str) -> None:
        unshare = [tools.find("unshare"), "--mount", "--net", "--propagation=private"]
        log = self._paths.logs / "namespace.log"
        with log.open("w") as errors:
            holder = subprocess.Popen(
                [*unshare, sys.executable, "-m", inside.__name__, self._paths.root, accel],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd="/",
                start_new_session=True,
            )
        assert holder.stdout
        with holder.stdout:
            if holder.stdout.readline().decode().strip() != inside.READY:
                raise MemLegoError(f"cannot set up the sandbox's namespaces:\n{log.read_text()}")

    def enter(self, mounts: bool = True) -> list[str]:
        """What to put before a command to run it inside."""
        return [tools.find("nsenter"), f"--target={self._oldest()}", "--net", *["--mount"] * mounts]

    def command(self, argv: Sequence[str]) -> list[str]:
        return [*self.enter(), "--", *argv]

    def path(self, inside_path: Path) -> Path:
        """How to reach, from here, a file as it is seen inside."""
        return Path(f"/proc/{self._oldest()}/root{inside_path}")

    def spawn(self, command: list[str], log: Path, pid_file: Path) -> subprocess.Popen[bytes]:
        """Start a daemon that outlives us. Returns once it is inside."""
        with log.open("ab") as output:
            process = subprocess.Popen(
                [*self.enter(), *command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                umask=0o022,
                # Or khugepaged would refill the balloons, and that knob is the machine's.
                preexec_fn=linux.disable_huge_pages,  # noqa: PLW1509 - one system call
            )
        pid_file.write_text(f"{process.pid}\n")
        while not self.has(process.pid) and process.poll() is None:
            time.sleep(_ENTER_S)
        return process

    def runs(self, pid_file: Path) -> bool:
        try:
            return self.has(int(pid_file.read_text()))
        except (OSError, ValueError):
            return False

    def destroy(self) -> None:
        while members := self.members():
            for pid in members:
                with suppress(ProcessLookupError):
                    self._kill(pid)

    def _oldest(self) -> int:
        """Of the members, as the one most likely to be there a moment from now."""
        ages = {pid: age for pid in self.members() if (age := procfs.start_time(pid))}
        if not ages:
            raise UnavailableError(
                f"no sandbox is up in {self._paths.root}: run 'memlego sandbox up'"
            )
        return min(ages, key=ages.__getitem__)

    def _kill(self, pid: int) -> None:
        process = os.pidfd_open(pid)
        try:
            # Asked again, now that the pid cannot pass to another process.
            if self.has(pid):
                signal.pidfd_send_signal(process, signal.SIGKILL)
                if not select.select([process], [], [], _EXIT_S)[0]:
                    raise MemLegoError(f"process {pid} of the sandbox does not die")
        finally:
            os.close(process)
