# SPDX-License-Identifier: Apache-2.0
"""How many chunks each guest may hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from memlego_plugin.policy import cache
from memlego_plugin.policy.cache import CacheRequest
from memlego_plugin.policy.shares import Claim, split

_MOST_HEADROOM_CHUNKS = 32
_SWAP_KEEPS_ONE_IN = 8


@dataclass(frozen=True)
class SwapRequest:
    want_chunks: int
    ceiling_chunks: int
    shares: int


@dataclass(frozen=True)
class BurstRequest:
    working_chunks: int
    whole_chunks: int
    stuck_chunks: int
    """What it holds and will not give back."""
    shares: int


@dataclass(frozen=True)
class Limits:
    swap: dict[str, int]
    burst: dict[str, int]


Request = SwapRequest | BurstRequest | CacheRequest


def allocate(
    pool_chunks: int, requests: Sequence[tuple[str, Request]], most_revocable: int | None = None
) -> list[int]:
    """A limit for each request, given with its guest's ID. Cache has what the others leave."""
    swaps = {key: asks for key, asks in requests if isinstance(asks, SwapRequest)}
    bursts = {key: asks for key, asks in requests if isinstance(asks, BurstRequest)}
    caches = {key: asks for key, asks in requests if isinstance(asks, CacheRequest)}
    first = divide(pool_chunks, swaps, bursts)
    spare = pool_chunks - sum(first.swap.values()) - sum(first.burst.values())
    rest = cache.divide(spare if most_revocable is None else min(spare, most_revocable), caches)
    limits = {SwapRequest: first.swap, BurstRequest: first.burst, CacheRequest: rest}
    return [limits[type(asks)][key] for key, asks in requests]


def divide(
    pool_chunks: int, swaps: Mapping[str, SwapRequest], bursts: Mapping[str, BurstRequest]
) -> Limits:
    """Split the pool by shares. The limits never add up to more than it, unless burst is stuck.

    A guest has one share for both uses. Burst that holds only cold memory is kept
    while no guest has a better use for it.
    """
    swap_chunks = {key: _with_headroom(asks) for key, asks in swaps.items()}
    requests = {key: BurstRequest(0, 0, 0, asks.shares) for key, asks in swaps.items()} | dict(
        bursts
    )
    parts = {key: asks.stuck_chunks for key, asks in requests.items()}
    for cold_too in (False, True):
        claims = {}
        for key, asks in requests.items():
            burst = max(asks.whole_chunks if cold_too else asks.working_chunks, asks.stuck_chunks)
            claims[key] = Claim(parts[key], swap_chunks.get(key, 0) + burst, asks.shares)
        parts = split(pool_chunks, claims)

    result = Limits({}, {})
    for key, asks in requests.items():
        part, swap = parts[key], swap_chunks.get(key, 0)
        # RAM is far faster than swap, but swap needs some chunks to take a sudden rise.
        working = min(asks.working_chunks, part - min(swap, part // _SWAP_KEEPS_ONE_IN))
        swap = min(swap, part - max(working, asks.stuck_chunks))
        if key in swaps:
            result.swap[key] = swap
        if key in bursts:
            result.burst[key] = min(asks.whole_chunks, part - swap)
    return result


def _with_headroom(asks: SwapRequest) -> int:
    """A guest starts moving pages to disk a quarter below its limit, or 32 chunks below if
    that is nearer. The headroom keeps it from doing so while the pool has room.
    """
    headroom = min(-(-asks.want_chunks // 3), _MOST_HEADROOM_CHUNKS)
    return min(asks.want_chunks + headroom, asks.ceiling_chunks)


def is_revocable(request: Request) -> bool:
    return isinstance(request, CacheRequest)
