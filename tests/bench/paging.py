# SPDX-License-Identifier: Apache-2.0
"""A model of a host that pages its guests out, by the real cold policy or as a stock kernel.

A guest is the replay load. It keeps a ring of data, and its working set is a stretch of that
ring, which grows at its head and shrinks at its tail. So its LRU has one order, and three sizes
describe it: behind the head comes what is resident, then what is in zswap, then what is on disk.
Growth meets them from the other end.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from memlego_plugin.bricks.cold import brick, growth, prefetch, returns
from memlego_plugin.core import rest
from memlego_plugin.host.cgroups import PAGE_TABLES_ONE_IN
from memlego_plugin.host.lru_gen import MOST_GENERATIONS, PROTECTED_GENERATIONS
from memlego_plugin.policy import cold
from memlego_plugin.policy.model import Tuning
from memlego_plugin.spec.model import DEFAULT_SHARES

PAGES_PER_MB = 256
ZSWAP_PART = 0.2
DEADLINE_S = 1.0
"""Work that is this late is dropped."""

_TUNING = Tuning()
_LEAST_MISSING_MB = 1.0
_NOTHING_MB = 1e-6
_PAGES_A_FAULT = 2
# Data that is cold from the start is of the same age in every guest, to within one such slice.
_SLICES = 32
_TICK_S, _SURVEY_S = growth.TICK_S, brick._SURVEY_S
_POLL_S = _SURVEY_S / 2
# The growth that ends a coarse step, as a part of the headroom.
_COARSE_PART = 1 / 4
_COARSE_STEPS_A_ROW = 10
_LEAST_TAKE_MB = 2
_REPEAT_PART = 1 / 8


@dataclass(frozen=True)
class Costs:
    """Times are for one page. The defaults are assumptions about a server with an NVMe disk."""

    zswap_fault_s: float = 10e-6
    disk_fault_s: float = 50e-6
    """A read of 100 microseconds, with one useful page of readahead."""
    reclaim_s: float = 10e-6
    prefetched_s: float = 1e-6
    """The guest waits while the kernel makes a huge page of it."""
    scan_s: float = 20e-9
    """Of each page of the guest, in the search for huge pages that are coming back."""
    touch_s: float = 0.0
    """Of a page that is resident."""
    compression: float = 2.5
    shrinker: float = 1.0
    """Reclaiming 1% of a guest's resident data writes this many percent of its zswap to disk."""


class Guest:
    def __init__(self, ram_mb, floor_mb, overhead_mb, data_mb, rows_mb, system_mb=0):
        self.ram_mb, self.rows_mb = ram_mb, rows_mb
        self.least_mb = floor_mb + overhead_mb
        self.fixed_mb = overhead_mb + system_mb + ram_mb / PAGE_TABLES_ONE_IN
        self.resident_mb, self.zswap_mb, self.disk_mb = data_mb, 0.0, 0.0
        self.row_mb = self.active_mb = rows_mb[0] if rows_mb else 0.0
        self.growth_mb_s = 0.0
        # Places in the host's two queues: all that has ever gone cold, and gone into zswap.
        self.cooled_mb = self.stored_mb = 0.0
        self.taken_mb = self.read_mb = self.dropped_mb = self.late_s = self.reclaiming_s = 0.0
        self.stalled_s = 0.0
        """As its cgroup sees it, which is without the waits for the disk."""
        self.refaulted_mb = 0.0
        self.faulted_part = 1.0
        """Of this row's growth. The rest is read ahead."""
        self.births = deque()
        """For each generation but the oldest, when it was born and what had gone cold by then."""


