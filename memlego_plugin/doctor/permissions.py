# SPDX-License-Identifier: Apache-2.0
"""Who can reach the pool, the socket and the broker's password."""

import grp
import os
import pwd
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from memlego_plugin.conf import Settings
from memlego_plugin.doctor.findings import Finding, fault, ok, warning
from memlego_plugin.host.libvirt.hypervisor import Qemu

_CHECK = "permissions"
_APPARMOR = Path("/sys/module/apparmor/parameters/enabled")
_PROFILE = Path("/etc/apparmor.d/abstractions/libvirt-qemu")
_LOCAL_RULES = Path("/etc/apparmor.d/local/abstractions/libvirt-qemu")
_SELINUX = Path("/sys/fs/selinux/enforce")


def check(
    settings: Settings, files: Sequence[Path], qemu: Qemu | None, under_nova: bool
) -> Iterator[Finding]:
    found = list(_security_modules())
    for directory in (settings.pool_dir, settings.doorbell_dir) if qemu else ():
        if qemu and (closed := _first_closed(directory, *qemu.owner)):
            text = f"QEMU's user cannot pass through {closed} to {directory}"
            found.append(fault(_CHECK, text, f"chmod o+x {closed}"))
    for file in files if settings.transport_url else ():
        if file.stat().st_mode & stat.S_IROTH and b"transport_url" in file.read_bytes():
            text = f"anyone can read the broker's password in {file}"
            found.append(warning(_CHECK, text, f"chmod 640 {file}"))
    if under_nova:
        found += _nova_user(settings)
    yield from found or [ok(_CHECK, "no problem was found")]


def _first_closed(directory: Path, uid: int, gid: int) -> Path | None:
    for path in reversed([directory, *directory.parents]) if uid else ():
        with suppress(OSError):
            info = path.stat()
            bit = stat.S_IXGRP if info.st_gid == gid else stat.S_IXOTH
            if not info.st_mode & (stat.S_IXUSR if info.st_uid == uid else bit):
                return path
    return None


def _nova_user(settings: Settings) -> Iterator[Finding]:
    with suppress(KeyError):
        user = pwd.getpwnam("nova")
        if settings.socket_gid not in os.getgrouplist(user.pw_name, user.pw_gid):
            fix = f"set [api] group = {grp.getgrgid(user.pw_gid).gr_name}, and restart the agent"
            yield fault(_CHECK, f"the user nova cannot use {settings.socket}", fix)


def _security_modules() -> Iterator[Finding]:
    if _text(_APPARMOR) == "Y" and _text(_PROFILE) and "memlego" not in _text(_LOCAL_RULES):
        yield warning(
            _CHECK,
            "AppArmor will keep QEMU from its trust group's socket",
            'append the files of "$(memlego files)"/etc/apparmor.d/local to the host\'s own',
        )
    if _text(_SELINUX) == "1":
        text = "SELinux is enforcing, and libvirt labels no window"
        yield warning(_CHECK, text, "apply the labels of docs/operator/security.md")


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
