# SPDX-License-Identifier: Apache-2.0
"""How much idle RAM a host lends to other hosts' guests, and whose a guest borrows."""

import math
import random
from collections.abc import Mapping

LEAST_MB = 64


def lent_mb(spare_mb: int, before_mb: int, most_mb: int) -> int:
    """Any change empties the cache, so half of what is spare is lent, and kept while it fits."""
    wanted_mb = min(most_mb, spare_mb // 2)
    if before_mb > spare_mb:
        return 0
    return wanted_mb if wanted_mb >= max(2 * before_mb, LEAST_MB) else before_mb


def choose_lender(guest: str, sizes_mb: Mapping[str, int]) -> str:
    """By rendezvous hashing: each lender gets guests in proportion to its size."""

    def distance(host: str) -> float:
        return -math.log1p(-random.Random(f"{guest} {host}").random()) / sizes_mb[host]

    return min(sizes_mb, key=distance)
