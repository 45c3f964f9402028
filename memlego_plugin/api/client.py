# SPDX-License-Identifier: Apache-2.0
"""Calling the agent's local API: one line of JSON each way, on a Unix socket."""

import json
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from memlego_plugin.errors import MemLegoError, UnavailableError

VERSION = 1
TIMEOUT_S = 60.0


class AgentDownError(UnavailableError):
    """No agent listens, or it died before it answered."""


def result_of(answer: Mapping[str, Any]) -> Any:
    if error := answer.get("error"):
        kinds = {kind.code: kind for kind in MemLegoError.__subclasses__()}
        raise kinds.get(error["code"], MemLegoError)(error["message"])
    return answer["result"]


class Client:
    def __init__(self, path: Path, timeout_s: float = TIMEOUT_S) -> None:
        self._path = path
        self._timeout_s = timeout_s

    def call(self, method: str, **params: object) -> Any:
        with self.holding(method, **params) as result:
            return result

    @contextmanager
    def holding(self, method: str, **params: object) -> Iterator[Any]:
        """For a method whose effect lasts until the connection closes."""
        request = json.dumps({"version": VERSION, "method": method, "params": params})
        with socket.socket(socket.AF_UNIX) as connection:
            yield result_of(json.loads(self._exchange(connection, request)))

    def _exchange(self, connection: socket.socket, request: str) -> bytes:
        connection.settimeout(self._timeout_s)
        try:
            connection.connect(str(self._path))
            connection.sendall(request.encode() + b"\n")
            with connection.makefile("rb") as lines:
                line = lines.readline()
        except PermissionError:
            raise UnavailableError(
                f"no permission to use {self._path}: run as the agent's user, or join [api] group"
            ) from None
        except (TimeoutError, BlockingIOError):
            raise UnavailableError(
                f"the agent at {self._path} does not answer: see its log, or restart it"
            ) from None
        except OSError as error:
            raise AgentDownError(
                f"no agent at {self._path} ({error.strerror}): "
                "start memlego-agent, or check --config-file"
            ) from None
        if not line.endswith(b"\n"):
            raise AgentDownError(f"the agent at {self._path} stopped before it answered")
        return line
