# SPDX-License-Identifier: Apache-2.0
"""What a guest may cache, and what it says of its cache."""

import enum
import struct
from dataclasses import dataclass, field
from typing import ClassVar

from typing_extensions import Self

from memlego_plugin.host.channel.protocol import MAX_ERRNO, ProtocolError, frame, unpack
from memlego_plugin.host.libvirt.disk_address import ADDRESS_BYTES
from memlego_plugin.host.libvirt.disk_xml import SERIAL_BYTES

CACHE = 8
CACHE_BY_ADDRESS = 10
REMOTE = 11
MAX_DISKS = 32
NO_DISK_SEQ = 2**32 - 1

_CACHE = struct.Struct("<IIII")
_DISK = struct.Struct(f"<{SERIAL_BYTES}sI")
_ADDRESSED_DISK = struct.Struct(f"<{SERIAL_BYTES}sI{SERIAL_BYTES}s{ADDRESS_BYTES}s")
_CACHING = struct.Struct("<IIIIIIIHH4Q")
_REMOTE = struct.Struct("<QI4x")
_BORROWING = struct.Struct("<QIIII4Q")


@dataclass(frozen=True)
class OfferedDisk:
    serial: str
    is_chosen: bool
    label: str
    address: str
    is_known_by_serial: bool


@dataclass(frozen=True)
class CacheOffer:
    """An `Offer` must follow it, for its token."""

    window_mb: int
    most_chunks: int
    chunks: int
    disks: tuple[OfferedDisk, ...] = ()
    disk_seq: int = NO_DISK_SEQ
    """That of a `Caching` which came before the disks were listed. Never zero."""

    def encode(self) -> bytes:
        """Two frames, of which a daemon takes the one that it knows best."""
        by_address = by_serial = _CACHE.pack(
            self.window_mb, self.most_chunks, self.chunks, self.disk_seq
        )
        for disk in self.disks:
            serial, label, address = map(str.encode, (disk.serial, disk.label, disk.address))
            by_address += _ADDRESSED_DISK.pack(serial, disk.is_chosen, label, address)
            if disk.is_known_by_serial:
                by_serial += _DISK.pack(serial, disk.is_chosen)
        return frame(CACHE_BY_ADDRESS, by_address) + frame(CACHE, by_serial)


@dataclass(frozen=True)
class RemoteOffer:
    session: int
    slots: int

    def encode(self) -> bytes:
        return frame(REMOTE, _REMOTE.pack(self.session, self.slots))


@dataclass(frozen=True)
class Borrowing:
    session: int = 0
    has_ended: int = 1
    error: int = 0
    stored_blocks: int = 0
    latency_us: int = 0
    hits: int = 0
    lost: int = 0
    bypassed: int = 0
    timeouts: int = 0


class CacheStatus(enum.IntEnum):
    OFF = 0
    READY = 1
    NO_MODULE = 2
    OLD_MODULE = 3
    NO_WINDOW = 4
    NO_DISK = 5


@dataclass(frozen=True)
class Caching:
    KIND: ClassVar[int] = 9

    status: CacheStatus
    error: int = 0
    want: int = 0
    disk_seq: int = 0
    """Rises with each disk that the guest finds. Zero if its daemon knows no addresses."""
    chunks: int = 0
    room_chunks: int = 0
    stored_blocks: int = 0
    disks: int = 0
    disks_aside: int = 0
    hits: int = 0
    misses: int = 0
    bypassed: int = 0
    lost_blocks: int = 0
    remote: Borrowing | None = field(default=None, kw_only=True)
    """None if its daemon knows no remote cache."""

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        status, *figures = unpack("cache", _CACHING, payload, max(CacheStatus))
        rest = payload[_CACHING.size :]
        remote = Borrowing(*unpack("remote cache", _BORROWING, rest)) if rest else None
        if remote and remote.error > MAX_ERRNO:
            raise ProtocolError(f"remote cache figures with error {remote.error}")
        return cls(CacheStatus(status), *figures, remote=remote)
