# SPDX-License-Identifier: Apache-2.0
"""Which guests should leave which starved hosts, and where they should go.

A host that is starved now is relieved until its guests' present needs fit it. One that was starved
in the last day is relieved until its peak would have fitted, if other hosts can take that peak
beside their own. If one guest's leaving is enough, the cheapest such guest goes. Until then, the
one that frees the most goes.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from memlego_plugin.policy.needs import DAY_S, GuestNeed, HostNeed
from memlego_plugin.policy.offer import Offer, Request

REST_S = DAY_S
"""A guest that has moved stays where it is for this long."""

# Of a host's room. It is relieved down to this, and filled up to it.
_FULL_PART = 0.95
# A move that frees less than this part of the excess is not worth its trouble.
_LEAST_RELIEF_PART = 0.02
# What a migration is taken to copy. It only weighs a guest's size against its dirty rate.
_LINK_MB_S = 1000
_MOST_DIRTY_PART = 0.9


@dataclass(frozen=True, slots=True)
class Guest:
    id: str
    request: Request
    need: GuestNeed
    held_mb: int
    """What a migration has to copy: its resident and its cold memory."""
    dirty_mb_s: int = 0
    group: str | None = None
    """Those of one group on one host move together."""
    rivals: str | None = None
    """Those with the same name here never share a host."""
    barred: frozenset[str] = frozenset()
    """Hosts that it must not go to."""
    stays_because: str | None = None

    @property
    def copied_mb(self) -> float:
        """Each pass of a migration copies what was written during the one before."""
        return self.held_mb / (1 - min(self.dirty_mb_s / _LINK_MB_S, _MOST_DIRTY_PART))


@dataclass(frozen=True)
class Host:
    name: str
    need: HostNeed
    offer: Offer | None
    """None if it takes no guests now."""
    guests: Sequence[Guest] = ()
    """Needed only for a host that `needs_relief`."""
    zone: str | None = None


@dataclass(frozen=True)
class Move:
    guests: tuple[Guest, ...]
    source: str
    destination: str
    reason: str


@dataclass
class Plan:
    moves: list[Move] = field(default_factory=list)
    unrelieved: dict[str, str] = field(default_factory=dict)
    """The hosts that will still be starved, and why."""


def needs_relief(need: HostNeed) -> bool:
    return _is_urgent(need) or (need.was_starved and need.peak_mb > need.room_mb)


def plan(hosts: Sequence[Host]) -> Plan:
    result, destinations = Plan(), _Destinations(hosts)
    sources = [host for host in hosts if needs_relief(host.need)]
    sources.sort(key=lambda host: (not _is_urgent(host.need), -_excess_mb(host.need), host.name))
    for host in sources:
        _relieve(host, destinations, result)
    return result


def _is_urgent(need: HostNeed) -> bool:
    """A host counts as starved for a while after it has been relieved."""
    return need.is_starved and need.need_mb > _full_mb(need)


def _full_mb(need: HostNeed) -> int:
    return int(need.room_mb * _FULL_PART)


def _excess_mb(need: HostNeed) -> int:
    return (need.need_mb if _is_urgent(need) else need.peak_mb) - _full_mb(need)


class _Unit:
    """Guests that move together or not at all."""

    def __init__(self, guests: Sequence[Guest], is_urgent: bool) -> None:
        self.guests = tuple(guests)
        self.now_mb = sum(guest.need.now_mb for guest in guests)
        self.peak_mb = sum(guest.need.peak_mb for guest in guests)
        self.relief_mb = self.now_mb if is_urgent else sum(g.need.at_host_peak_mb for g in guests)
        self.copied_mb = sum(guest.copied_mb for guest in guests)
        self.stays_because = next(filter(None, (guest.stays_because for guest in guests)), None)


@dataclass(eq=False)
class _Destination:
    name: str
    offer: Offer
    spare_now_mb: int
    spare_at_peak_mb: int
    rivals: set[str | None] = field(default_factory=set)


class _Ranking:
    """The destinations of a zone by one measure of their room, with the roomiest first."""

    def __init__(self, spare_mb: Callable[[_Destination], int]) -> None:
        self.hosts: list[_Destination] = []
        self.spare_mb = spare_mb

    def add(self, host: _Destination) -> None:
        bisect.insort(self.hosts, host, key=lambda each: (-self.spare_mb(each), each.name))


class _Destinations:
    def __init__(self, hosts: Sequence[Host]) -> None:
        self._zones: dict[str | None, tuple[_Ranking, _Ranking]] = defaultdict(
            lambda: (_Ranking(lambda h: h.spare_at_peak_mb), _Ranking(lambda h: h.spare_now_mb))
        )
        # An offer only ever shrinks, so a refusal is for good.
        self._refusers: dict[Request, set[str]] = defaultdict(set)
        for host in hosts:
            need, full_mb = host.need, _full_mb(host.need)
            if host.offer and not need.is_starved:
                spares_mb = full_mb - need.need_mb, full_mb - need.peak_mb
                destination = _Destination(host.name, host.offer, *spares_mb)
                for ranking in self._zones[host.zone]:
                    ranking.add(destination)

    def take(self, unit: _Unit, source: Host) -> str | None:
        """Returns the host on which the unit now has a place."""
        at_peak, now = rankings = self._zones[source.zone]
        found = self._find(unit, at_peak, unit.peak_mb)
        if not found and _is_urgent(source.need):
            found = self._find(unit, now, unit.now_mb)
        if not found:
            return None
        host, offer = found
        host.offer = offer
        host.spare_now_mb -= unit.now_mb
        host.spare_at_peak_mb -= unit.peak_mb
        host.rivals.update(guest.rivals for guest in unit.guests if guest.rivals)
        for ranking in rankings:
            ranking.hosts.remove(host)
            ranking.add(host)
        return host.name

    def _find(
        self, unit: _Unit, among: _Ranking, size_mb: int
    ) -> tuple[_Destination, Offer] | None:
        refusers = self._refusers[unit.guests[0].request]
        for host in among.hosts:
            if host.name in refusers:
                continue
            if among.spare_mb(host) < size_mb:
                break
            if offer := self._after(host, unit):
                return host, offer
        return None

    def _after(self, host: _Destination, unit: _Unit) -> Offer | None:
        offer = host.offer
        for guest in unit.guests:
            if host.name in guest.barred or guest.rivals in host.rivals:
                return None
            if offer.obstacle(guest.request):
                if offer is host.offer:
                    self._refusers[guest.request].add(host.name)
                return None
            offer = offer.less(guest.request)
        return offer


def _relieve(host: Host, destinations: _Destinations, result: Plan) -> None:
    groups = defaultdict(list)
    for guest in host.guests:
        groups[guest.group or guest.id].append(guest)
    units = [_Unit(guests, _is_urgent(host.need)) for guests in groups.values()]
    untried, excess_mb = [unit for unit in units if not unit.stays_because], _excess_mb(host.need)
    while excess_mb > 0:
        for unit in _best_first(untried, excess_mb):
            untried.remove(unit)
            if destination := destinations.take(unit, host):
                reason = _reason(host, unit, excess_mb)
                result.moves.append(Move(unit.guests, host.name, destination, reason))
                excess_mb -= unit.relief_mb
                units.remove(unit)
                break
        else:
            break
    has_moved = len(units) < len(groups)
    if _is_urgent(host.need) and excess_mb > (host.need.room_mb - _full_mb(host.need)) * has_moved:
        result.unrelieved[host.name] = _why_not(units, excess_mb)


def _best_first(units: Sequence[_Unit], excess_mb: int) -> list[_Unit]:
    def rank(unit: _Unit) -> tuple[float, float, str]:
        relief_a_migration = min(unit.relief_mb, excess_mb) / len(unit.guests)
        return -relief_a_migration, unit.copied_mb, unit.guests[0].id

    return sorted((u for u in units if u.relief_mb >= excess_mb * _LEAST_RELIEF_PART), key=rank)


def _reason(host: Host, unit: _Unit, excess_mb: int) -> str:
    need, count = host.need, len(unit.guests)
    state = f"was starved in the last day, and its guests have needed {need.peak_mb}"
    if _is_urgent(need):
        state = f"is starved, as its guests need {need.need_mb}"
    who = "This one" if count == 1 else f"This group of {count}"
    why = "the cheapest move that is enough" if unit.relief_mb >= excess_mb else "the most possible"
    return (
        f"{host.name} {state} MiB of {need.room_mb}. {who} frees {unit.relief_mb}, which is {why}"
    )


def _why_not(units: Sequence[_Unit], excess_mb: int) -> str:
    if not units:
        return "it has no instance that could move"
    if any(not unit.stays_because for unit in units):
        return f"no other host in its zone can take guests that would free {excess_mb} MiB more"
    largest = max(units, key=lambda unit: unit.relief_mb)
    return f"none of its instances can move now: of the largest, {largest.stays_because}"
