# SPDX-License-Identifier: Apache-2.0
"""The local API's socket. Who may open it is decided by its mode alone."""

import asyncio
import json
import logging
import os
import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import UUID

from memlego_plugin.api.client import VERSION
from memlego_plugin.errors import InvalidError, MemLegoError, suggest

LOG = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 1 << 20
_REQUEST_S = 10.0
_KEEP_ALIVE_S = 0.5


@dataclass(frozen=True)
class Request:
    params: Mapping[str, object]
    until_hang_up: AsyncExitStack
    """What a handler enters here stays entered until the client hangs up."""
    writer: asyncio.StreamWriter | None = None

    @contextmanager
    def taking_long(self) -> Iterator[None]:
        """Spaces go ahead of the answer meanwhile, so the client times out only on a hung agent."""

        async def keep_alive() -> None:
            while self.writer and not self.writer.is_closing():
                self.writer.write(b" ")
                await asyncio.sleep(_KEEP_ALIVE_S)

        task = asyncio.create_task(keep_alive())
        try:
            yield
        finally:
            task.cancel()

    def text(self, key: str) -> str:
        value = self.params.get(key)
        if not isinstance(value, str):
            raise InvalidError(f"the parameter {key} is {value!r:.80}: give a string")
        return value

    def optional_text(self, key: str) -> str | None:
        return None if self.params.get(key) is None else self.text(key)

    def number(self, key: str, most: int) -> int:
        value = self.params.get(key)
        if type(value) is not int or not 0 <= value <= most:
            raise InvalidError(f"the parameter {key} is {value!r:.80}: give 0 to {most}")
        return value

    def flag(self, key: str) -> bool:
        value = self.params.get(key, False)
        if not isinstance(value, bool):
            raise InvalidError(f"the parameter {key} is {value!r:.80}: give true or false")
        return value

    def uuid(self) -> str:
        try:
            return str(UUID(self.text("uuid")))
        except ValueError:
            raise InvalidError(f"{self.text('uuid')!r:.80} is not a UUID") from None

    def pairs(self, key: str) -> list[tuple[str, str]]:
        value = self.params.get(key)
        if not isinstance(value, dict) or not all(isinstance(v, str) for v in value.values()):
            raise InvalidError(f"the parameter {key} is {value!r:.80}: give an object of strings")
        return list(value.items())


Handler = Callable[[Request], Awaitable[object]]


def listen(path: Path, gid: int | None) -> socket.socket:
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    if path.is_socket():
        path.unlink()
    listener = socket.socket(socket.AF_UNIX)
    # Linux gives the file the socket's own mode, so it is never open to others.
    os.fchmod(listener.fileno(), 0o600)
    listener.bind(str(path))
    if gid is not None:
        os.chown(path, -1, gid)
        path.chmod(0o660)
    listener.listen(socket.SOMAXCONN)
    return listener


async def serve(listener: socket.socket, handlers: Mapping[str, Handler]) -> None:
    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):
            async with AsyncExitStack() as stack:
                reply = await answer(_handle(reader, writer, handlers, stack))
                writer.write(json.dumps({"version": VERSION, **reply}).encode() + b"\n")
                await writer.drain()
                await reader.read(1)

    server = await asyncio.start_unix_server(
        converse, sock=listener, limit=MAX_REQUEST_BYTES, backlog=socket.SOMAXCONN
    )
    await server.serve_forever()


async def answer(work: Awaitable[object]) -> dict[str, object]:
    """A handler's result or its error, as it goes on the wire."""
    try:
        return {"result": await work}
    except MemLegoError as error:
        return {"error": {"code": error.code, "message": str(error)}}
    except Exception as error:
        LOG.exception("A request failed")
        return {"error": {"code": MemLegoError.code, "message": f"the agent failed: {error}"}}


async def _handle(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    handlers: Mapping[str, Handler],
    stack: AsyncExitStack,
) -> object:
    method, params = await _read(reader)
    if method not in handlers:
        raise InvalidError(f"unknown method {method[:80]!r}: {suggest(method, handlers)}")
    return await handlers[method](Request(params, stack, writer))


async def _read(reader: asyncio.StreamReader) -> tuple[str, dict[str, Any]]:
    try:
        request = json.loads(await asyncio.wait_for(reader.readline(), _REQUEST_S))
        version, method, params = request["version"], request["method"], request.get("params", {})
    except (ValueError, KeyError, TypeError, RecursionError, asyncio.TimeoutError):
        version = method = params = None
    if not isinstance(method, str) or not isinstance(params, dict):
        raise InvalidError(
            f"not a request: send one line of JSON, of {MAX_REQUEST_BYTES} bytes at most, "
            'like {"version": 1, "method": "status", "params": {}}'
        )
    if version != VERSION:
        raise InvalidError(f"API version {version!r:.80} is not served: use {VERSION}")
    return method, params
