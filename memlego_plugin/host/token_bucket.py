# SPDX-License-Identifier: Apache-2.0
"""Limiting how often a guest may do something."""

from dataclasses import dataclass


@dataclass
class TokenBucket:
    per_second: float
    burst: int
    _owed: float = 0.0
    _at: float = 0.0

    def take(self, now: float, count: int = 1) -> bool:
        self._owed = max(0, self._owed - (now - self._at) * self.per_second)
        self._at = now
        allowed = self._owed + count <= self.burst
        self._owed += count * allowed
        return allowed
