# SPDX-License-Identifier: Apache-2.0
"""Which guests keep what is not theirs, and what they are to be held to.

A guest's share is its floor, and its part by weight of the room above all floors.
Holding more is an offence only if the guest is out of its balloon's reach, and that hurts: the
host is over its budget, or another guest is critical below its own share. Keeping chunks beyond a
limit always is one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from memlego_plugin.policy.model import Tuning
from memlego_plugin.policy.shares import Claim, split


@dataclass(frozen=True)
class Holder:
    id: str
    ram_mb: int
    min_mb: int
    shares: int
    held_mb: int
    """Of RAM, with what the host has swapped out."""
    owed_pool_mb: int = 0
    critical: bool = False
    defiant: bool = False
    """Its balloon is silent, stuck, or not what it says."""


@dataclass(frozen=True)
class Standing:
    owing: tuple[float, int] | None = None
    """Since when it has given nothing worth the name, and what it owed then."""
    share_mb: int | None = None
    """Set while it is flagged."""


def judge(
    holders: Sequence[Holder],
    standings: Mapping[str, Standing],
    *,
    room_mb: int,
    free_mb: int,
    now: float,
    tuning: Tuning,
) -> dict[str, Standing]:
    """`room_mb` is for the RAM of `holders`, and `free_mb` is what the budget has left."""
    claims = {each.id: Claim(0, each.ram_mb - each.min_mb, each.shares) for each in holders}
    above = split(room_mb - sum(each.min_mb for each in holders), claims)
    hurts = free_mb < -tuning.dead_band_mb or any(
        each.critical and each.held_mb < each.min_mb + above[each.id] - tuning.dead_band_mb
        for each in holders
    )
    return {
        each.id: _judge(each, standings[each.id], above[each.id], hurts, now=now, tuning=tuning)
        for each in holders
    }


def _judge(
    holder: Holder, past: Standing, above_mb: int, hurts: bool, *, now: float, tuning: Tuning
) -> Standing:
    # Chunks cannot be taken without losing data, so it pays for them in RAM.
    share_mb = holder.min_mb + max(0, above_mb - holder.owed_pool_mb)
    if past.share_mb is not None:
        if holder.held_mb <= max(share_mb, past.share_mb) and not holder.owed_pool_mb:
            return Standing()
        is_near = abs(share_mb - past.share_mb) < tuning.dead_band_mb
        return past if is_near and past.share_mb >= holder.min_mb else Standing(share_mb=share_mb)

    excess_mb = holder.held_mb - share_mb if hurts and holder.defiant else 0
    owed_mb = holder.owed_pool_mb + (excess_mb if excess_mb > tuning.dead_band_mb else 0)
    if not owed_mb:
        return Standing()
    if not past.owing or past.owing[1] - owed_mb >= tuning.stuck_progress_mb:
        return Standing(owing=(now, owed_mb))
    return Standing(share_mb=share_mb) if now - past.owing[0] >= tuning.give_back_s else past