class Host:
    """Steps are a quarter of a second. A coarse host takes longer ones where little can happen."""

    prefetches = True
    """For a stock host, as if khugepaged could be tuned to do as well as the cold brick."""

    def __init__(self, budget_mb, zswap_mb, guests, row_s, costs, is_coarse=False):
        self.budget_mb, self.guests, self.row_s, self.costs = budget_mb, guests, row_s, costs
        self.is_coarse = is_coarse
        self.now = 0.0
        self.unfit_s = 0.0
        """Summed over guests: the time in which some of a working set was paged out."""
        self.waiting_s = 0.0
        """The time that they have waited for memory outside of that."""
        self.free_mb = budget_mb - sum(map(self.held_mb, guests))
        self._zswap_room_mb = zswap_mb * costs.compression
        self._has_zswap = zswap_mb > 0
        self._cooled, self._stored, self._moving = deque(), deque(), {}
        for _ in range(_SLICES):
            for guest in guests:
                self._cool(guest, (guest.resident_mb - guest.active_mb) / _SLICES)
        self._evict(self._aim_mb())

    def held_mb(self, guest):
        return guest.fixed_mb + guest.resident_mb + guest.zswap_mb / self.costs.compression

    def play(self, row):
        """A guest whose rows have ended is idle, and keeps its data."""
        self._moving = {}
        for guest in self.guests:
            guest.row_mb = size_mb = guest.rows_mb[row] if row < len(guest.rows_mb) else 0.0
            if size_mb < guest.active_mb:
                self._cool(guest, guest.active_mb - size_mb)
                guest.active_mb = size_mb
            guest.growth_mb_s = (size_mb - guest.active_mb) / self.row_s
            guest.faulted_part = self._faulted_part(guest, size_mb - guest.active_mb)
            if size_mb > guest.active_mb or size_mb > guest.resident_mb or guest.late_s:
                self._moving[guest] = None
        end = (row + 1) * self.row_s
        while end - self.now > 1e-6:
            seconds = min(self._coarse_s() if self.is_coarse else _TICK_S, end - self.now)
            self.now += seconds
            moving = self._moving if self.is_coarse or not self.costs.touch_s else self.guests
            reads = {guest: self._touch(guest, seconds) for guest in moving}
            self._reclaim(seconds, reads)

    def _faulted_part(self, guest, grown_mb):
        """All the huge pages of a row's growth come back together, each at an even pace."""
        evidence_mb = returns.EVIDENCE_PAGES / PAGES_PER_MB
        evidence_s = self.row_s * evidence_mb / min(grown_mb, prefetch.HUGE_MB) if grown_mb else 0
        if not self.prefetches or not 0 < evidence_s < returns.WINDOW_S:
            return 1.0
        scan_s = guest.ram_mb * PAGES_PER_MB * self.costs.scan_s
        scans = 1 + grown_mb / prefetch.MOST_MB / 2
        late_s = _SURVEY_S + scans * max(_TICK_S, scan_s * prefetch.REST_FACTOR)
        return min(1.0, (evidence_s + late_s) / self.row_s)

    def _cool(self, guest, size_mb):
        guest.cooled_mb += size_mb
        self._cooled.append((guest, guest.cooled_mb))

    def _regain(self, guest, missing_mb, seconds):
        """What it reads back of its working set, and for how long it still lacks some.

        An LRU that lacks the part m of a set misses m(1 - ln m) of a pass in a new order. So while
        nothing more is taken, 1 - ln m grows by a factor of e with each pass.
        """
        pass_s = self.row_s * guest.active_mb / guest.row_mb
        level = 1 - math.log(missing_mb / guest.active_mb)
        left_mb = guest.active_mb * math.exp(1 - level * math.exp(min(seconds / pass_s, 9)))
        unfit_s = 0.0
        if missing_mb > _LEAST_MISSING_MB:
            unfit_s = pass_s * math.log((1 - math.log(_LEAST_MISSING_MB / guest.active_mb)) / level)
        return missing_mb - left_mb * (left_mb * PAGES_PER_MB >= 1), min(unfit_s, seconds)

    def _read_mb_s(self):
        """Roughly, until the next reclaim or row."""
        return sum(
            guest.growth_mb_s + max(0, guest.active_mb - guest.resident_mb) * 2 / self.row_s
            for guest in self._moving
            if guest.disk_mb or guest.zswap_mb
        )

    def _touch(self, guest, seconds):
        """Returns what it has read back."""
        costs, grown_mb = self.costs, guest.growth_mb_s * seconds
        missing_mb = max(0.0, guest.active_mb - guest.resident_mb)
        cold_mb = max(0.0, guest.zswap_mb + guest.disk_mb - missing_mb)
        disk_mb = min(grown_mb, guest.disk_mb, cold_mb)
        zswap_mb = min(grown_mb, cold_mb) - disk_mb
        ahead_part, unfit_s = 1 - guest.faulted_part, 0.0
        ahead_zswap_mb, ahead_disk_mb = zswap_mb * ahead_part, disk_mb * ahead_part
        if missing_mb > _NOTHING_MB:
            again_mb, unfit_s = self._regain(guest, missing_mb, seconds)
            compressed = min(1.0, guest.zswap_mb / missing_mb)
            zswap_mb += again_mb * compressed
            disk_mb += again_mb * (1 - compressed)

        offered_mb = guest.row_mb * seconds / self.row_s
        ahead_mb = ahead_zswap_mb + ahead_disk_mb
        zswap_s = (zswap_mb - ahead_zswap_mb) * PAGES_PER_MB * costs.zswap_fault_s
        disk_s = (disk_mb - ahead_disk_mb) * PAGES_PER_MB * costs.disk_fault_s
        wait_s = zswap_s + disk_s + ahead_mb * PAGES_PER_MB * costs.prefetched_s
        work_s = wait_s + offered_mb * PAGES_PER_MB * costs.touch_s
        late_s = guest.late_s + guest.reclaiming_s - seconds
        done = 1.0
        if work_s and late_s + work_s > DEADLINE_S:
            done = max(0.0, DEADLINE_S - late_s) / work_s
            guest.dropped_mb += offered_mb * (1 - done)
            zswap_mb, disk_mb = zswap_mb * done, disk_mb * done
        guest.late_s = max(0.0, late_s + work_s * done)
        self.unfit_s += unfit_s
        self.waiting_s += min(seconds, wait_s * done + guest.reclaiming_s) * (1 - unfit_s / seconds)
        guest.active_mb += grown_mb
        guest.reclaiming_s = 0.0

        if read_mb := zswap_mb + disk_mb:
            guest.resident_mb += read_mb
            guest.zswap_mb = max(0.0, guest.zswap_mb - zswap_mb)
            guest.disk_mb = max(0.0, guest.disk_mb - disk_mb)
            guest.read_mb += read_mb
            guest.refaulted_mb += read_mb - ahead_mb * done
            guest.stalled_s += zswap_s * done
            self._zswap_room_mb += zswap_mb
            self.free_mb -= read_mb - zswap_mb / costs.compression
        return read_mb

    def _page_out(self, guest, size_mb):
        if (size_mb := min(size_mb, guest.resident_mb)) < _NOTHING_MB:
            return 0.0
        part = size_mb / guest.resident_mb
        guest.resident_mb -= size_mb
        self.free_mb += size_mb
        if guest.resident_mb < guest.active_mb:
            self._moving[guest] = None
        if not self._has_zswap:
            guest.disk_mb += size_mb
            return size_mb
        self._write_back(guest, guest.zswap_mb * min(1.0, part * self.costs.shrinker))
        guest.zswap_mb += size_mb
        guest.stored_mb += size_mb
        self._stored.append((guest, guest.stored_mb))
        self._zswap_room_mb -= size_mb
        self.free_mb -= size_mb / self.costs.compression
        while self._zswap_room_mb < -_NOTHING_MB and self._stored:
            oldest, place_mb = self._stored[0]
            left_mb = oldest.zswap_mb - (oldest.stored_mb - place_mb)
            if left_mb <= -self._zswap_room_mb:
                self._stored.popleft()
            if left_mb > 0:
                self._write_back(oldest, min(left_mb, -self._zswap_room_mb))
        return size_mb

    def _write_back(self, guest, size_mb):
        guest.zswap_mb -= size_mb
        guest.disk_mb += size_mb
        self._zswap_room_mb += size_mb
        self.free_mb += size_mb / self.costs.compression

    def _evict(self, aim_mb, most_mb=math.inf):
        """By an exact LRU over all guests, until that much is free. Returns what it has taken."""
        taken_mb, spared = 0.0, []

        def wanted_mb():
            return min(aim_mb - self.free_mb, most_mb - taken_mb)

        while self._cooled and (size_mb := wanted_mb()) > 0:
            guest, place_mb = self._cooled[0]
            left_mb = guest.resident_mb - guest.active_mb - (guest.cooled_mb - place_mb)
            if left_mb < _NOTHING_MB:
                self._cooled.popleft()
            elif (spare_mb := self._unprotected_mb(guest)) < _LEAST_MISSING_MB:
                spared.append(self._cooled.popleft())
            else:
                taken_mb += self._page_out(guest, min(max(size_mb, 1), left_mb, spare_mb))
        self._cooled.extendleft(reversed(spared))
        # Only working sets are left, and all are of one age.
        while (size_mb := wanted_mb()) > 0:
            spare = {g: max(0, min(g.resident_mb, self._unprotected_mb(g))) for g in self.guests}
            if (all_mb := sum(spare.values())) < _LEAST_MISSING_MB:
                break
            part = min(1.0, max(size_mb, 1) / all_mb)
            taken_mb += sum(self._page_out(guest, mb * part) for guest, mb in spare.items())
        return taken_mb

    def _reclaim_directly(self, reads):
        """The guests that have gone over the budget do it, and wait for it."""
        if self.free_mb < 0 and (all_mb := sum(reads.values())):
            seconds = self._evict(0) * PAGES_PER_MB * self.costs.reclaim_s
            for guest, read_mb in reads.items():
                guest.reclaiming_s += seconds * read_mb / all_mb
                guest.stalled_s += seconds * read_mb / all_mb


