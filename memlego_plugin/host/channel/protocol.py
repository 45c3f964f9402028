# SPDX-License-Identifier: Apache-2.0
"""Messages on the guest channel. The twin of agent/include/memlego/wire.h."""

import base64
import enum
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from memlego_plugin.chunks import CHUNK_BYTES, MAX_CHUNKS

PORT_NAME = "org.memlego.agent.0"
MAGIC = b"MLGO"
VERSION = 1
MAX_PAYLOAD = 8192
OFFER = 1
REPORT = 2
FETCH = 3
TERMS = 4
PRESSURE = 5
GROUP = 6
PIPES = 7
CACHE = 8
CACHING = 9
CACHE_BY_ADDRESS = 10
MAX_DISKS = 32
SERIAL_BYTES = 20
ADDRESS_BYTES = 48
NO_DISK_SEQ = 2**32 - 1
MAX_LINKS = 256

_PREFIX = struct.Struct("<4sI")
_CHECKED = struct.Struct("<BBH")
_HEADER_BYTES = _PREFIX.size + _CHECKED.size
_OFFER = struct.Struct("<QIII4x")
_REPORT = struct.Struct("<QIIIIQQ")
_TERMS = struct.Struct("<IIIHHI")
_PRESSURE = struct.Struct("<15I")
_GROUP = struct.Struct("<III4x")
_LINK = struct.Struct("<6s6sII")
_PIPES = struct.Struct("<8I4Q")
_CACHE = struct.Struct("<IIII")
_DISK = struct.Struct(f"<{SERIAL_BYTES}sI")
_ADDRESSED_DISK = struct.Struct(f"<{SERIAL_BYTES}sI{SERIAL_BYTES}s{ADDRESS_BYTES}s")
_CACHING = struct.Struct("<IIIIIIIHH4Q")
_PAGES_PER_CHUNK = CHUNK_BYTES // 4096
# A connection may begin in the middle of a frame. More than that is not an accident.
_MOST_GARBAGE = _HEADER_BYTES + MAX_PAYLOAD


