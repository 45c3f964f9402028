# SPDX-License-Identifier: Apache-2.0
"""Whether a host would take an instance, by Placement's accounts and by MemLego's filter."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, replace

from typing_extensions import Self

from memlego_plugin.policy.admission import Commitment
from memlego_plugin.policy.report import Report
from memlego_plugin.spec.flavor import FLOOR_CLASS

_MOST_INSTANCES = 10_000


@dataclass(frozen=True)
class Request:
    resources: tuple[tuple[str, int], ...]
    traits: tuple[tuple[str, bool], ...]
    """True for those that a host must have, and False for those that it must not."""
    commitment: Commitment
    bricks: tuple[str, ...]


@dataclass(frozen=True)
class Offer:
    free: Mapping[str, int]
    """By resource class. Another provider may have the others, as for shared disks."""
    traits: frozenset[str]
    report: Report | None = None

    def obstacle(self, request: Request) -> str | None:
        """MemLego's own reason comes first, as Placement's would only follow from it."""
        if request.bricks and FLOOR_CLASS not in self.free:
            return "it does not have MemLego, only observes, or is drained"
        if (told := self.report) and (
            reason := told.obstacle(request.bricks)
            or told.shortfall(told.load.plus([request.commitment]))
        ):
            return reason
        for name, is_required in request.traits:
            if is_required != (name in self.traits):
                return f"it {'lacks' if is_required else 'has'} the trait {name}"
        for name, amount in request.resources:
            if (free := self.free.get(name, amount)) < amount:
                return f"Placement has {free} {name} left on it, and the flavor needs {amount}"
        return None

    def less(self, request: Request, count: int = 1) -> Self:
        taken, told = dict(request.resources), self.report
        return replace(
            self,
            free={name: free - count * taken.get(name, 0) for name, free in self.free.items()},
            report=told and replace(told, load=told.load.plus([request.commitment] * count)),
        )

    def room_for(self, request: Request) -> tuple[int, str | None]:
        """How many fit, and why the next would not."""

        def after(count: int) -> str | None:
            return self.less(request, count).obstacle(request)

        count = bisect.bisect(range(_MOST_INSTANCES), False, key=lambda n: bool(after(n)))
        return count, after(count)