class Stock(Host):
    """kswapd keeps a watermark, with no floors and no pacing."""

    def __init__(self, *arguments, watermark_mb=None, **keywords):
        self._watermark_mb = watermark_mb
        super().__init__(*arguments, **keywords)

    def _aim_mb(self):
        """The kernel's default is a thousandth of the RAM."""
        return self.budget_mb / 1000 if self._watermark_mb is None else self._watermark_mb

    def _unprotected_mb(self, guest):
        return math.inf

    def _coarse_s(self):
        cold_mb = sum(guest.resident_mb - guest.active_mb for guest in self.guests)
        growth_mb_s = sum(guest.growth_mb_s for guest in self._moving)
        lasts_s = cold_mb / growth_mb_s if growth_mb_s else math.inf if cold_mb > 0 else 0
        return max(lasts_s, self.row_s / _COARSE_STEPS_A_ROW)

    def _reclaim(self, seconds, reads):
        page_s = self.costs.reclaim_s
        self._evict(self._aim_mb(), seconds / page_s / PAGES_PER_MB if page_s else math.inf)
        self._reclaim_directly(reads)


class MemLego(Host):
    """The real policy, asked when the cold brick would ask it. The kernel holds the floors.

    A coarse host asks less often, and lets each answer stand for the polls that it has left out.
    """

    def __init__(self, *arguments, tuning=_TUNING, **keywords):
        super().__init__(*arguments, **keywords)
        self._tuning, self._state = tuning, cold.State()
        self.squeezed_s = 0.0
        """For how long the policy has found some guest short."""
        self._is_squeezed = False
        self._busy_until = self._look_at = 0.0
        self._look_below_mb = -math.inf
        for guest in self.guests:
            guest.births.extend([(-self.row_s, guest.cooled_mb)] * (MOST_GENERATIONS - 1))

    @property
    def prefetches(self):
        return self.now >= self._state.contended_until

    def _aim_mb(self):
        return cold.headroom_mb(self.budget_mb)

    def _unprotected_mb(self, guest):
        return self.held_mb(guest) - guest.least_mb

    def _coarse_s(self):
        read_mb_s = self._read_mb_s()
        lasts_s = (self.free_mb - self._look_below_mb) / read_mb_s if read_mb_s else math.inf
        return max(min(lasts_s, self._look_at - self.now), _POLL_S)

    def _oldest_mb(self, guest):
        """With the part of its working set that it has not yet come back to."""
        born_at, cooled_mb = guest.births[0]
        unseen_mb = guest.active_mb * max(0, 1 - (self.now - born_at) / self.row_s)
        cold_mb = guest.resident_mb - guest.active_mb - (guest.cooled_mb - cooled_mb)
        return cold_mb + unseen_mb

    def _age(self, guest):
        """Returns for how long its oldest generation has been idle, if that can be evicted."""
        births = guest.births
        while births and self._oldest_mb(guest) < _LEAST_TAKE_MB:
            births.popleft()
        is_due = not births or self.now - births[-1][0] >= self._tuning.cold_s
        if is_due and len(births) < MOST_GENERATIONS - 1:
            births.append((self.now, guest.cooled_mb))
        return self.now - births[0][0] if len(births) >= PROTECTED_GENERATIONS else 0.0

    def _holder(self, index, guest):
        return cold.Holder(
            str(index),
            int(self.held_mb(guest)),
            guest.least_mb,
            DEFAULT_SHARES,
            int(guest.zswap_mb / self.costs.compression),
            guest.taken_mb,
            guest.refaulted_mb * PAGES_PER_MB / _PAGES_A_FAULT,
            guest.stalled_s,
            self._age(guest),
        )

    def _reclaim(self, seconds, reads):
        self._reclaim_directly(reads)
        is_due = self.now >= self._look_at - 1e-6 or self.free_mb < self._look_below_mb + 1
        if is_due and self.now >= self._busy_until - 1e-6:
            self._look()

    def _look(self):
        holders = [self._holder(index, guest) for index, guest in enumerate(self.guests)]
        free_mb, polls = int(self.free_mb), (self.now - self._state.at) / _POLL_S
        decision = cold.decide(
            self.now, self.budget_mb, free_mb, holders, self._state, self._tuning
        )
        if self._is_squeezed:
            self.squeezed_s += self.now - self._state.at
        self._is_squeezed = bool(decision.short)
        self._state, headroom_mb, takes = decision.state, decision.headroom_mb, [0.0]
        for key, size_mb in decision.takes_mb.items():
            guest = self.guests[int(key)]
            is_cold = holders[int(key)].idle_s >= self._tuning.cold_s
            most_mb = self._oldest_mb(guest) if is_cold else math.inf
            if self.is_coarse:
                is_paced = is_cold and self._state.pressures[key] < self._tuning.stall_target
                aim_mb = headroom_mb if is_paced else headroom_mb // 2
                takes.append(self._repeat(guest, size_mb, max(1, polls), aim_mb, most_mb))
            else:
                takes.append(self._page_out(guest, min(size_mb, most_mb)))
            guest.taken_mb += takes[-1]

        if self.is_coarse:
            is_deferred = decision.is_behind and not decision.takes_mb
            self._look_at = self.now + (_POLL_S if is_deferred else self.row_s)
            self._look_below_mb = max(
                0, min(self.free_mb, headroom_mb) - headroom_mb * _COARSE_PART
            )
            return
        longest_mb = max(*takes, sum(takes) / brick._RECLAIMERS)
        self._busy_until = self.now + longest_mb * PAGES_PER_MB * self.costs.reclaim_s
        is_urgent = any(takes) and free_mb < headroom_mb // 2
        calm_s = rest.PERIOD_S if self._state.thrashing_since == math.inf else _SURVEY_S
        wait_s = 0 if is_urgent else _POLL_S if decision.is_behind else calm_s
        self._look_at = self._busy_until + wait_s
        self._look_below_mb = self.free_mb - headroom_mb * brick._NEWS_PART

    def _repeat(self, guest, size_mb, polls, aim_mb, most_mb):
        """A guest stays first in line until it is at its floor, or has lost a page that it uses.

        On average, half of the last poll's take is such pages.
        """
        poll_mb = min(size_mb, max(self._state.growth_mb_s * _POLL_S, _LEAST_TAKE_MB))
        cold_mb = max(0, guest.resident_mb - guest.active_mb)
        most_mb, taken_mb = min(most_mb, size_mb * polls, cold_mb + poll_mb / 2), 0.0
        while (
            step_mb := min(most_mb - taken_mb, aim_mb - self.free_mb, self._unprotected_mb(guest))
        ) >= _LEAST_TAKE_MB and guest.resident_mb >= _LEAST_TAKE_MB:
            taken_mb += self._page_out(guest, min(step_mb, guest.resident_mb * _REPEAT_PART))
        return taken_mb