class ProtocolError(Exception):
    """The guest did what no daemon would. The message has none of the guest's text."""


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

    def encode(self) -> bytes:
        fields = _OFFER.pack(self.token, self.window_mb, self.swap_chunks, self.limit)
        chunk_map = self.grant.to_bytes(-(-self.grant.bit_length() // 8), "little")
        return frame(OFFER, fields + chunk_map)


@dataclass(frozen=True)
class Report:
    token: int
    status: SwapStatus
    error: int
    want: int
    stored_pages: int
    written_through_pages: int
    demoted_pages: int
    held: int


class TermsFlag(enum.IntFlag):
    DEMAND = 1
    PREFETCH = 2
    BURST = 4
    BOOST = 8


@dataclass(frozen=True)
class Terms:
    flags: TermsFlag
    ram_mb: int
    scan_ms: int
    low_percent: int
    spare_percent: int
    min_mb: int = 0

    def encode(self) -> bytes:
        return frame(TERMS, _TERMS.pack(*vars(self).values()))


class PressureFlag(enum.IntFlag):
    HAS_TERMS = 1
    ASKS = 2
    HAS_PSI = 4
    SCANNED = 8
    CAN_BURST = 16


_KNOWN_FLAGS = sum(PressureFlag)


@dataclass(frozen=True)
class Pressure:
    flags: PressureFlag
    ballooned_mb: int = 0
    movable_mb: int = 0
    free_mb: int = 0
    available_mb: int = 0
    swap_free_mb: int = 0
    hot_anon_mb: int = 0
    hot_file_mb: int = 0
    cold_anon_mb: int = 0
    refault_kb_s: int = 0
    swap_out_kb_s: int = 0
    prefetched_mb: int = 0
    growth_kb_s: int = 0
    swapped_mb: int = 0
    stall_percent: int = 0


@dataclass(frozen=True)
class Link:
    """A NIC of a co-resident member, and one of the guest's own on the same network."""

    theirs: bytes
    ours: bytes
    slot: int
    seat: int


@dataclass(frozen=True)
class Roster:
    is_member: bool = False
    window_mb: int = 0
    seat: int = 0
    links: tuple[Link, ...] = ()

    @property
    def token(self) -> int:
        """Made from the rest, so that a new agent knows what a guest has been told."""
        return zlib.crc32(self._payload(0)) >> 1 | 1 if self.is_member else 0

    def encode(self) -> bytes:
        return frame(GROUP, self._payload(self.token))

    def _payload(self, token: int) -> bytes:
        links = (_LINK.pack(*vars(link).values()) for link in self.links)
        return _GROUP.pack(token, self.window_mb, self.seat) + b"".join(links)


class PipeStatus(enum.IntEnum):
    OFF = 0
    READY = 1
    STARTING = 2
    NO_MODULE = 3
    OLD_MODULE = 4


@dataclass(frozen=True)
class Pipes:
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
            serial, label, address = (
                disk.serial.encode(),
                disk.label.encode(),
                disk.address.encode(),
            )
            by_address += _ADDRESSED_DISK.pack(serial, disk.is_chosen, label, address)
            if disk.is_known_by_serial:
                by_serial += _DISK.pack(serial, disk.is_chosen)
        return frame(CACHE_BY_ADDRESS, by_address) + frame(CACHE, by_serial)


class CacheStatus(enum.IntEnum):
    OFF = 0
    READY = 1
    NO_MODULE = 2
    OLD_MODULE = 3
    NO_WINDOW = 4
    NO_DISK = 5


@dataclass(frozen=True)
class Caching:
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


@dataclass(frozen=True)
class Fetch:
    """A request for the bundle. A shell script sends it, so both its forms are constants."""

    by_hand: bool
    """The tenant asks, and not cloud-init."""

    def encode(self) -> bytes:
        return frame(FETCH, bytes([self.by_hand]))


def encode_bundle(archive: bytes) -> bytes:
    """The answer to a fetch is lines of text and no frame, so that sed can find it."""
    return b"\nMEMLEGO-BUNDLE-1\n" + base64.encodebytes(archive) + b"MEMLEGO-END\n"


def frame(kind: int, payload: bytes, version: int = VERSION) -> bytes:
    checked = _CHECKED.pack(version, kind, len(payload)) + payload
    return _PREFIX.pack(MAGIC, zlib.crc32(checked)) + checked


class Decoder:
    """Turns a guest's bytes into messages, in bounded space and time."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._garbage = 0

    def feed(self, data: bytes) -> Iterator[Report | Pressure | Pipes | Caching | Fetch | None]:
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
            if kind == FETCH:
                yield Fetch(by_hand=any(payload[:1]))
            elif kind == PRESSURE:
                yield _decode_pressure(payload)
            elif kind == PIPES:
                yield _decode_pipes(payload)
            elif kind == CACHING:
                yield _decode_caching(payload)
            else:
                yield _decode_report(payload) if kind == REPORT else None

    def _skip(self) -> None:
        start = self._buffer.find(MAGIC, 1)
        count = start if start > 0 else len(self._buffer) - len(MAGIC) + 1
        del self._buffer[:count]
        self._garbage += count
        if self._garbage > _MOST_GARBAGE:
            raise ProtocolError(f"more than {_MOST_GARBAGE} bytes of garbage")


def _decode_pressure(payload: bytes) -> Pressure:
    if len(payload) < _PRESSURE.size:
        raise ProtocolError(f"pressure figures of {len(payload)} bytes")
    flags, *figures = _PRESSURE.unpack_from(payload)
    # Python would keep every unknown combination for good.
    return Pressure(PressureFlag(flags & _KNOWN_FLAGS), *figures)


def _decode_pipes(payload: bytes) -> Pipes:
    if len(payload) < _PIPES.size:
        raise ProtocolError(f"pipe figures of {len(payload)} bytes")
    status, error, *figures = _PIPES.unpack_from(payload)
    if status > max(PipeStatus) or error > 4095:
        raise ProtocolError(f"pipe figures with status {status} and error {error}")
    return Pipes(PipeStatus(status), error, *figures)


def _decode_caching(payload: bytes) -> Caching:
    if len(payload) < _CACHING.size:
        raise ProtocolError(f"cache figures of {len(payload)} bytes")
    status, error, *figures = _CACHING.unpack_from(payload)
    if status > max(CacheStatus) or error > 4095:
        raise ProtocolError(f"cache figures with status {status} and error {error}")
    return Caching(CacheStatus(status), error, *figures)


def _decode_report(payload: bytes) -> Report:
    if not _REPORT.size <= len(payload) <= _REPORT.size + MAX_CHUNKS // 8:
        raise ProtocolError(f"a report of {len(payload)} bytes")
    token, status, error, want, stored, written_through, demoted = _REPORT.unpack_from(payload)
    held = int.from_bytes(payload[_REPORT.size :], "little")
    if status > max(SwapStatus) or error > 4095:
        raise ProtocolError(f"a report with status {status} and error {error}")
    if want > MAX_CHUNKS or stored > held.bit_count() * _PAGES_PER_CHUNK:
        raise ProtocolError(
            f"absurd figures: it wants {want} chunks, "
            f"and has {stored} pages in {held.bit_count()} chunks"
        )
    return Report(token, SwapStatus(status), error, want, stored, written_through, demoted, held)
