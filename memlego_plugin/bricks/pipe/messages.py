# SPDX-License-Identifier: Apache-2.0
"""What a member is told of its peers, and what it says of its pipes."""

import enum
import struct
import zlib
from dataclasses import dataclass
from typing import ClassVar

from typing_extensions import Self

from memlego_plugin.host.channel.protocol import frame, unpack

GROUP = 6
MAX_LINKS = 256

_GROUP = struct.Struct("<III4x")
_LINK = struct.Struct("<6s6sII")
_PIPES = struct.Struct("<8I4Q")


@dataclass(frozen=True)
class PeerLink:
    """A NIC of a co-resident member, and one of the guest's own on the same network."""

    theirs: bytes
    ours: bytes
    slot: int
    membership: int


@dataclass(frozen=True)
class PeerTable:
    is_member: bool = False
    window_mb: int = 0
    membership: int = 0
    links: tuple[PeerLink, ...] = ()

    @property
    def token(self) -> int:
        """Made from the rest, so that a new agent knows what a guest has been told."""
        return zlib.crc32(self._payload(0)) >> 1 | 1 if self.is_member else 0

    def encode(self) -> bytes:
        return frame(GROUP, self._payload(self.token))

    def _payload(self, token: int) -> bytes:
        links = (_LINK.pack(*vars(link).values()) for link in self.links)
        return _GROUP.pack(token, self.window_mb, self.membership) + b"".join(links)


class PipeStatus(enum.IntEnum):
    OFF = 0
    READY = 1
    STARTING = 2
    NO_MODULE = 3
    OLD_MODULE = 4


@dataclass(frozen=True)
class Pipes:
    KIND: ClassVar[int] = 7

    status: PipeStatus
    error: int = 0
    token: int = 0
    region_mb: int = 0
    peers: int = 0
    """A bit for each slot."""
    ring_kb: int = 0
    segment_kb: int = 0
    stalls: int = 0
    tx_packets: int = 0
    tx_bytes: int = 0
    rx_packets: int = 0
    rx_bytes: int = 0

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        status, *figures = unpack("pipe", _PIPES, payload, max(PipeStatus))
        return cls(PipeStatus(status), *figures)
