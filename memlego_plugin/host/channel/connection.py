# SPDX-License-Identifier: Apache-2.0
"""The host's end of one guest's virtio-serial port."""

import asyncio
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from memlego_plugin.host.channel.protocol import (
    Decoder,
    Fetch,
    Incoming,
    Outgoing,
    ProtocolError,
    Report,
)
from memlego_plugin.host.token_bucket import TokenBucket

# The daemon sends at most 99 a second. The burst covers what QEMU and the socket
# queue up while the agent is busy or stopped.
MESSAGES_PER_SECOND = 100
MESSAGE_BURST = 1000
_READ_BYTES = 16 << 10
_MOST_UNSENT_BYTES = 64 << 10
_PIECE_BYTES = 16 << 10


class Channel(asyncio.BufferedProtocol):
    """Keeps only the guest's latest report: each one says everything."""

    _transport: asyncio.Transport

    def __init__(
        self,
        on_news: Callable[[], None],
        types: Iterable[type[Incoming]] = (),
        on_message: Callable[[Incoming], None] = lambda _: None,
    ) -> None:
        """`on_message` gets those of the given `types`."""
        self._on_message = on_message
        self.report: Report | None = None
        self.heard_at = 0.0
        self.fetch: Fetch | None = None
        """A request that has not been answered."""
        self._unsent = memoryview(b"")
        self._on_news = on_news
        self._failure: Exception | None = None
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._decoder = Decoder(types)
        self._bucket = TokenBucket(MESSAGES_PER_SECOND, MESSAGE_BURST)

    async def connect(self, path: Path) -> None:
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, str(path))
        self._transport.set_write_buffer_limits(_PIECE_BYTES)

    def close(self) -> None:
        self._transport.abort()

    def check(self) -> None:
        """Raises ProtocolError or ConnectionError once the channel has ended."""
        if self._failure:
            raise self._failure

    def send(self, message: Outgoing) -> None:
        if self._transport.get_write_buffer_size() > _MOST_UNSENT_BYTES:
            raise ProtocolError("reports without reading the answers")
        self._transport.write(message.encode())

    def stream(self, data: bytes) -> None:
        """Send `data` as fast as the guest reads it, until the guest says anything more."""
        self._unsent = memoryview(data)
        self.resume_writing()

    def resume_writing(self) -> None:
        transport = self._transport
        while self._unsent and transport.get_write_buffer_size() <= _PIECE_BYTES:
            if transport.is_closing():
                return
            transport.write(self._unsent[:_PIECE_BYTES])
            self._unsent = self._unsent[_PIECE_BYTES:]

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        now = time.monotonic()
        try:
            # Reads count as well as messages, or a guest could flood a byte at a time.
            messages = list(self._decoder.feed(bytes(self._buffer[:nbytes])))
            if not self._bucket.take(now, max(len(messages), 1)):
                raise ProtocolError(f"more than {MESSAGES_PER_SECOND} messages a second")
        except ProtocolError as error:
            self._failure = error
            self.close()
            return
        for message in filter(None, messages):
            self._unsent = memoryview(b"")
            # The port has one user at a time: the daemon, or the script that fetches.
            if isinstance(message, Fetch):
                self.report, self.fetch = None, message
            elif isinstance(message, Report):
                self.report, self.fetch, self.heard_at = message, None, now
            else:
                self._on_message(message)
            self._on_news()

    def connection_lost(self, exc: Exception | None) -> None:
        self._failure = self._failure or ConnectionError("QEMU closed the channel")
        self._on_news()
