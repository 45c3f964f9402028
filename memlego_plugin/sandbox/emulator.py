# SPDX-License-Identifier: Apache-2.0
"""Booting an emulated host, for what must not be done to the machine: swap, cgroups and modules.

It runs Debian's generic kernel on the machine's own files, which it cannot change, so MemLego and
its Python are at their usual paths. It caches those files, so it does not see them change.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from memlego_plugin import tools
from memlego_plugin.bundle import sources
from memlego_plugin.sandbox import cache, image, kernels
from memlego_plugin.sandbox.kernels import Kernel

MARK = "memlego_emulated_host=1"
"""On its kernel's command line."""
UNCACHED_DISK = "if=virtio,format=raw,cache=none,aio=native"

# Without erms and fsrm, and booting on one CPU, for the reasons given in domain.py.
_CPU = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+aes,+rdrand,+svm,+npt"
_COMMAND_LINE = "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check tsc=reliable maxcpus=1"
_BOOT_MODULES = (
    *("virtio_pci", "virtio_blk", "virtio_console", "virtio_net", "virtio_rng"),
    *("9pnet_virtio", "9p", "overlay"),
    *("crc32c_generic", "ext4", "kvm_amd", "tun", "bridge"),
)


def kernel(series: str, progress: cache.Progress = print) -> Kernel:
    """With its headers. The cloud kernel of the guests lacks 9p."""
    if series == kernels.DEBUG:
        return kernels.fetch(series, progress)
    if series in kernels.OTHER_SUITES:
        own = kernels.fetch_from_suite(series, "amd64", progress)
        tools.run("depmod", "--basedir", own.root, own.release)
        return own

    def unpack(root: Path) -> None:
        release = kernels.latest_release(series, "amd64")
        progress(f"Fetching kernel {release}")
        sources.unpack([f"linux-image-{release}", *sources.header_packages(release)], root)
        if not (root / "lib").exists():
            (root / "lib").symlink_to("usr/lib")
        tools.run("depmod", "--basedir", root, release)

    return Kernel.under(cache.built(f"kernel-host-{series}", "1", unpack))


def pack_initramfs(archive: Path, own: Kernel, start: str, modules: Sequence[str] = ()) -> None:
    """`start` is a shell script. The host powers off when that ends."""
    tree = archive.with_suffix(".d")
    shutil.rmtree(tree, ignore_errors=True)
    tree.mkdir()
    shutil.copy(next(cache.package("busybox-static").glob("**/bin/busybox")), tree)
    shutil.copyfile(Path(__file__).with_name("emulated-host-init"), tree / "init")
    (tree / "init").chmod(0o755)
    (tree / "start").write_text(start)
    offered = {file.name.split(".")[0].replace("-", "_") for file in own.modules.rglob("*.ko*")}
    wanted = [name for name in (*_BOOT_MODULES, *modules) if name in offered]
    image.copy_modules(own.root, own.release, wanted, tree)
    image.pack_cpio(tree, archive)
    shutil.rmtree(tree)


def command(own: Kernel, initramfs: Path, ram_mb: int, command_line: str = "") -> list[str]:
    """With the console on standard output. The caller adds disks and ports."""
    sharing = "security_model=none,readonly=on,multidevs=remap"
    return [
        tools.find("qemu-system-x86_64"),
        *("-accel", "tcg", "-cpu", _CPU, "-m", str(ram_mb)),
        *("-kernel", str(own.vmlinuz), "-initrd", str(initramfs)),
        *("-append", f"{_COMMAND_LINE} {MARK} {command_line}"),
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"),
        *("-virtfs", f"local,path=/,mount_tag=machine,{sharing}"),
        *("-device", "virtio-rng"),
    ]
