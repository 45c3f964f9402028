# SPDX-License-Identifier: Apache-2.0
"""The first process of a sandbox: sets up its new namespaces, then holds them open."""

import os
import sys
from pathlib import Path

from memlego_plugin import linux, tools
from memlego_plugin.sandbox import layout
from memlego_plugin.sandbox.layout import Layout

READY = "ready"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "net/tun", "pts")


def _bind(source: Path, target: Path) -> None:
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        (target.mkdir if source.is_dir() else target.touch)()
    linux.mount(source, target, "", linux.MS_BIND | linux.MS_REC)


def _tmpfs(target: Path, mode: str = "0755") -> None:
    target.mkdir(exist_ok=True)
    linux.mount("sandbox", target, "tmpfs", linux.MS_NOSUID, f"mode={mode}")


def _private_dev(kvm: bool) -> None:
    """libvirt probes /dev/kvm if it is there, even for guests that will not use it."""
    dev = Path("/run/dev")
    _tmpfs(dev)
    has_vhost = kvm and Path("/dev/vhost-net").exists()
    for name in (*_DEVICES, *["kvm"] * kvm, *["vhost-net"] * has_vhost):
        real, copy = Path("/dev", name), dev / name
        if real.is_dir():
            _bind(real, copy)
        else:
            copy.parent.mkdir(exist_ok=True)
            os.mknod(copy, real.stat().st_mode, real.stat().st_rdev)
            copy.chmod(0o666)
    (dev / "fd").symlink_to("/proc/self/fd")
    _tmpfs(dev / "shm", "1777")
    _bind(dev, Path("/dev"))


def add_qemu_user() -> None:
    """libvirtd wants it, and the package that would add it also starts system services."""
    uid, gid = layout.qemu_ids()
    for name, line in (
        ("passwd", f"{layout.QEMU_USER}:x:{uid}:{gid}::/nonexistent:/usr/sbin/nologin\n"),
        ("group", f"{layout.QEMU_USER}:x:{gid}:\n"),
    ):
        real, copy = Path("/etc", name), Path("/run", name)
        copy.write_text(f"{real.read_text().rstrip()}\n{line}")
        _bind(copy, real)


def mount_run_sys_and_dev(kvm: bool) -> None:
    """What any private libvirtd needs of a new mount namespace."""
    # A new /run also hides the machine's D-Bus, and a new /sys its cgroups.
    _tmpfs(Path("/run"))
    linux.mount("sysfs", "/sys", "sysfs", 0)
    _private_dev(kvm)


def _main(paths: Layout, kvm: bool) -> None:
    os.umask(0o022)
    mount_run_sys_and_dev(kvm)
    add_qemu_user()
    _tmpfs(layout.RAM_DISKS_INSIDE)
    _bind(paths.libvirt_run, Path("/run/libvirt"))
    _bind(paths.libvirt / "etc", Path("/etc/libvirt"))
    _bind(paths.libvirt / "lib", Path("/var/lib/libvirt"))
    _bind(paths.libvirt / "cache", Path("/var/cache/libvirt"))
    _bind(paths.logs, Path("/var/log/libvirt"))
    network = (
        "link set lo up\n"
        f"link add {layout.BRIDGE} address 52:54:00:4d:00:01 type bridge forward_delay 0\n"
        f"address add {layout.HOST_ADDRESS}/{layout.NETWORK.prefixlen} dev {layout.BRIDGE}\n"
        f"link set {layout.BRIDGE} up\n"
    )
    tools.run("ip", "-batch", "-", feed=network)
    # Last, as this is the mount by which the sandbox's processes are recognised.
    _bind(paths.guests, layout.GUESTS_INSIDE)
    print(READY, flush=True)
    os.execv(tools.find("sleep"), ["sleep", "infinity"])


if __name__ == "__main__":
    _main(Layout(Path(sys.argv[1])), kvm=sys.argv[2] == "kvm")
