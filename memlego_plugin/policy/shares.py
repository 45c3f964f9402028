# SPDX-License-Identifier: Apache-2.0
"""Weighted max-min fairness, for RAM and for the pool."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Claim:
    least: int
    most: int
    weight: int


def split(total: int, claims: Mapping[str, Claim]) -> dict[str, int]:
    """Give each claim the same amount per unit of weight, kept within its bounds.

    Each gets its least even if `total` does not cover that. Otherwise the result
    adds up to `total`, or to all that was asked for.
    """
    result = {key: claim.least for key, claim in claims.items()}
    flexible = {key: claim for key, claim in claims.items() if claim.most > claim.least}
    # As the level rises, a claim starts to grow at least/weight and stops at most/weight.
    edges = sorted(
        (amount / claim.weight, stops, key, amount)
        for key, claim in flexible.items()
        for stops, amount in ((False, claim.least), (True, claim.most))
    )
    growing: dict[str, Claim] = {}
    settled = sum(result.values())
    weight = 0
    for _, stops, key, amount in edges:
        claim = flexible[key]
        if (total - settled) * claim.weight <= amount * weight:
            break
        if stops:
            del growing[key]
            result[key] = amount
            settled, weight = settled + amount, weight - claim.weight
        else:
            growing[key] = claim
            settled, weight = settled - amount, weight + claim.weight

    for key, claim in growing.items():
        result[key] = max(claim.least, (total - settled) * claim.weight // weight)
    rounded_off = total - sum(result.values())
    for key in sorted(growing):
        if rounded_off > 0 and result[key] < growing[key].most:
            result[key] += 1
            rounded_off -= 1
    return result
