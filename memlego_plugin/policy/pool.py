# SPDX-License-Identifier: Apache-2.0
"""How many chunks each guest may hold."""

from collections.abc import Mapping
from dataclasses import dataclass

from memlego_plugin.policy.shares import Claim, split

_MOST_HEADROOM_CHUNKS = 32


@dataclass(frozen=True)
class SwapWish:
    want_chunks: int
    ceiling_chunks: int
    shares: int


def limits(pool_chunks: int, wishes: Mapping[str, SwapWish]) -> dict[str, int]:
    """Split the pool by shares. The limits never add up to more than it.

    A guest starts moving pages to disk a quarter below its limit, or 32 chunks
    below if that is nearer. Adding that headroom to each wish keeps it from
    doing so while the pool has room.
    """
    claims = {}
    for key, wish in wishes.items():
        headroom = min(-(-wish.want_chunks // 3), _MOST_HEADROOM_CHUNKS)
        claims[key] = Claim(0, min(wish.want_chunks + headroom, wish.ceiling_chunks), wish.shares)
    return split(pool_chunks, claims)
