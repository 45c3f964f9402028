# SPDX-License-Identifier: Apache-2.0
"""Having the kernel hold the floors and the budget, which it does while the agent is dead too."""

import logging
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from memlego_plugin.bricks.cold.guest import GuestCold
from memlego_plugin.bricks.cold.prefetch import HUGE_MB
from memlego_plugin.core import accounting
from memlego_plugin.core.log_once import LogOnce
from memlego_plugin.core.state import HostState
from memlego_plugin.core.tasks import Worker
from memlego_plugin.host import cgroups
from memlego_plugin.policy import cold

LOG = logging.getLogger(__name__)

# systemd resets them when it reloads.
_RECHECK_S = 5.0

_Terms = tuple[dict[Path, int], int]


class Limits:
    def __init__(self, host: HostState, in_thread: Worker) -> None:
        self._host = host
        self._in_thread = in_thread
        self._overrides = cgroups.Overrides(host.settings.pool_dir / "cgroups.json")
        self._log_once = LogOnce(LOG, "Cannot set the guests' cgroups: %s")
        self._applied: _Terms | None = None
        self._applied_at = -math.inf

    async def follow(self, running: Sequence[GuestCold]) -> None:
        """They are lifted when the host does not page, or has no managed guest."""
        is_needed = self._host.paging and any(g.in_ledger for g in self._host.guests.values())
        terms = self._terms(running) if is_needed else None
        if terms != self._applied or time.monotonic() > self._applied_at + _RECHECK_S:
            self._applied, self._applied_at = terms, time.monotonic()
            work = partial(enforce, self._overrides, *terms) if terms else self._overrides.lift
            with self._log_once.trying():
                await self._in_thread(work)

    def _terms(self, running: Sequence[GuestCold]) -> _Terms:
        """Each group's protection, and what all may hold. Only burst is in them and in the pool."""
        outside_mb = accounting.pool_charge_mb(self._host)
        outside_mb -= sum(own.guest.account.hotplug_mb for own in running)
        protections = {own.group: own.protected_mb() for own in running if own.group}
        # Each vCPU can fault a huge page in before it is made to reclaim. The agent must act first.
        vcpus = sum(own.guest.domain.vcpus for own in running if own.guest.domain)
        budget_mb = self._host.settings.budget_mb
        slack_mb = min(cgroups.SLACK_MB + vcpus * HUGE_MB, cold.headroom_mb(budget_mb) // 2)
        return protections, budget_mb - outside_mb - max(slack_mb, cgroups.SLACK_MB)


def enforce(overrides: cgroups.Overrides, protections: Mapping[Path, int], limit_mb: int) -> None:
    """A protection holds only as far as each group above has it too."""
    sizes_mb: Counter[Path] = Counter()
    for group, size_mb in protections.items():
        for level in cgroups.lineage(group):
            sizes_mb[level / cgroups.PROTECTION] += size_mb
    for top in set(map(cgroups.top_of, protections)):
        # A limit below the protections could be met by nothing but stalling every guest.
        own_mb = max(limit_mb, sizes_mb[top / cgroups.PROTECTION])
        sizes_mb[top / cgroups.LIMIT] = own_mb + cgroups.foreign_mb(top, protections)
    overrides.apply(sizes_mb)
