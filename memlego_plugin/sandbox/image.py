# SPDX-License-Identifier: Apache-2.0
"""What a sandbox guest boots: a small Debian, with this checkout's daemon and module."""

import lzma
import os
import platform
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from memlego_plugin import tools
from memlego_plugin.bundle.archive import VERSION
from memlego_plugin.bundle.sources import SOURCES, VAULT, build_daemon, install_library
from memlego_plugin.errors import MemLegoError
from memlego_plugin.sandbox import cache, kernels
from memlego_plugin.sandbox.kernels import Kernel

_GUEST = Path(__file__).with_name("guest")
_PACKAGES = (
    "busybox-static",
    "dropbear-bin",
    "earlyoom",
    "iperf3",
    "iproute2",
    "kmod",
    "memcached",
    "mount",
    "nftables",
    "procps",
    "redis-server",
)
_DISK_SIZE = "2G"


@dataclass(frozen=True)
class Image:
    directory: Path

    @property
    def vmlinuz(self) -> Path:
        return self.directory / "vmlinuz"

    @property
    def initramfs(self) -> Path:
        return self.directory / "initramfs"

    @property
    def disk(self) -> Path:
        return self.directory / "root.raw"


def build(series: str, progress: cache.Progress) -> Image:
    kernel = kernels.fetch(series, progress)
    debian = _debian(progress)

    def assemble(directory: Path) -> None:
        progress(f"Building the guest image for kernel {series}")
        image, root = Image(directory), directory / "root"
        # Hard links: what is added below never writes into a file of the base.
        tools.run("cp", "--archive", "--link", debian, root)
        _add_kernel(root, kernel)
        _add_programs(root)
        _pack_initramfs(root, kernel, image.initramfs)
        tools.run("mke2fs", "-q", "-t", "ext4", "-d", root, image.disk, _DISK_SIZE)
        shutil.copy(kernel.vmlinuz, image.vmlinuz)
        shutil.rmtree(root)
        for file in directory.iterdir():
            file.chmod(0o444)

    sources = [f for tree in (SOURCES, _GUEST) for f in tree.rglob("*") if f.is_file()]
    version = cache.fingerprint([str(kernel.vmlinuz), str(debian)], [*sources, Path(__file__)])
    return Image(cache.built(f"image-{series}", version, assemble))


def build_load(directory: Path) -> None:
    flags = ("-O2", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE", "-static")
    tools.run("cc", *flags, "-o", directory / "memlego-load", *_GUEST.glob("load/*.c"))
    includes = f"-I{SOURCES}/lib", f"-I{SOURCES}/include"
    sources = *_GUEST.glob("net/*.c"), *SOURCES.glob("lib/*.c")
    tools.run("cc", *flags, *includes, "-o", directory / "memlego-net", *sources)


def debian_archive() -> tuple[str, list[str]]:
    """This machine's suite, and where apt gets it."""
    system = platform.freedesktop_os_release()
    if system["ID"] != "debian" or platform.machine() != "x86_64":
        raise MemLegoError(
            f"the sandbox cannot build guests on {system['PRETTY_NAME']} ({platform.machine()}): "
            "use Debian on x86-64"
        )
    fields = "deb $(REPO_URI) $(RELEASE) main"
    listed = tools.run("apt-get", "indextargets", "--format", fields, "Origin: Debian")
    return system["VERSION_CODENAME"], sorted(set(listed.splitlines()))


def _debian(progress: cache.Progress) -> Path:
    suite, mirrors = debian_archive()

    def bootstrap(directory: Path) -> None:
        progress("Building the guests' root file system from Debian's packages")
        tools.run(
            "mmdebstrap",
            "--variant=essential",
            "--skip=chroot/mount",
            f"--include={','.join(_PACKAGES)}",
            "--dpkgopt=path-exclude=/usr/share/doc/*",
            "--dpkgopt=path-exclude=/usr/share/locale/*",
            "--dpkgopt=path-exclude=/usr/share/man/*",
            '--customize-hook=chroot "$1" usermod --shell /bin/sh root',
            suite,
            directory / "root",
            *mirrors,
        )

    return cache.built("debian", cache.fingerprint([suite, *_PACKAGES]), bootstrap) / "root"


def _add_kernel(root: Path, kernel: Kernel) -> None:
    modules = root / "usr/lib/modules" / kernel.release
    modules.parent.mkdir(exist_ok=True)
    tools.run("cp", "--archive", "--link", kernel.modules, modules)
    kernel.headers.build_module(modules / "memlego.ko")
    kernel.headers.build_module(modules / f"{VAULT.name}.ko", module=VAULT)
    tools.run("depmod", "--basedir", root, kernel.release)


def _add_programs(root: Path) -> None:
    build_daemon(root / "usr/sbin")
    tools.run("install", SOURCES / "install/memlego-guest", root / "usr/sbin")
    for part in ("lib", "vault"):
        install_library(root, VERSION, part)
    build_load(root / "usr/bin")
    tools.run("cp", "--recursive", "--remove-destination", f"{_GUEST}/rootfs/.", root)
    (root / "etc/dropbear").mkdir(exist_ok=True)
    for applet in tools.run(str(root / "usr/bin/busybox"), "--list").split():
        if not any(os.path.lexists(root / "usr" / place / applet) for place in ("bin", "sbin")):
            (root / "usr/bin" / applet).symlink_to("busybox")


def copy_modules(root: Path, release: str, names: Sequence[str], into: Path) -> None:
    """With those that they need, numbered in the order in which insmod must load them."""
    query = ("--dirname", str(root), "--set-version", release, "--show-depends", "--all")
    needed = tools.run("modprobe", "--config=/dev/null", *query, *names).splitlines()
    files = dict.fromkeys(line.removeprefix("insmod ").strip() for line in needed if "/" in line)
    for order, file in enumerate(files):
        data = Path(file).read_bytes()
        (into / f"{order:02}.ko").write_bytes(
            lzma.decompress(data) if file.endswith("xz") else data
        )


def _pack_initramfs(root: Path, kernel: Kernel, archive: Path) -> None:
    tree = root.with_name("initramfs.d")
    tree.mkdir()
    shutil.copy(root / "usr/bin/busybox", tree)
    shutil.copy(_GUEST / "initramfs-init", tree / "init")
    copy_modules(root, kernel.release, ("virtio_pci", "virtio_blk"), tree)
    pack_cpio(tree, archive)
    shutil.rmtree(tree)


def pack_cpio(tree: Path, archive: Path) -> None:
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    tools.run("cpio", "--create", "--format=newc", f"--file={archive}", cwd=tree, feed=names)
