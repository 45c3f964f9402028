# SPDX-License-Identifier: Apache-2.0
"""A sandbox set up as the host guide says: AppArmor, cgroups, swap, and the unit's privileges."""

import os
import re
import shlex
import shutil
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from memlego_plugin import tools
from memlego_plugin.sandbox import files
from memlego_plugin.sandbox.namespace import Namespace
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.up import up
from tests.emulated_host import SCRATCH, SWAP_DISK
from tests.guest.rig import Rig

PACKAGES = SCRATCH / "apparmor"
"""Debian's AppArmor, and libvirt's profiles, unpacked."""
GUESTS_CGROUP = Path("/sys/fs/cgroup/machine")
GIVE_BACK_S = 30

_ETC = Path(__file__).parents[2] / "etc"
_PROFILES = Path("/etc/apparmor.d")
_MOUNTS = "mount -t cgroup2 none /sys/fs/cgroup; mount -t securityfs none /sys/kernel/security"


class SlowRig(Rig):
    """For guests of a guest, which all share one emulated CPU."""

    def until(self, condition, timeout_s=90, pause_s=0.1):
        return super().until(condition, 5 * timeout_s, max(pause_s, 2))

    def mend_host(self):
        """Unlike `mend`, this waits for no guest's bricks."""
        with mock.patch("memlego_plugin.sandbox.up._start_guests"):
            self.mend()


def unit_capabilities():
    unit = (_ETC / "systemd/memlego-agent.service").read_text()
    return " ".join(re.findall("(?m)^CapabilityBoundingSet=(.*)", unit)).lower().split()


@contextmanager
def running(budget_mb, pool_mb, *guests):
    rig = SlowRig(SCRATCH / "box")
    _enforce_apparmor(rig)
    tools.run("swapon", SWAP_DISK)
    with ExitStack() as stack:
        for owner, name, wrap in (
            (files, "write_host", _configuring),
            (Namespace, "create", _mounting),
            (Namespace, "spawn", _unprivileged),
        ):
            stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        stack.callback(rig.down)
        stack.callback(lambda: print((rig.paths.logs / "agent.log").read_text()[-6000:]))
        stack.callback(
            lambda: print(tools.run("sh", "-c", "dmesg | grep -i DENIED.*memlego || true"))
        )
        up(rig, Plan.checked(budget_mb, pool_mb, guests), "kvm")
        yield rig


def _enforce_apparmor(rig):
    shutil.copytree(PACKAGES / "etc/apparmor.d", _PROFILES, dirs_exist_ok=True)
    (_PROFILES / "local/usr.lib.libvirt.virt-aa-helper").touch()
    shutil.copytree(_ETC / "apparmor.d", _PROFILES, dirs_exist_ok=True)
    for program in ("sbin/apparmor_parser", "usr/bin/aa-exec"):
        shutil.copy(PACKAGES / program, Path("/", program))
    profiles = "usr.sbin.libvirtd", "usr.lib.libvirt.virt-aa-helper"
    tools.run("apparmor_parser", "--add", "--skip-cache", *profiles, cwd=_PROFILES)

    hook = Path("/usr/local/bin/memlego-hook")
    command = (
        sys.executable,
        "-m",
        "memlego_plugin.hooks.qemu",
        f"--config-file={rig.paths.config}",
    )
    hook.unlink(missing_ok=True)
    hook.write_text(f'#!/bin/sh\nPYTHONPATH={_ETC.parent} exec {shlex.join(command)} "$@"\n')
    hook.chmod(0o755)
    os.environ["PATH"] += f":{hook.parent}"


def _configuring(write_host):
    def wrapper(paths, plan):
        write_host(paths, plan)
        shutil.copy(_ETC / "libvirt/hooks/qemu.d/memlego", paths.libvirt / "etc/hooks/qemu.d")
        qemu = paths.libvirt / "etc/qemu.conf"
        text = qemu.read_text().replace('"none"', '"apparmor"\nsecurity_require_confined = 1')
        qemu.write_text(text.replace("cgroup_controllers = []", ""))
        text = paths.config.read_text().replace("require_swap = false", "make_room_timeout_s = 900")
        paths.config.write_text(f"{text}\n[policy]\ngive_back_s = {GIVE_BACK_S}\n")

    return wrapper


def _mounting(create):
    def wrapper(namespace, accel):
        create(namespace, accel)
        tools.run(*namespace.enter(), "sh", "-ec", _MOUNTS)

    return wrapper


def _unprivileged(spawn):
    def wrapper(namespace, command, log, pid_file):
        if log.stem == "agent":
            kept = "".join(f",+{name.removeprefix('cap_')}" for name in unit_capabilities())
            command = ["setpriv", "--no-new-privs", f"--bounding-set=-all{kept}", *command]
        return spawn(namespace, command, log, pid_file)

    return wrapper
