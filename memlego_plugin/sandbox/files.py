# SPDX-License-Identifier: Apache-2.0
"""The configuration files and disks of a sandbox."""

import io
import os
import shlex
import shutil
import sys
import tarfile
from pathlib import Path

from memlego_plugin import tools
from memlego_plugin.sandbox import layout
from memlego_plugin.sandbox.image import Image
from memlego_plugin.sandbox.layout import Layout
from memlego_plugin.sandbox.plan import Plan

_QEMU_CONF = """\
user = "{user}"
group = "{user}"
dynamic_ownership = 0
security_driver = "none"
cgroup_controllers = [{controllers}]
namespaces = []
stdio_handler = "file"
"""
_LIBVIRTD_CONF = """\
unix_sock_ro_perms = "0700"
unix_sock_rw_perms = "0700"
auth_unix_ro = "none"
auth_unix_rw = "none"
"""
_HOOK = """\
#!/bin/sh
case $2 in
prepare | restore | migrate) exec {command} "$2" ;;
esac
cat >/dev/null
"""


def write_host(paths: Layout, plan: Plan) -> None:
    for directory in (paths.guests, paths.libvirt_run, paths.logs):
        _make_directory(directory)
    for name in ("etc/hooks/qemu.d", "lib", "cache"):
        _make_directory(paths.libvirt / name)
    controllers = '"cpu", "memory"' if plan.host_swap_mb else ""
    qemu_conf = _QEMU_CONF.format(user=layout.QEMU_USER, controllers=controllers)
    (paths.libvirt / "etc/qemu.conf").write_text(qemu_conf)
    (paths.libvirt / "etc/libvirtd.conf").write_text(_LIBVIRTD_CONF)
    write_hook(paths)
    own = f"overhead_mb = {plan.overhead_mb}" if plan.host_swap_mb else "require_swap = false"
    paths.config.write_text(
        f"[host]\nbudget_mb = {plan.budget_mb}\n{own}\nstate_dir = {paths.state}\n\n"
        f"[pool]\nsize_mb = {plan.pool_mb}\n\n"
        f"[libvirt]\nuri = {paths.uri}\n\n"
        f"[api]\nsocket = {paths.agent_socket}\n"
    )
    paths.ssh.mkdir(mode=0o700)
    tools.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", paths.ssh / "key")


def write_hook(paths: Layout) -> None:
    hook = paths.libvirt / "etc/hooks/qemu.d/memlego"
    command = [sys.executable, "-m", "memlego_plugin.hooks.qemu", f"--config-file={paths.config}"]
    hook.write_text(_HOOK.format(command=shlex.join(command)))
    hook.chmod(0o755)


def hosts(plan: Plan) -> str:
    lines = [f"{layout.guest_address(i)} {guest.name}\n" for i, guest in enumerate(plan.guests)]
    return "127.0.0.1 localhost\n" + "".join(lines)


def write_guest(paths: Layout, plan: Plan, index: int, image: Image) -> None:
    guest = plan.guests[index]
    home = paths.guests / guest.name
    shutil.rmtree(home, ignore_errors=True)
    _make_directory(home)
    # Its own names for the image's files, so that a rebuilt cache cannot pull them away.
    for file in (image.vmlinuz, image.initramfs, image.disk):
        try:
            (home / file.name).hardlink_to(file)
        except OSError:
            tools.run("cp", "--sparse=always", "--preserve=mode", file, home)
    overlay = home / "root.qcow2"
    tools.run(
        "qemu-img", "create", "-q", "-f", "qcow2", "-F", "raw", "-b", image.disk.name, overlay
    )
    _give_to_qemu(overlay)
    (home / "console.log").touch()
    _give_to_qemu(home / "console.log")
    if guest.swap_disk_mb and not guest.swap_disk_in_ram:
        write_swap_disk(home / "swap.raw", guest.swap_disk_mb)
    write_config_drive(paths, plan, index)


def write_swap_disk(path: Path, size_mb: int) -> None:
    """Written out in full, so that no swap-out waits for the host to allocate blocks."""
    with path.open("wb") as disk:
        _give_to_qemu(path)
        disk.writelines([bytes(1 << 20)] * size_mb)
        disk.flush()
        os.fsync(disk.fileno())
        os.posix_fadvise(disk.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    tools.run("mkswap", path)


def write_config_drive(paths: Layout, plan: Plan, index: int) -> None:
    guest = plan.guests[index]
    contents = {
        "etc/hostname": f"{guest.name}\n",
        "etc/address": f"{layout.guest_address(index)}/{layout.NETWORK.prefixlen}\n",
        "etc/hosts": hosts(plan),
        "root/.ssh/authorized_keys": (paths.ssh / "key.pub").read_text(),
    }
    if not guest.daemon:
        contents["etc/memlego-guestd.off"] = ""
    drive = paths.guests / guest.name / "config.tar"
    with tarfile.open(drive, "w", format=tarfile.USTAR_FORMAT) as archive:
        for name, text in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    _give_to_qemu(drive)


def _make_directory(path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True)
    path.chmod(0o755)


def _give_to_qemu(path: Path) -> None:
    os.chown(path, *layout.qemu_ids())
    path.chmod(0o600)
