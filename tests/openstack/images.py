# SPDX-License-Identifier: Apache-2.0
"""Bootable qcow2 images, built from the distribution's packages and cached."""

import shutil
import sys
from pathlib import Path

from memlego_plugin import tools
from memlego_plugin.bundle import sources
from memlego_plugin.sandbox import cache, image, kernels
from tests import storage

HERE = Path(__file__).parent
# An emulator does not speculate, and a busy host can make its timers look broken.
_COMMAND_LINE = "console=ttyS0 quiet mitigations=off no_timer_check tsc=reliable"
_TINY_MODULES = (
    *("virtio_pci", "virtio_blk", "virtio_balloon", "virtio_console", "virtio_scsi"),
    *("virtio_mem", "virtio_net", "ata_piix", "sr_mod", "isofs", "button", "evdev"),
)
_DEBIAN = "cloud-init,dbus,e2fsprogs,ifupdown,linux-image-cloud-amd64,openssh-client,systemd-sysv"
_COMPILER = "dpkg-dev,gcc,libc6-dev,make,pahole,patch,rpm,xz-utils"


def kernel():
    return kernels.fetch(kernels.default_series(), print)


def tiny(with_fio=False):
    """busybox with the daemon and module preinstalled, all in an initramfs. It boots in seconds."""

    def build(directory):
        root, tree = directory / "root", directory / "initramfs"
        _fill_initramfs(tree, directory)
        if with_fio:
            tools.run("cp", "--archive", "--link", storage.programs("fio") / "root", root)
        root.mkdir(exist_ok=True)
        shutil.copy(kernel().vmlinuz, root / "vmlinuz")
        names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
        archive = f"--file={root / 'initrd.img'}"
        tools.run("cpio", "--create", "--format=newc", archive, cwd=tree, feed=names)
        _make_bootable(root, 800 if with_fio else 40, directory / "image.qcow2")

    files = [Path(__file__), HERE / "tiny-init", *sources.SOURCES.rglob("*.[ch]")]
    files += Path(image.__file__).with_name("guest").rglob("*.[ch]")
    return (
        cache.built("tiny" + "-fio" * with_fio, cache.fingerprint([kernel().release], files), build)
        / "image.qcow2"
    )


def tiny_for_uefi():
    """The same kernel and initramfs, behind GRUB on an EFI system partition."""

    def build(directory):
        raw, tiny_raw, menu, grub = (directory / n for n in ("raw", "tiny", "menu", "bootx64.efi"))
        tools.run("qemu-img", "convert", "-O", "raw", tiny(), tiny_raw)
        for name in ("vmlinuz", "initrd.img"):
            dump = f"dump /{name} {name}"
            tools.run("debugfs", "-R", dump, f"tiny?offset={1 << 20}", cwd=directory)
        menu.write_text(f"linux /vmlinuz {_COMMAND_LINE}\ninitrd /initrd.img\nboot\n")
        options = "-O", "x86_64-efi", "-p", "/", "-c", menu, "-o", grub
        tools.run("grub-mkimage", *options, "part_msdos", "fat", "linux", "boot")
        tools.run("truncate", "--size=64M", raw)
        tools.run("sfdisk", raw, feed="2048,,U,*\n")
        partition = "-i", "raw@@1M"
        tools.run("mformat", *partition, "::", cwd=directory)
        tools.run("mmd", *partition, "::efi", "::efi/boot", cwd=directory)
        tools.run("mcopy", *partition, grub, "::efi/boot", cwd=directory)
        tools.run("mcopy", *partition, "vmlinuz", "initrd.img", "::", cwd=directory)
        tools.run("qemu-img", "convert", "-O", "qcow2", raw, directory / "image.qcow2")
        for path in set(directory.iterdir()) - {directory / "image.qcow2"}:
            path.unlink()

    return cache.built("tiny-uefi", tiny().parent.name, build) / "image.qcow2"


