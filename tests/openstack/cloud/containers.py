# SPDX-License-Identifier: Apache-2.0
"""nova-compute, libvirt and the agent each in a mount namespace, with the shares of the manual."""

import re
from pathlib import Path

_MANUAL = Path(__file__).parents[3] / "docs/operator/containers.md"
_NAMES = {"memlego-agent": "agent", "libvirtd": "libvirt", "n-cpu": "nova-compute"}
# What nova and libvirt share without MemLego, and root's home.
_STOCK = ["/run/libvirt", "/var/lib/libvirt", "/var/lib/nova", "/run/openvswitch", "/var/lib/root"]


def shares(service):
    rows = re.findall(r"(?m)^\| `(/[^`]+)` \| ([^|]+) \|", _MANUAL.read_text())
    ours = [path for path, users in rows if _NAMES[service] in users]
    return sorted({*ours, *(_STOCK if service != "memlego-agent" else ())})


def prepare(machine):
    """From now on, the stand-in for devstack's run_process starts them so."""
    for path in sorted({path for service in _NAMES for path in shares(service)}):
        machine.run("mkdir", "-p", path)
        machine.run("mount", "--rbind", "--make-rshared", path, path)
    for service in _NAMES:
        machine.write(f"/run/{service}.shares", " ".join(shares(service)))
