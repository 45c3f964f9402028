# SPDX-License-Identifier: Apache-2.0
"""Looking into an emulated host that has the cold brick."""

from memlego_plugin.sandbox.layout import MACHINES_CGROUP
from tests.guest.rig import BIN, run

OVERHEAD_MB = 32
SLOW_S = 900


def on_host(rig, *command, check=True):
    words = "sandbox", "exec", "--dir", rig.paths.root, "--host", "--"
    return run(BIN / "memlego", *words, *command, check=check)


def knob_mb(rig, knob, name=None):
    """Of the guest's cgroup, or of the one above all guests. None for no limit."""
    group = f"{MACHINES_CGROUP}/qemu-*-{name}.libvirt-qemu" if name else MACHINES_CGROUP
    text = rig.run(None, f"cat {group}/memory.{knob}", SLOW_S).strip()
    return None if text == "max" else int(text) >> 20


def kills(rig, name=None):
    return int(rig.run(name, "awk '/^oom_kill / { print $2 }' /proc/vmstat", SLOW_S))
