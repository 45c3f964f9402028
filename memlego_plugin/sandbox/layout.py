# SPDX-License-Identifier: Apache-2.0
"""Where a sandbox keeps things, seen from outside and from inside its namespaces."""

import os
import pwd
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path
from urllib.parse import quote

from memlego_plugin.conf.settings import MAX_SOCKET_PATH
from memlego_plugin.errors import InvalidError

BRIDGE = "memlego0"
NETWORK = IPv4Network("10.77.0.0/24")
HOST_ADDRESS = NETWORK[1]
SWAP_HOST_ADDRESS = NETWORK[2]
QEMU_USER = "libvirt-qemu"
# Inside, so that QEMU need not be able to reach the sandbox's directory.
GUESTS_INSIDE = Path("/run/guests")
RAM_DISKS_INSIDE = Path("/run/ramdisks")
# In an emulated host.
MACHINES_CGROUP = Path("/sys/fs/cgroup/machine")

_DEBIAN_QEMU_ID = 64055
_HIDDEN_INSIDE = ("/dev", "/run", "/sys", "/proc")


def guest_address(index: int) -> IPv4Address:
    return NETWORK[10 + index]


def qemu_ids() -> tuple[int, int]:
    try:
        user = pwd.getpwnam(QEMU_USER)
    except KeyError:
        return _DEBIAN_QEMU_ID, _DEBIAN_QEMU_ID
    return user.pw_uid, user.pw_gid


class Layout:
    def __init__(self, directory: Path) -> None:
        self.root = root = directory.resolve()
        self.marker = root / ".memlego-sandbox"
        self.plan = root / "sandbox.json"
        self.config = root / "memlego.conf"
        self.agent_pid = root / "agent.pid"
        self.agent_socket = root / "agent.sock"
        self.libvirtd_pid = root / "libvirtd.pid"
        self.host = root / "host"
        self.host_pid = self.host / "qemu.pid"
        self.tunnel_pid = self.host / "tunnel.pid"
        self.state = root / "state"
        self.libvirt = root / "libvirt"
        self.libvirt_run = root / "run"
        self.guests = root / "guests"
        self.ssh = root / "ssh"
        self.logs = root / "log"
        self._libvirt_socket = self.libvirt_run / "libvirt-sock"

        spare = MAX_SOCKET_PATH - len(os.fsencode(self._libvirt_socket))
        if spare < 0:
            raise InvalidError(
                f"--dir {str(root)!r} is too long for a socket's path: shorten it by {-spare} bytes"
            )
        if not str(root).isprintable() or "$" in str(root):
            raise InvalidError(
                f"--dir {str(root)!r} has a dollar or a control character, which memlego.conf "
                "cannot hold: choose another"
            )
        if root == root.parent or any(root.is_relative_to(top) for top in _HIDDEN_INSIDE):
            raise InvalidError(f"--dir {str(root)!r} is not visible inside a sandbox: use /var/tmp")

    @property
    def uri(self) -> str:
        return f"qemu+unix:///system?socket={quote(str(self._libvirt_socket))}"

    def removable(self) -> list[Path]:
        """What `down` deletes. The logs and the configuration stay."""
        return [
            self.plan,
            self.agent_pid,
            self.agent_socket,
            self.libvirtd_pid,
            self.host,
            self.state,
            self.libvirt,
            self.libvirt_run,
            self.guests,
            self.ssh,
        ]
