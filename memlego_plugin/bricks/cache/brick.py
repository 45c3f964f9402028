# SPDX-License-Identifier: Apache-2.0
"""The cache brick, as the host sees it."""

from collections.abc import Sequence
from typing import Any

from memlego_plugin.bricks.cache.guest import REVOKED, GuestCache
from memlego_plugin.bricks.cache.lender import Lender
from memlego_plugin.bricks.cache.messages import Caching
from memlego_plugin.core import inactive
from memlego_plugin.core.brick import Brick, Metric, Plan, Status
from memlego_plugin.core.state import HostState
from memlego_plugin.core.tasks import Loop
from memlego_plugin.spec import Spec

_RESULTS = {"hit": "hits", "miss": "misses", "bypass": "bypassed"}
_REMOTE_RESULTS = {"hit": "hits", "lost": "lost", "bypass": "bypassed", "timeout": "timeouts"}


def _remote_reads(guest: Status) -> dict[str, float] | None:
    if not ((remote := guest["remote_cache"]) and remote["lender"]):
        return None
    return {result: remote[key] for result, key in _REMOTE_RESULTS.items()}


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
        Metric.of_size("lent", "lent_mb", "Idle RAM that other hosts' guests may cache in."),
        Metric(
            "guest_remote_cache_reads",
            "Reads that were for its remote cache.",
            _remote_reads,
            is_counter=True,
            label="result",
        ),
    )

    def __init__(self, host: HostState) -> None:
        super().__init__(host)
        self._lender = Lender(host)

    def wanted(self, spec: Spec) -> bool:
        return bool(spec.cache_mb)

    def unavailable(self) -> str | None:
        return inactive.no_shared_memory(self.host)

    def loops(self) -> Sequence[Loop]:
        settings = self.host.settings
        return [self._lender.run] if settings.lend_mb and not settings.observes else []

    def decide(self, plan: Plan) -> None:
        self._lender.take_back_if_due()

    def add_status(self, status: dict[str, Any]) -> None:
        status["host"]["pool_cache_mb"] = sum(guest["cache_mb"] for guest in status["guests"])
        status["host"]["lent_mb"] = self._lender.size_mb
        status["host"]["lending_error"] = self._lender.failures.error
