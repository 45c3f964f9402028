# SPDX-License-Identifier: Apache-2.0
"""What a MemLego host tells the scheduler, in its compute node's stats.

Those are strings, and are a few seconds old. So they name each guest, and the filter can allow
for those that have come or gone since.
"""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from typing_extensions import Self

from memlego_plugin.errors import NoRoomError
from memlego_plugin.policy import admission
from memlego_plugin.policy.admission import Capacity, Commitment, Load
from memlego_plugin.policy.needs import HostNeed

VERSION = 1
_HOST, _INSTANCES, _SIZES = "memlego", "memlego_instances", "memlego_sizes"

Guests = Mapping[str, Commitment]


@dataclass(frozen=True)
class Report:
    agent_up: bool
    capacity: Capacity | None
    """None if the driver has not heard from the agent since it started."""
    bricks: tuple[str, ...]
    pressure: float
    """From 0, with no guest short of memory, to 1, with all of them."""
    pool_free: float
    load: Load
    """Of all the guests."""
    visitors: Guests
    """Those that are not nova's instances on this host: arriving, leaving or foreign."""
    closed: bool = False
    """It is being drained."""
    need: HostNeed | None = None
    """None if its agent is down, only observes, or is of release 0.1."""

    def obstacle(self, bricks: Sequence[str]) -> str | None:
        """Whatever its size. `bricks` is empty for an ordinary instance."""
        if self.closed:
            return "it is being drained"
        if self.need and self.need.is_starved:
            return "its guests are short of memory"
        if bricks and not self.agent_up:
            return "its agent does not answer"
        for brick in bricks:
            if brick not in self.bricks:
                return f"it has no {brick} brick"
        if not self.capacity and self.load.gaps_mb:
            return "its agent does not answer, so its budget is not known"
        return None

    def shortfall(self, load: Load) -> str | None:
        try:
            if self.capacity:
                admission.check_backstop(self.capacity, load)
                admission.check_budget(self.capacity, load)
        except NoRoomError as error:
            return str(error)
        return None

    def to_stats(self, instances: Guests) -> dict[str, str]:
        capacity = self.capacity and dict(vars(self.capacity))
        host = {
            **vars(self),
            "version": VERSION,
            # Version 1 has a fixed set of keys in the capacity, and any number beside it.
            "pages": bool(capacity and capacity.pop("pages")),
            "capacity": capacity,
            "load": vars(self.load),
            "need": self.need and vars(self.need),
            "visitors": {key: [p.ram_mb, p.min_mb] for key, p in self.visitors.items()},
        }
        uuids = sorted(instances)  # so that nova does not save a report that says nothing new
        sizes = [[instances[key].ram_mb, instances[key].min_mb] for key in uuids]
        compact = functools.partial(json.dumps, separators=(",", ":"))
        return {_HOST: compact(host), _INSTANCES: " ".join(uuids), _SIZES: compact(sizes)}

    @classmethod
    def from_stats(cls, stats: Mapping[str, str]) -> Self | None:
        """None for a host without MemLego. Raises ValueError for what it cannot read."""
        if _HOST not in stats:
            return None
        try:
            host = json.loads(stats[_HOST])
            if host["version"] != VERSION:
                raise ValueError(f"version {host['version']}, where this release reads {VERSION}")
            return cls(
                agent_up=host["agent_up"],
                capacity=host["capacity"] and Capacity.among(host | host["capacity"]),
                bricks=tuple(host["bricks"]),
                pressure=host["pressure"],
                pool_free=host["pool_free"],
                load=Load(**host["load"]),
                visitors={key: Commitment(*pair) for key, pair in host["visitors"].items()},
                closed=host.get("closed", False),
                need=host.get("need") and HostNeed(**host["need"]),
            )
        except (KeyError, TypeError) as error:
            raise ValueError(repr(error)) from None


def unreported(stats: Mapping[str, str], uuids: Iterable[str]) -> set[str]:
    return set(uuids).difference(stats[_INSTANCES].split())


def instances(stats: Mapping[str, str]) -> dict[str, Commitment]:
    return dict(zip(stats[_INSTANCES].split(), _sizes(stats[_SIZES]), strict=True))


def _sizes(text: str) -> list[Commitment]:
    # A cloud has few flavors, so nearly every pair has been seen before.
    return list(map(_commitment, text[2:-2].split("],["))) if text != "[]" else []


@functools.lru_cache(maxsize=4096)
def _commitment(pair: str) -> Commitment:
    return Commitment(*json.loads(f"[{pair}]"))
