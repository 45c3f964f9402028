# SPDX-License-Identifier: Apache-2.0
"""An emulated host, for what must not be done to the machine itself: swap, cgroups, modules, KVM.

It runs Debian's generic kernel on the machine's own files, which it cannot change, so this
checkout and its Python are at their usual paths. It has no network. Files must not change on the
machine while it runs, as it caches them.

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
from memlego_plugin.bundle import sources
from memlego_plugin.errors import MemLegoError
from memlego_plugin.sandbox import cache, image, kernels
from memlego_plugin.sandbox.files import write_swap_disk
from memlego_plugin.sandbox.kernels import Kernel
from tests import debian, stack

SCRATCH = Path("/scratch")
"""Inside: an ext4 disk, for sandboxes and whatever else is large."""
SWAP_DISK = Path("/dev/vdb")
"""Inside: uncached, and ready for swapon."""

_HERE = Path(__file__).resolve().parent
# Without erms and fsrm, and booting on one CPU, for the reasons given in sandbox/domain.py.
_CPU = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+aes,+rdrand,+svm,+npt"
_COMMAND_LINE = "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check tsc=reliable maxcpus=1"
_MARK = "memlego_emulated_host=1"
_BOOT_MODULES = (
    *("virtio_pci", "virtio_blk", "virtio_console", "virtio_rng"),
    *("9pnet_virtio", "9p", "overlay"),
    *("crc32c_generic", "ext4", "kvm_amd", "tun", "bridge"),
)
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
    return _MARK in Path("/proc/cmdline").read_text().split()


def kernel(series: str, progress: cache.Progress = print) -> Kernel:
    """With its headers. The cloud kernel of the guests lacks 9p."""

    if series == kernels.DEBUG:
        return kernels.fetch(series, progress)

    def unpack(root: Path) -> None:
        release = kernels.latest_release(series, "amd64")
        progress(f"Fetching kernel {release}")
        sources.unpack([f"linux-image-{release}", *sources.header_packages(release)], root)
        if not (root / "lib").exists():
            (root / "lib").symlink_to("usr/lib")
        tools.run("depmod", "--basedir", root, release)

    return Kernel.under(cache.built(f"kernel-host-{series}", "1", unpack))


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
    own = own or kernel(kernels.default_series(), progress)
    images = [image.build(series, progress).directory for series in guest_kernels]
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        home = Path(
            cleanup.enter_context(tempfile.TemporaryDirectory(prefix="host-", dir=directory))
        )
        _pack_initramfs(home, own, _start_script(own, images))
        _write_disks(home, images, files, swap_mb)
        ours, theirs = socket.socketpair()
        cleanup.enter_context(ours)
        ours.settimeout(_BOOT_S)
        with theirs, (home / "console.log").open("ab") as console:
            qemu = subprocess.Popen(
                [
                    tools.find("qemu-system-x86_64"),
                    *("-accel", "tcg", "-cpu", _CPU, "-m", str(ram_mb)),
                    *_topology(nodes, ram_mb),
                    *("-kernel", own.vmlinuz, "-initrd", "initramfs"),
                    *("-append", f"{_COMMAND_LINE} {_MARK} {command_line}"),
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
    disk = "if=virtio,format=raw,cache=none,aio=native"
    sharing = "security_model=none,readonly=on,multidevs=remap"
    return [
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"),
        *("-virtfs", f"local,path=/,mount_tag=machine,{sharing}"),
        *("-drive", f"file=scratch.raw,{disk},cache.no-flush=on"),
        *("-drive", f"file=swap.raw,{disk}"),
        *("-chardev", f"socket,id=port,fd={port_fd}"),
        *("-device", "virtio-serial", "-device", "virtserialport,chardev=port"),
        *("-device", "virtio-rng"),
    ]


def _start_script(own: Kernel, images: Sequence[Path]) -> str:
    commands = [
        ["mkdir", "-p", "/lib/modules"],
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


def _pack_initramfs(home: Path, own: Kernel, start_script: str) -> None:
    tree = home / "initramfs.d"
    tree.mkdir()
    shutil.copy(next(debian.unpacked("busybox-static").glob("**/bin/busybox")), tree)
    shutil.copy(_HERE / "emulated-host-init", tree / "init")
    (tree / "start").write_text(start_script)
    offered = {file.name.split(".")[0].replace("-", "_") for file in own.modules.rglob("*.ko*")}
    image.copy_modules(own.root, own.release, [m for m in _BOOT_MODULES if m in offered], tree)
    image.pack_cpio(tree, home / "initramfs")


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
