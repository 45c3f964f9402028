# SPDX-License-Identifier: Apache-2.0
"""How many chunks each guest may hold."""

from collections.abc import Mapping
from dataclasses import dataclass

from memlego_plugin.policy.shares import Claim, split

_MOST_HEADROOM_CHUNKS = 32
_SWAP_KEEPS_ONE_IN = 8


@dataclass(frozen=True)
class SwapWish:
    want_chunks: int
    ceiling_chunks: int
    shares: int


@dataclass(frozen=True)
class BurstWish:
    working_chunks: int
    whole_chunks: int
    stuck_chunks: int
    """What it holds and will not give back."""
    shares: int


@dataclass(frozen=True)
class Limits:
    swap: dict[str, int]
    burst: dict[str, int]


def limits(pool_chunks: int, wishes: Mapping[str, SwapWish]) -> dict[str, int]:
    """The split of a pool that serves only as swap."""
    return divide(pool_chunks, wishes, {}).swap


def divide(
    pool_chunks: int, swaps: Mapping[str, SwapWish], bursts: Mapping[str, BurstWish]
) -> Limits:
    """Split the pool by shares. The limits never add up to more than it, unless burst is stuck.

    A guest has one share for both uses. Burst that holds only cold memory is kept
    while no guest has a better use for it.
    """
    swap_chunks = {key: _with_headroom(wish) for key, wish in swaps.items()}
    wishes = {key: BurstWish(0, 0, 0, wish.shares) for key, wish in swaps.items()} | dict(bursts)
    parts = {key: wish.stuck_chunks for key, wish in wishes.items()}
    for cold_too in (False, True):
        claims = {}
        for key, wish in wishes.items():
            burst = max(wish.whole_chunks if cold_too else wish.working_chunks, wish.stuck_chunks)
            claims[key] = Claim(parts[key], swap_chunks.get(key, 0) + burst, wish.shares)
        parts = split(pool_chunks, claims)

    result = Limits({}, {})
    for key, wish in wishes.items():
        part, swap = parts[key], swap_chunks.get(key, 0)
        # RAM is far faster than swap, but swap needs some chunks to take a sudden rise.
        working = min(wish.working_chunks, part - min(swap, part // _SWAP_KEEPS_ONE_IN))
        swap = min(swap, part - max(working, wish.stuck_chunks))
        if key in swaps:
            result.swap[key] = swap
        if key in bursts:
            result.burst[key] = min(wish.whole_chunks, part - swap)
    return result


def _with_headroom(wish: SwapWish) -> int:
    """A guest starts moving pages to disk a quarter below its limit, or 32 chunks below if
    that is nearer. The headroom keeps it from doing so while the pool has room.
    """
    headroom = min(-(-wish.want_chunks // 3), _MOST_HEADROOM_CHUNKS)
    return min(wish.want_chunks + headroom, wish.ceiling_chunks)
