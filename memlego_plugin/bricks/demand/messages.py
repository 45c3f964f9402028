# SPDX-License-Identifier: Apache-2.0
"""The daemon's terms, and what it says of its guest's memory."""

import enum
import struct
from dataclasses import dataclass
from typing import ClassVar

from typing_extensions import Self

from memlego_plugin.host.channel.protocol import frame, unpack

TERMS = 4

_TERMS = struct.Struct("<IIIHHIII")
_PRESSURE = struct.Struct("<15I")


class TermsFlag(enum.IntFlag):
    DEMAND = 1
    PREFETCH = 2
    BURST = 4
    BOOST = 8
    REST = 16
    TRIM = 32


@dataclass(frozen=True)
class Terms:
    flags: TermsFlag
    ram_mb: int
    scan_ms: int
    low_percent: int
    spare_percent: int
    min_mb: int = 0
    burst_mb: int = 0
    swap_mb: int = 0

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
    KIND: ClassVar[int] = 5

    flags: PressureFlag
    ballooned_mb: int = 0
    burst_mb: int = 0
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

    @classmethod
    def decode(cls, payload: bytes) -> Self:
        flags, *figures = unpack("pressure", _PRESSURE, payload)
        # Python would keep every unknown combination for good.
        return cls(PressureFlag(flags & _KNOWN_FLAGS), *figures)
