# SPDX-License-Identifier: Apache-2.0
"""The cache brick, as the host sees it."""

from typing import Any

from memlego_plugin.bricks.cache.guest import REVOKED, GuestCache
from memlego_plugin.bricks.cache.messages import Caching
from memlego_plugin.core import inactive
from memlego_plugin.core.brick import Brick, Metric
from memlego_plugin.spec import Spec

_RESULTS = {"hit": "hits", "miss": "misses", "bypass": "bypassed"}


class Cache(Brick[GuestCache]):
    name = "cache"
    per_guest = GuestCache
    receives = Caching
    metrics = (
        Metric.of_size(
            "pool_cache", "pool_cache_mb", "The granted part that is cache, and yields."
        ),
        Metric.of_size("guest_cache", "cache_mb", "Pool memory that it holds as disk cache."),
        Metric(
            "guest_cache_reads",
            "Reads of its cached disks.",
            lambda g: g["cache"] and {result: g["cache"][key] for result, key in _RESULTS.items()},
            is_counter=True,
            label="result",
        ),
        Metric(
            "guest_cache_revoked_bytes",
            "Cache that the host has taken back.",
            lambda g: g["cache"] and g["totals"][REVOKED] << 20,
            is_counter=True,
        ),
    )

    def wanted(self, spec: Spec) -> bool:
        return bool(spec.cache_mb)

    def unavailable(self) -> str | None:
        return inactive.no_shared_memory(self.host)

    def add_status(self, status: dict[str, Any]) -> None:
        status["host"]["pool_cache_mb"] = sum(guest["cache_mb"] for guest in status["guests"])
