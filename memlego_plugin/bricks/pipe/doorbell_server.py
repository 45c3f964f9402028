# SPDX-License-Identifier: Apache-2.0
"""The doorbell server: it holds each trust group's region, and hands it to the members' QEMUs.

QEMU never reconnects, and hangs on a server that stalls. So this is a process of its own, which
outlives the agent, waits for nobody, and ends when it has no region and no agent.

Each QEMU is told of every slot's doorbells at once, and never of a member that leaves: QEMU 7.2
frees a departed peer's table, and would use it again for the next one with that ID.
"""

import json
import os
import resource
import secrets
import selectors
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from fcntl import F_ADD_SEALS, F_SEAL_GROW, F_SEAL_SHRINK, fcntl
from pathlib import Path
from typing import Any

from memlego_plugin import linux
from memlego_plugin.spec.group import MOST_MEMBERS, VECTORS

VERSION = 1
MOST_MESSAGE_BYTES = 1 << 16
# The twins of agent/include/memlego/layout.h.
FIRST_PEER = 0x4D00
HEADER_BYTES = 16 << 10
_LAST_PAGE_BYTES = 4096

_NUMBER = struct.Struct("<q")
_CREDENTIALS = struct.Struct("3i")
_IVSHMEM_VERSION = 0
_MEMORY = -1
_FIRST_CALL_S = 30


