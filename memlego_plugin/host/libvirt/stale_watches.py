# SPDX-License-Identifier: Apache-2.0
"""Mends a QEMU without KVM after a doorbell has been unplugged from it.

Without irqfd, QEMU's main loop watches the device's own eventfds, and ivshmem_exit() closes them
without ending those watches. QEMU then spins on the dead descriptors, and crashes once their
numbers are in use again and readable. A watch belongs to a number, so it ends when something
else is watched under that number and then dropped. This does so for each number that the device
may have had, with a socket that is never readable.
"""

import json
import socket

import libvirt
import libvirt_qemu

from memlego_plugin.errors import MemLegoError
from memlego_plugin.spec.group import MOST_MEMBERS, VECTORS

# The device's, and some for others that have been closed since.
_NUMBERS = MOST_MEMBERS * VECTORS + 24


def clear(domain: libvirt.virDomain) -> None:
    """It is safe to repeat, also after having been cut short."""

    def command(verb: str, arguments: dict[str, str], *files: int) -> object:
        text = json.dumps({"execute": verb, "arguments": arguments})
        answer, _ = libvirt_qemu.qemuMonitorCommandWithFiles(domain, text, list(files))
        return json.loads(answer).get("error")

    names = [f"memlego-stale-{index}" for index in range(_NUMBERS)]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as mute:
        errors = [command("getfd", {"fdname": name}, mute.fileno()) for name in names]
    for name in names:
        errors.append(command("netdev_add", {"type": "socket", "id": name, "fd": name}))
        command("netdev_del", {"id": name})
    if error := next(filter(None, errors), None):
        raise MemLegoError(f"QEMU cannot be made to forget its old doorbells: {error}")