def debian(compiler=False):
    """Debian with cloud-init and nothing of MemLego's. /srv/mirror stands in for its network.

    With `compiler`, that has DKMS, headers, a newer kernel and our packages, and gcc is installed.
    """

    def build(directory):
        root = directory / "root"
        suite, mirrors = image.debian_archive()
        tools.run(
            *("unshare", "--mount", "mmdebstrap", "--variant=apt"),
            f"--include={_DEBIAN}{f',{_COMPILER}' * compiler}",
            *(f"--dpkgopt=path-exclude=/usr/share/{each}/*" for each in ("doc", "locale", "man")),
            *(suite, root, *mirrors),
        )
        _fill_mirror(root / "srv/mirror", compiler)
        (root / "etc/apt/sources.list").write_text("deb [trusted=yes] file:/srv/mirror ./\n")
        (root / "etc/default/locale").write_text("LANG=C.UTF-8\n")
        (root / "etc/resolv.conf").write_text("")
        (root / "etc/fstab").write_text("/dev/vda1 / ext4 defaults 0 0\n")
        (root / "etc/cloud/cloud.cfg.d/90-test.cfg").write_text(
            "datasource_list: [ConfigDrive, None]\napt: {preserve_sources_list: true}\n"
            "ssh_genkeytypes: [ed25519]\n"
        )
        _make_bootable(root, 2040, directory / "image.qcow2")

    packaged = [file for file in sources.SOURCES.rglob("*") if file.is_file() and compiler]
    name = "debian-cloud" + "-compiler" * compiler
    version = cache.fingerprint([kernel().release], [Path(__file__), *packaged])
    return cache.built(name, version, build) / "image.qcow2"


def newer_kernel():
    return kernels.fetch(kernels.SERIES[-1], print).release


def _fill_mirror(mirror, compiler):
    packages = ["hello"]
    if compiler:
        packages += ["dkms", "lsb-release", "libelf1", f"linux-image-{newer_kernel()}"]
        for release in (kernel().release, newer_kernel()):
            packages += sources.header_packages(release)
            packages += [p for p in sources.depends(f"linux-headers-{release}") if "compiler" in p]
    mirror.mkdir()
    if compiler:
        memlego = str(Path(sys.executable).with_name("memlego"))
        options = (f"--kernel={kernel().headers.directory}", f"--dir={mirror}", "--deb", "--rpm")
        tools.run(memlego, "bundle", "build", *options)
    tools.run("apt-get", "download", *packages, cwd=mirror)
    (mirror / "Packages").write_text(tools.run("dpkg-scanpackages", ".", cwd=mirror))


def _fill_initramfs(tree, scratch):
    for name in ("bin", "sbin", "modules", "etc/acpi/PWRF"):
        (tree / name).mkdir(parents=True)
    (scratch / "busybox").mkdir()
    sources.unpack(["busybox-static"], scratch / "busybox")
    shutil.copy(next((scratch / "busybox").glob("**/bin/busybox")), tree / "bin")
    sources.build_daemon(tree / "bin")
    image.build_load(tree / "bin")
    kernel().headers.build_module(tree / "memlego.ko")
    for name, text in {
        "init": (HERE / "tiny-init").read_text(),
        "sbin/modprobe": '#!/bin/sh\nexec /bin/insmod /memlego.ko "$2"\n',
        "etc/acpi/PWRF/00000080": "#!/bin/sh\nexec poweroff -f\n",
    }.items():
        (tree / name).write_text(text)
        (tree / name).chmod(0o755)

    base, release = scratch / "base", kernel().release
    (base / "lib/modules").mkdir(parents=True)
    tools.run("cp", "--archive", "--link", kernel().modules, base / "lib/modules")
    tools.run("depmod", "--basedir", base, release)
    image.copy_modules(base, release, _TINY_MODULES, tree / "modules")


def _make_bootable(root, size_mb, qcow2):
    """GRUB before one partition. It boots /vmlinuz, which Debian points at the newest kernel."""
    raw, core = qcow2.with_suffix(".raw"), qcow2.with_name("core")
    (root / "boot/grub").mkdir(parents=True, exist_ok=True)
    (root / "boot/grub/grub.cfg").write_text(
        f"linux /vmlinuz root=/dev/vda1 rw {_COMMAND_LINE}\ninitrd /initrd.img\nboot\n"
    )
    tools.run("truncate", f"--size={size_mb + 1}M", raw)
    tools.run("sfdisk", raw, feed="2048,,L,*\n")
    tools.run("mke2fs", "-q", "-t", "ext4", "-E", "offset=1048576", "-d", root, raw, f"{size_mb}M")
    modules = ("biosdisk", "part_msdos", "ext2", "normal", "linux", "boot")
    tools.run("grub-mkimage", "-O", "i386-pc", "-p", "(hd0,1)/boot/grub", "-o", core, *modules)
    with raw.open("r+b") as disk:
        disk.write(Path("/usr/lib/grub/i386-pc/boot.img").read_bytes()[:440])
        disk.seek(512)
        disk.write(core.read_bytes())
    tools.run("qemu-img", "convert", "-O", "qcow2", raw, qcow2)
    for path in set(qcow2.parent.iterdir()) - {qcow2}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
