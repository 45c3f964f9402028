# SPDX-License-Identifier: Apache-2.0
"""Who may cache in the part of the pool that swap and burst leave."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from memlego_plugin.policy.shares import Claim, split

_MEMORY_S = 60.0
# So that a guest which hardly reads does not seem to gain from its cache.
_IDLE_READS = 600
_STEPS = 4
_MOST_BONUS = 3


@dataclass(frozen=True)
class Record:
    """A guest's reads, of which older ones count for less. They are its own word."""

    hits: float = 0.0
    misses: float = 0.0

    def after(self, seconds: float, hits: int, misses: int) -> "Record":
        kept = math.exp(-seconds / _MEMORY_S)
        return Record(self.hits * kept + hits, self.misses * kept + misses)

    def weight(self, shares: int) -> int:
        """Hits earn up to four times a guest's shares, so that is all that a lie is worth."""
        part = self.hits / (self.hits + self.misses + _IDLE_READS)
        return shares * (_STEPS + round(_STEPS * _MOST_BONUS * part))


@dataclass(frozen=True)
class CacheRequest:
    want_chunks: int
    weight: int


def divide(spare_chunks: int, requests: Mapping[str, CacheRequest]) -> dict[str, int]:
    claims = {key: Claim(0, asks.want_chunks, asks.weight) for key, asks in requests.items()}
    return split(max(0, spare_chunks), claims)