@dataclass(frozen=True)
class Work:
    done: float
    """The part of what was offered."""
    read_mb: float


def predict(
    *,
    budget_mb: int,
    ram_mb: int,
    floor_mb: int,
    overhead_mb: int,
    data_mb: int,
    system_mb: int,
    pages: dict[str, Sequence[int]],
    row_s: float,
    costs: Costs,
    zswap_mb: float | None = None,
    kswapd_ahead_mb: int | None = None,
) -> dict[str, Work]:
    """What `DenseHost.replay(pages, row_s)` should find, if no guest waits for a processor.

    `system_mb` is what a guest keeps in use beside its data, and is never paged out. With
    `kswapd_ahead_mb` the host is a stock one. As in the real load, the first row is all growth.
    """
    if data_mb + system_mb > ram_mb:
        raise ValueError(f"{data_mb} + {system_mb} MiB do not fit into a guest of {ram_mb}")
    guests = {}
    for name, rows in pages.items():
        if not all(0 <= count <= data_mb * PAGES_PER_MB for count in rows):
            raise ValueError(f"{name} has a row that is not within its {data_mb} MiB of data")
        guests[name] = Guest(ram_mb, floor_mb, overhead_mb, data_mb, (), system_mb)
        guests[name].rows_mb = [count / PAGES_PER_MB for count in rows]
    zswap_mb = budget_mb * ZSWAP_PART if zswap_mb is None else zswap_mb
    arguments = budget_mb, zswap_mb, [*guests.values()], row_s, costs
    if kswapd_ahead_mb is None:
        host = MemLego(*arguments)
    else:
        host = Stock(*arguments, watermark_mb=kswapd_ahead_mb)
    for row in range(max(map(len, pages.values()), default=0)):
        host.play(row)
    return {
        name: Work(1 - guest.dropped_mb / (sum(guest.rows_mb) or 1), guest.read_mb)
        for name, guest in guests.items()
    }