class Region:
    """Its memory has no name in any file system, so only a QEMU that is handed it can map it."""

    def __init__(self, group: list[str], size_mb: int) -> None:
        self.id = secrets.token_hex(8)
        self.group = group
        self.size_mb = size_mb
        self.doorbells: list[int] = []
        self.memory = os.memfd_create(f"memlego.{self.id}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.posix_fallocate(self.memory, 0, size_mb << 20)
            fcntl(self.memory, F_ADD_SEALS, F_SEAL_GROW | F_SEAL_SHRINK)
            for _ in range(MOST_MEMBERS * VECTORS):
                self.doorbells.append(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))
        except OSError:
            self.erase()
            raise

    def hand_to(self, qemu: socket.socket, slot: int) -> None:
        qemu.sendall(_NUMBER.pack(_IVSHMEM_VERSION) + _NUMBER.pack(FIRST_PEER + slot))
        socket.send_fds(qemu, [_NUMBER.pack(_MEMORY)], [self.memory])
        # Its own come last, so that their numbers are the last to be reused: see stale_watches.py.
        for index, doorbell in sorted(
            enumerate(self.doorbells), key=lambda at: at[0] // VECTORS == slot
        ):
            socket.send_fds(qemu, [_NUMBER.pack(FIRST_PEER + index // VECTORS)], [doorbell])

    def wipe_header(self, slot: int) -> None:
        """Its rings end before its chunks become free for others to write."""
        last_page = (slot + 1) * HEADER_BYTES - _LAST_PAGE_BYTES
        os.pwrite(self.memory, bytes(HEADER_BYTES - _LAST_PAGE_BYTES), slot * HEADER_BYTES)
        os.pwrite(self.memory, bytes(_LAST_PAGE_BYTES), last_page)

    def erase(self) -> None:
        linux.punch_hole(self.memory, 0, self.size_mb << 20)
        for fd in (self.memory, *self.doorbells):
            os.close(fd)


@dataclass
class Membership:
    """From its offer to one QEMU until that one hangs up."""

    region: Region
    slot: int
    path: Path
    qemu_pid: int
    socket: socket.socket
    id: int = field(default_factory=lambda: secrets.randbits(31) + 1)

    def describe(self) -> dict[str, object]:
        return {
            "group": self.region.group,
            "region": self.region.id,
            "size_mb": self.region.size_mb,
            "slot": self.slot,
            "id": self.id,
            "path": str(self.path),
        }


class Server:
    def __init__(self, control: socket.socket, directory: Path) -> None:
        self._directory = directory
        self._memberships: dict[str, Membership] = {}
        self._agents = 0
        self._selector = selectors.DefaultSelector()
        self._watch(control, lambda: self._greet_agent(control))

    def run(self) -> None:
        timeout_s: float | None = _FIRST_CALL_S
        while timeout_s or self._agents or self._memberships:
            # One at a time, as each may close the socket of the next.
            for key, _ in self._selector.select(timeout_s)[:1]:
                key.data()
            timeout_s = None

    def _watch(self, sock: socket.socket, on_readable: Callable[[], None]) -> None:
        sock.setblocking(False)
        self._selector.register(sock, selectors.EVENT_READ, on_readable)

    def _drop(self, sock: socket.socket) -> None:
        self._selector.unregister(sock)
        sock.close()

    def _greet_agent(self, control: socket.socket) -> None:
        with suppress(OSError):
            agent, _ = control.accept()
            self._agents += 1
            self._watch(agent, lambda: self._serve_agent(agent))

    def _serve_agent(self, agent: socket.socket) -> None:
        with suppress(OSError):
            if request := agent.recv(MOST_MESSAGE_BYTES):
                try:
                    answer = {"result": self._answer(json.loads(request))}
                except (OSError, ValueError, LookupError, TypeError) as error:
                    answer = {"error": str(error)}
                agent.send(json.dumps({"version": VERSION, **answer}).encode())
                return
        self._agents -= 1
        self._drop(agent)

    def _answer(self, request: dict[str, Any]) -> object:
        if request["version"] != VERSION:
            raise ValueError(f"it speaks version {VERSION}, and not {request['version']}")
        method, uuid = request["method"], request.get("uuid", "")
        if method == "list":
            return list(self._memberships)
        if method == "offer":
            self._offer(uuid, request)
        elif method == "withdraw" and uuid in self._memberships:
            self._end(uuid)
        return self._memberships[uuid].describe() if uuid in self._memberships else None

    def _offer(self, uuid: str, request: dict[str, Any]) -> None:
        if uuid in self._memberships:
            raise ValueError("the guest has a membership already")
        fellows = [
            membership
            for membership in self._memberships.values()
            if membership.region.group == request["group"]
        ]
        free = set(range(MOST_MEMBERS)).difference(membership.slot for membership in fellows)
        if not free:
            raise ValueError(f"the group has {MOST_MEMBERS} members on this host")
        path, listener = self._directory / uuid, socket.socket(socket.AF_UNIX)
        try:
            path.unlink(missing_ok=True)
            listener.bind(str(path))
            os.chown(path, *request["owner"])
            listener.listen()
            region = fellows[0].region if fellows else Region(request["group"], request["size_mb"])
        except OSError:
            listener.close()
            path.unlink(missing_ok=True)
            raise
        self._memberships[uuid] = Membership(region, min(free), path, request["qemu_pid"], listener)
        self._watch(listener, lambda: self._greet_qemu(uuid))

    def _greet_qemu(self, uuid: str) -> None:
        membership = self._memberships[uuid]
        try:
            qemu, _ = membership.socket.accept()
        except OSError:
            self._end(uuid)
            return
        credentials = qemu.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, _ = _CREDENTIALS.unpack(credentials)
        # Every QEMU may have the same user. libvirt itself may connect for one.
        if pid != membership.qemu_pid and uid != 0:
            print(
                f"doorbell server: process {pid} is refused the membership of {uuid}",
                file=sys.stderr,
            )
            qemu.close()
            return
        self._drop(membership.socket)
        membership.path.unlink(missing_ok=True)
        membership.socket = qemu
        # QEMU never speaks, so anything to read is its end.
        self._watch(qemu, lambda: self._end(uuid))
        try:
            membership.region.wipe_header(membership.slot)
            membership.region.hand_to(qemu, membership.slot)
        except OSError:
            self._end(uuid)

    def _end(self, uuid: str) -> None:
        membership = self._memberships.pop(uuid)
        self._drop(membership.socket)
        membership.path.unlink(missing_ok=True)
        if any(other.region is membership.region for other in self._memberships.values()):
            with suppress(OSError):
                membership.region.wipe_header(membership.slot)
        else:
            membership.region.erase()


if __name__ == "__main__":
    os.umask(0o077)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    Server(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])).run()
