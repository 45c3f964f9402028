# SPDX-License-Identifier: Apache-2.0
"""Frames on the guest channel, and the messages that no one brick owns.

With the bricks' `messages`, it is the twin of agent/include/memlego/wire.h.
"""

import base64
import enum
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Protocol

from typing_extensions import Self

from memlego_plugin.chunks import CHUNK_MB, MAX_CHUNKS, PAGES_PER_MB

PORT_NAME = "org.memlego.agent.0"
REMOTE_PORT_NAME = "org.memlego.remote.0"
MAGIC = b"MLGO"
VERSION = 1
MAX_PAYLOAD = 8192
OFFER = 1
MAX_ERRNO = 4095

_PREFIX = struct.Struct("<4sI")
_CHECKED = struct.Struct("<BBH")
_HEADER_BYTES = _PREFIX.size + _CHECKED.size
_OFFER = struct.Struct("<QIII4x")
_REPORT = struct.Struct("<QIIIIQQ")
# A connection may begin in the middle of a frame. More than that is not an accident.
_MOST_GARBAGE = _HEADER_BYTES + MAX_PAYLOAD


class ProtocolError(Exception):
    """The guest did what no daemon would. The message has none of the guest's text."""


class Outgoing(Protocol):
    def encode(self) -> bytes: ...


class Incoming(Protocol):
    KIND: ClassVar[int]

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        """Raises ProtocolError for what no daemon would send."""


class SwapStatus(enum.IntEnum):
    OFF = 0
    ON = 1
    STARTING = 2
    NO_MODULE = 3
    NO_WINDOW = 4
    NO_DISK = 5
    DISK_IN_USE = 6
    TAKEOVER_FAILED = 7
    UNKNOWN = 8


@dataclass(frozen=True)
class Offer:
    token: int
    window_mb: int
    swap_chunks: int
    limit: int
    grant: int = 0
    preamble: tuple[Outgoing, ...] = ()
    """Other terms, which go just ahead of it and so under its token."""

    def encode(self) -> bytes:
        fields = _OFFER.pack(self.token, self.window_mb, self.swap_chunks, self.limit)
        chunk_map = self.grant.to_bytes(-(-self.grant.bit_length() // 8), "little")
        return b"".join(each.encode() for each in self.preamble) + frame(OFFER, fields + chunk_map)


@dataclass(frozen=True)
class Report:
    KIND: ClassVar[int] = 2

    token: int
    status: SwapStatus
    error: int
    want: int
    stored_pages: int
    written_through_pages: int
    demoted_pages: int
    held: int

    @property
    def knows_chunks(self) -> bool:
        return self.status is not SwapStatus.UNKNOWN

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        if not _REPORT.size <= len(payload) <= _REPORT.size + MAX_CHUNKS // 8:
            raise ProtocolError(f"a report of {len(payload)} bytes")
        token, status, error, want, stored, written, demoted = _REPORT.unpack_from(payload)
        held = int.from_bytes(payload[_REPORT.size :], "little")
        if status > max(SwapStatus) or error > MAX_ERRNO:
            raise ProtocolError(f"a report with status {status} and error {error}")
        if want > MAX_CHUNKS or stored > held.bit_count() * CHUNK_MB * PAGES_PER_MB:
            raise ProtocolError(
                f"absurd figures: it wants {want} chunks, "
                f"and has {stored} pages in {held.bit_count()} chunks"
            )
        return cls(token, SwapStatus(status), error, want, stored, written, demoted, held)


@dataclass(frozen=True)
class Fetch:
    """A request for the bundle. A shell script sends it, so both its forms are constants."""

    KIND: ClassVar[int] = 3

    by_hand: bool
    """The tenant asks, and not cloud-init."""

    def encode(self) -> bytes:
        return frame(self.KIND, bytes([self.by_hand]))

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        return cls(by_hand=any(payload[:1]))


def unpack(what: str, layout: struct.Struct, payload: bytes, most_status: int = 0) -> list[int]:
    """A later daemon may add fields. With `most_status`, a status and an errno come first."""
    if len(payload) < layout.size:
        raise ProtocolError(f"{what} figures of {len(payload)} bytes")
    figures = list(layout.unpack_from(payload))
    if most_status and (figures[0] > most_status or figures[1] > MAX_ERRNO):
        raise ProtocolError(f"{what} figures with status {figures[0]} and error {figures[1]}")
    return figures


def encode_bundle(archive: bytes) -> bytes:
    """The answer to a fetch is lines of text and no frame, so that sed can find it."""
    return b"\nMEMLEGO-BUNDLE-1\n" + base64.encodebytes(archive) + b"MEMLEGO-END\n"


def frame(kind: int, payload: bytes, version: int = VERSION) -> bytes:
    checked = _CHECKED.pack(version, kind, len(payload)) + payload
    return _PREFIX.pack(MAGIC, zlib.crc32(checked)) + checked


class Decoder:
    """Turns a guest's bytes into messages, in bounded space and time."""

    def __init__(self, types: Iterable[type[Incoming]] = ()) -> None:
        known: list[type[Incoming]] = [Report, Fetch, *types]
        self._types = {each.KIND: each for each in known}
        self._buffer = bytearray()
        self._garbage = 0

    def feed(self, data: bytes) -> Iterator[Incoming | None]:
        """Yields None for a sound message of a type that a later daemon may have added."""
        self._buffer += data
        while len(self._buffer) >= _HEADER_BYTES:
            magic, crc = _PREFIX.unpack_from(self._buffer)
            if magic != MAGIC:
                self._skip()
                continue
            version, kind, length = _CHECKED.unpack_from(self._buffer, _PREFIX.size)
            if length > MAX_PAYLOAD:
                raise ProtocolError(f"a message of {length} bytes, over the {MAX_PAYLOAD} allowed")
            end = _HEADER_BYTES + length
            if len(self._buffer) < end:
                return
            if zlib.crc32(self._buffer[_PREFIX.size : end]) != crc:
                self._skip()
                continue
            payload = bytes(self._buffer[_HEADER_BYTES:end])
            del self._buffer[:end]
            if version != VERSION:
                raise ProtocolError(f"protocol version {version}, where the agent has {VERSION}")
            yield self._types[kind].decode(payload) if kind in self._types else None

    def _skip(self) -> None:
        start = self._buffer.find(MAGIC, 1)
        count = start if start > 0 else len(self._buffer) - len(MAGIC) + 1
        del self._buffer[:count]
        self._garbage += count
        if self._garbage > _MOST_GARBAGE:
            raise ProtocolError(f"more than {_MOST_GARBAGE} bytes of garbage")
