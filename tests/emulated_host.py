# SPDX-License-Identifier: Apache-2.0
"""An emulated host that tests run scripts in. It has no network.

with boot(directory, guest_kernels=["6.1"]) as host:
    host.run("uname -r")
    host.run_module("tests.something")  # may call up(Sandbox(SCRATCH / "box"), plan, "kvm")
"""

import json
import select
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from memlego_plugin import tools
from memlego_plugin.errors import MemLegoError
from memlego_plugin.sandbox import cache, emulator, image, kernels
from memlego_plugin.sandbox.files import write_swap_disk
from memlego_plugin.sandbox.kernels import Kernel
from tests import stack

SCRATCH = Path("/scratch")
"""Inside: an ext4 disk, for sandboxes and whatever else is large."""
SWAP_DISK = Path("/dev/vdb")
"""Inside: uncached, and ready for swapon."""

_HERE = Path(__file__).resolve().parent
_SCRATCH_SIZE = "16G"
_BOOT_S = 180.0
_NUDGE_S = 1.0


class EmulatedHost:
    def __init__(self, port: socket.socket, console: Path) -> None:
        self.console = console
        self._port = port
        self._pending = b""

    def run(
        self, script: str, timeout_s: float = 300, on_output: Callable[[str], None] | None = None
    ) -> str:
        """The output of a shell script, which must succeed. After a timeout the host is lost."""
        self._port.sendall(f"{json.dumps(script)}\n".encode())
        return self._answer(repr(script), timeout_s, on_output)

    def run_module(
        self,
        module: str,
        *arguments: str | Path,
        timeout_s: float = 300,
        on_output: Callable[[str], None] | None = None,
    ) -> str:
        """The same for `python -m`, in this checkout."""
        command = [sys.executable, "-u", "-m", module, *map(str, arguments)]
        return self.run(shlex.join(command), timeout_s, on_output)

    def _answer(self, what: str, timeout_s: float, on_output: Callable[[str], None] | None) -> str:
        deadline, output = time.monotonic() + timeout_s, ""
        try:
            while "output" in (message := self._receive(deadline)):
                output += message["output"]
                if on_output:
                    on_output(message["output"])
        except OSError as error:
            # Or a late answer would be taken for that of the next script.
            self._port.close()
            tail = "\n".join(self.console.read_text(errors="replace").splitlines()[-60:])
            raise MemLegoError(
                f"the emulated host did not finish {what}: {error}. Its console ends:\n{tail}"
            ) from None
        if message["status"]:
            raise MemLegoError(
                f"{what} failed in the emulated host with status {message['status']}:\n"
                f"{output[-2000:]}{message['errors'][-8000:]}"
            )
        return output

    def _receive(self, deadline: float) -> dict:
        while b"\n" not in self._pending:
            if time.monotonic() > deadline:
                raise TimeoutError("the time is up")
            if not select.select([self._port], [], [], _NUDGE_S)[0]:
                # An interrupt, which wakes a host whose emulator has lost one.
                self._port.sendall(b"\n")
                continue
            if not (data := self._port.recv(1 << 16)):
                raise ConnectionError("it has stopped")
            self._pending += data
        line, _, self._pending = self._pending.partition(b"\n")
        return json.loads(line)


def is_inside() -> bool:
    """For code that would harm a real host."""
    return emulator.MARK in Path("/proc/cmdline").read_text().split()


