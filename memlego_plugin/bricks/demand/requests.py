# SPDX-License-Identifier: Apache-2.0
"""A guest's request for memory, from its ask until it has all that was planned for it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from memlego_plugin.host.token_bucket import TokenBucket

URGENT_S = 2.0
LONGEST_S = 10.0
# A guest that is still growing soon wants more, which is part of the same request.
LINGER_S = 0.2
# So that no guest has more than its CPU weight for over a tenth of the time.
REQUESTS_PER_SECOND = 0.05
REQUEST_BURST = 10
PHASES = ("decided", "first_freed", "first_grant", "done")


@dataclass
class Request:
    asked_at: float
    from_mb: int
    wanted_mb: int
    donors: Mapping[str, int]
    """Their sizes when they were told to give."""
    granted_mb: int = 0
    phases_ms: dict[str, int] = field(default_factory=dict)
    """When each of PHASES was first seen, from the ask."""

    def mark(self, phase: str, now: float) -> None:
        self.phases_ms.setdefault(phase, round((now - self.asked_at) * 1000))


class Requests:
    """Of one guest. All sizes include burst."""

    def __init__(self) -> None:
        self.open: Request | None = None
        self.last: Request | None = None
        self.count = 0
        self.throttled = 0
        self._bucket = TokenBucket(REQUESTS_PER_SECOND, REQUEST_BURST)

    def begin(
        self, asked_at: float, size_mb: int, planned_mb: int, donors: Mapping[str, int], now: float
    ) -> None:
        """An ask that opens no request is still served, at the ordinary rate."""
        if self.open or planned_mb <= size_mb:
            return
        if not self._bucket.take(now):
            self.throttled += 1
            return
        self.count += 1
        self.open = Request(asked_at, size_mb, planned_mb - size_mb, donors)
        self.open.mark("decided", now)

    def follow(
        self, size_mb: int, planned_mb: int, sizes: Mapping[str, int], now: float
    ) -> Request | None:
        """Returns the request if this is its end."""
        request = self.open
        if not request:
            return None
        request.wanted_mb = max(request.wanted_mb, planned_mb - request.from_mb)
        request.granted_mb = max(0, size_mb - request.from_mb)
        if any(sizes.get(key, from_mb) < from_mb for key, from_mb in request.donors.items()):
            request.mark("first_freed", now)
        if request.granted_mb:
            request.mark("first_grant", now)
        if size_mb >= planned_mb:
            request.mark("done", now)
        else:
            request.phases_ms.pop("done", None)
        done_s = request.phases_ms.get("done", math.inf) / 1000
        if now - request.asked_at < min(done_s + LINGER_S, LONGEST_S):
            return None
        self.open, self.last = None, request
        return request

    def is_urgent(self, now: float) -> bool:
        return self.open is not None and now - self.open.asked_at < URGENT_S
