# SPDX-License-Identifier: Apache-2.0
"""A model of a cloud whose hosts page, with the real admission rule, cold policy and planner.

A guest needs its working set, or its floor if that is more. In a row of the trace in which those do
not fit a host, the cold policy decides who goes short, and whether the host counts as starved. The
planner runs once in each row, and knows nothing of the rows to come.
"""

import functools
import math
import random
from dataclasses import dataclass

import numpy

from memlego_plugin.conf.options import DEFAULT_OVERHEAD_MB
from memlego_plugin.policy import cold, rebalance
from memlego_plugin.policy.admission import Capacity, Commitment, Load
from memlego_plugin.policy.needs import DAY_S, STARVED_AFTER_S, Needs
from memlego_plugin.policy.offer import Offer, Request
from memlego_plugin.policy.report import Report
from memlego_plugin.spec.flavor import FLOOR_CLASS
from memlego_plugin.spec.model import LEAST_FLOOR_MB
from tests.bench import paging
from tests.bench.trace import ROW_S

HOST_MB = 128 << 10
"""The least that holds the trace's largest machine."""
# With higher floors, admission ends the search before any guest goes short.
FLOOR_ONE_IN = 32
# Until starvation counts, and half of the timer's period.
NOTICE_S = STARVED_AFTER_S + 30
AT_ONCE, LINK_MB_S, SET_UP_S = 2, 1000, 10
_ROOM_MB = HOST_MB - cold.headroom_mb(HOST_MB)


@dataclass(frozen=True)
class Population:
    requests: list[Request]
    needs_mb: numpy.ndarray
    """By row, and then by guest."""


@dataclass(frozen=True)
class Outcome:
    short: float
    """The part of all guests' time."""
    migrations_per_guest_day: float


@dataclass(frozen=True)
class Shortage:
    """Of one host in one row."""

    guests: float = 0.0
    """How many are short, on average."""
    is_starved: bool = False