@contextmanager
def boot(
    directory: Path,
    *,
    own: Kernel | None = None,
    nodes: int = 1,
    ram_mb: int = 3072,
    swap_mb: int = 2048,
    guest_kernels: Sequence[str] = (),
    files: Sequence[Path] = (),
    command_line: str = "",
    progress: cache.Progress = print,
) -> Iterator[EmulatedHost]:
    """Its disks go under `directory`, which must not be in RAM, and are deleted at the end.

    Sandboxes inside can use the series in `guest_kernels`, whose images are built out here.
    `files` are copied to SCRATCH. `command_line` is added to the kernel's.
    Each of the NUMA `nodes` has a CPU. With two, QEMU 7.2 locks up within minutes of running KVM.
    """
    own = own or emulator.kernel(kernels.default_series(), progress)
    images = [image.build(series, progress).directory for series in guest_kernels]
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        home = Path(
            cleanup.enter_context(tempfile.TemporaryDirectory(prefix="host-", dir=directory))
        )
        emulator.pack_initramfs(home / "initramfs", own, _start_script(own, images))
        _write_disks(home, images, files, swap_mb)
        ours, theirs = socket.socketpair()
        cleanup.enter_context(ours)
        ours.settimeout(_BOOT_S)
        with theirs, (home / "console.log").open("ab") as console:
            qemu = subprocess.Popen(
                [
                    *emulator.command(own, home / "initramfs", ram_mb, command_line),
                    *_topology(nodes, ram_mb),
                    *_devices(theirs.fileno()),
                ],
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                pass_fds=[theirs.fileno()],
            )
        cleanup.callback(qemu.wait)
        cleanup.callback(qemu.kill)
        host = EmulatedHost(ours, home / "console.log")
        host._answer("booting", _BOOT_S, None)
        yield host


def _topology(nodes: int, ram_mb: int) -> list[str]:
    options = ["-smp", f"sockets={nodes}"]
    for node in range(nodes if nodes > 1 else 0):
        options += ["-object", f"memory-backend-ram,id=ram{node},size={ram_mb // nodes}M"]
        options += ["-numa", f"node,cpus={node},memdev=ram{node}"]
    return options


def _devices(port_fd: int) -> list[str]:
    disk = emulator.UNCACHED_DISK
    return [
        *("-drive", f"file=scratch.raw,{disk},cache.no-flush=on"),
        *("-drive", f"file=swap.raw,{disk}"),
        *("-chardev", f"socket,id=port,fd={port_fd}"),
        *("-device", "virtio-serial", "-device", "virtserialport,chardev=port"),
    ]


def _start_script(own: Kernel, images: Sequence[Path]) -> str:
    commands = [
        ["mkdir", "-p", "/lib/modules", SCRATCH],
        ["mount", "-t", "ext4", "-o", "noatime", "/dev/vda", SCRATCH],
        ["rm", "-rf", f"/lib/modules/{own.release}"],
        ["ln", "-s", own.modules, "/lib/modules/"],
        ["hostname", "localhost"],
        ["ip", "link", "set", "lo", "up"],
    ]
    # A sandbox links to its image if both are on one disk, and otherwise copies it for each guest.
    for each in images:
        commands += [["rm", "-r", each], ["ln", "-s", SCRATCH / each.parent.name, each]]
    settings = {"HOME": Path.home(), "MEMLEGO_CACHE_DIR": cache.directory(), "LANG": "C.UTF-8"}
    settings["MEMLEGO_STACK"] = stack.NAME
    commands += [
        ["export", f"PYTHONPATH={_HERE.parent}", *(f"{k}={v}" for k, v in settings.items())],
        ["cd", _HERE.parent],
        ["exec", sys.executable, "-m", "tests.emulated_host_server"],
    ]
    return "".join(f"{shlex.join(map(str, command))}\n" for command in commands)


def _write_disks(home: Path, images: Sequence[Path], files: Sequence[Path], swap_mb: int) -> None:
    tree = home / "scratch.d"
    tree.mkdir()
    for each in images:
        tools.run("cp", "--archive", "--sparse=always", each, tree / each.parent.name)
    for file in files:
        tools.run("cp", "--archive", "--sparse=always", file, tree)
    # The file is all holes, so there is nothing for the host to zero while it is being measured.
    options = ("-q", "-t", "ext4", "-O", "^has_journal", "-E", "lazy_itable_init=0", "-d", tree)
    tools.run("mke2fs", *options, home / "scratch.raw", _SCRATCH_SIZE)
    shutil.rmtree(tree)
    write_swap_disk(home / "swap.raw", swap_mb)
