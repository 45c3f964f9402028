# SPDX-License-Identifier: Apache-2.0
"""The agent's end of the doorbell server's control socket."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memlego_plugin.bricks.pipe import doorbell_server
from memlego_plugin.errors import MemLegoError, UnavailableError
from memlego_plugin.host.libvirt.region_xml import Device
from memlego_plugin.spec.group import Group

_ANSWER_S = 10.0


@dataclass(frozen=True)
class Membership:
    group: Group
    device: Device
    slot: int
    id: int
    path: Path


class DoorbellClient:
    """Its calls block, and are for one thread. The server is started with the first offer."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._address = str(directory / "control")
        self._socket: socket.socket | None = None
        self._server: subprocess.Popen[bytes] | None = None

    def taken(self) -> set[str]:
        """The UUIDs of the guests that have one."""
        return set(self._call("list") or ())

    def find(self, uuid: str) -> Membership | None:
        return _membership(self._call("find", uuid=uuid))

    def offer(
        self, uuid: str, group: Group, size_mb: int, qemu_pid: int, owner: tuple[int, int]
    ) -> Membership:
        """`size_mb` counts only if the group has no region yet."""
        if self._call("list") is None:
            self._start()
        terms = {"size_mb": size_mb, "qemu_pid": qemu_pid, "owner": owner}
        membership = _membership(
            self._call("offer", uuid=uuid, group=[group.name, group.project], **terms)
        )
        if not membership:
            raise UnavailableError("the doorbell server has gone: see the agent's log")
        return membership

    def withdraw(self, uuid: str) -> None:
        """Only once its QEMU does not have the region."""
        self._call("withdraw", uuid=uuid)

    def _start(self) -> None:
        self._directory.mkdir(mode=0o711, parents=True, exist_ok=True)
        Path(self._address).unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as control:
            os.fchmod(control.fileno(), 0o600)
            control.bind(self._address)
            control.listen()
            if self._server:
                self._server.poll()
            self._server = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    doorbell_server.__name__,
                    str(control.fileno()),
                    self._directory,
                ],
                pass_fds=[control.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )

    def _call(self, method: str, **params: object) -> Any:
        """None if there is no server."""
        request = json.dumps({"version": doorbell_server.VERSION, "method": method, **params})
        try:
            if not self._socket:
                self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                self._socket.settimeout(_ANSWER_S)
                self._socket.connect(self._address)
            self._socket.send(request.encode())
            if not (data := self._socket.recv(doorbell_server.MOST_MESSAGE_BYTES)):
                raise ConnectionResetError
        except OSError as error:
            if self._socket:
                self._socket.close()
            self._socket = None
            if isinstance(error, ConnectionError | FileNotFoundError):
                return None
            raise UnavailableError(f"the doorbell server does not answer: {error}") from None
        answer = json.loads(data)
        if "error" in answer:
            raise MemLegoError(f"the doorbell server refuses: {answer['error']}")
        return answer["result"]


def _membership(told: dict[str, Any] | None) -> Membership | None:
    if not told:
        return None
    device = Device(told["region"], told["size_mb"])
    return Membership(Group(*told["group"]), device, told["slot"], told["id"], Path(told["path"]))