@functools.cache
def request_of(ram_mb):
    floor_mb = max(LEAST_FLOOR_MB, ram_mb // FLOOR_ONE_IN)
    return Request((), (), Commitment(ram_mb, floor_mb), ("balloon",))


def offer_of(budget_mb, requests):
    capacity = Capacity(budget_mb, 0, DEFAULT_OVERHEAD_MB, None, pages=True)
    load = Load().plus(each.commitment for each in requests)
    report = Report(True, capacity, ("balloon",), 0.0, 0.0, load, {})
    return Offer({FLOOR_CLASS: budget_mb}, frozenset(), report)


def population(machines, count, seed):
    """Copies of a machine begin on different days, and so keep its hours."""
    dice, rows = random.Random(seed), max(len(machine.active) for machine in machines)
    requests, needs_mb = [], numpy.empty((count, rows), numpy.int32)
    actives = [numpy.pad(each.active, (0, rows - len(each.active))) for each in machines]
    for index in range(count):
        number, day = dice.randrange(len(machines)), dice.randrange(7)
        ram_mb = min(machines[number].ram_mb, HOST_MB)
        requests.append(request := request_of(ram_mb))
        active_mb = numpy.roll(actives[number], day * DAY_S // ROW_S) * ram_mb
        needs_mb[index] = numpy.maximum(active_mb, request.commitment.min_mb) + DEFAULT_OVERHEAD_MB
    return Population(requests, needs_mb.T.copy())


def _model(ram_mb, floor_mb, active_mb):
    """Its cold memory has been paged out already."""
    guest = paging.Guest(ram_mb, floor_mb, DEFAULT_OVERHEAD_MB, active_mb, [active_mb])
    guest.fixed_mb = DEFAULT_OVERHEAD_MB
    return guest


class Cluster:
    def __init__(self, guests, hosts, count, one_row_in=1):
        """With the first `count` guests. Each goes to the host that has sold the least."""
        self._requests, self._rows = guests.requests[:count], guests.needs_mb[::one_row_in, :count]
        self._ids = [*map(str, range(count))]
        self._least_mb = [each.commitment.min_mb + DEFAULT_OVERHEAD_MB for each in self._requests]
        self._members, sold_mb = [[] for _ in range(hosts)], [0] * hosts
        for index, request in enumerate(self._requests):
            host = sold_mb.index(min(sold_mb))
            self._members[host].append(index)
            sold_mb[host] += request.commitment.ram_mb
        self.density = sum(sold_mb) / hosts / HOST_MB
        self._needs = [Needs() for _ in range(hosts)]
        self._offers = [*map(self._offer, range(hosts))]
        self._moved_at = {}
        self._migrations = 0

    def run(self, rebalances, most_short=math.inf):
        """It stops early once guests have been short for `most_short` of all their time."""
        all_s, short_s = self._rows.size * ROW_S, 0.0
        for row, array in enumerate(self._rows):
            needs_mb = array.tolist()
            shorts = [self._short(members, needs_mb) for members in self._members]
            short_s += sum(short.guests for short in shorts) * ROW_S
            if rebalances:
                short_s -= self._rebalance(row * ROW_S, needs_mb, shorts)
            if short_s > most_short * all_s:
                break
        return Outcome(short_s / all_s, self._migrations / (all_s / DAY_S))

    def _short(self, members, needs_mb):
        if sum(map(needs_mb.__getitem__, members)) <= _ROOM_MB:
            return Shortage()
        guests, floors_mb = [], 0
        for n in members:
            if needs_mb[n] > self._least_mb[n]:
                size = self._requests[n].commitment
                guests.append(_model(size.ram_mb, size.min_mb, needs_mb[n] - DEFAULT_OVERHEAD_MB))
            else:
                floors_mb += needs_mb[n]
        # The policy takes nothing from those, so they may as well be one.
        guests.append(_model(floors_mb, floors_mb, floors_mb - DEFAULT_OVERHEAD_MB))
        host = paging.MemLego(HOST_MB, 0, guests, ROW_S, paging.Costs(), is_coarse=True)
        host.play(0)
        return Shortage(host.unfit_s / ROW_S, host.squeezed_s >= STARVED_AFTER_S)

    def _rebalance(self, now, needs_mb, shorts):
        """Returns how much of the row's short time that saves."""
        seen, saved_s = [], 0.0
        for members, needs, short in zip(self._members, self._needs, shorts, strict=True):
            needs.note(now, {self._ids[n]: needs_mb[n] for n in members}, short.is_starved)
            seen.append(needs.of_host(now, _ROOM_MB, short.is_starved))
        lanes_s = [NOTICE_S] * AT_ONCE
        for move in rebalance.plan([self._host(*each, now) for each in enumerate(seen)]).moves:
            (guest,) = move.guests
            done_s = min(lanes_s) + SET_UP_S + guest.held_mb / LINK_MB_S
            if done_s > ROW_S:
                break
            lanes_s[lanes_s.index(min(lanes_s))] = done_s
            hosts = int(move.source), int(move.destination)
            self._members[hosts[0]].remove(int(guest.id))
            self._members[hosts[1]].append(int(guest.id))
            self._moved_at[guest.id], self._migrations = now, self._migrations + 1
            for host in hosts:
                before, shorts[host] = shorts[host], self._short(self._members[host], needs_mb)
                saved_s += (before.guests - shorts[host].guests) * (ROW_S - done_s)
                self._offers[host] = self._offer(host)
        return saved_s

    def _offer(self, host):
        return offer_of(HOST_MB, (self._requests[n] for n in self._members[host]))

    def _host(self, index, need, now):
        """A guest has touched all of its RAM, and so takes that long to move."""
        guests = []
        if rebalance.needs_relief(need):
            for key, own in self._needs[index].of_guests().items():
                request, rests = self._requests[int(key)], now - self._moved_at.get(key, -math.inf)
                stays = "it has moved" if rests < rebalance.REST_S else None
                ram_mb = request.commitment.ram_mb
                guests.append(rebalance.Guest(key, request, own, ram_mb, stays_because=stays))
        return rebalance.Host(str(index), need, self._offers[index], guests)
