# SPDX-License-Identifier: Apache-2.0
"""How much RAM a host's guests need, now and over the last day.

A need is what a guest must have in RAM to run at full speed, with its QEMU's overhead. The past
counts only for the guests that are still there, so a peak leaves with the guest that made it.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

_SLOT_S = 3600
DAY_S = 24 * 3600
STARVED_AFTER_S = 10.0
STARVED_FOR_S = 60.0


@dataclass(frozen=True)
class HostNeed:
    room_mb: int
    """What the budget leaves for the guests."""
    need_mb: int
    peak_mb: int
    is_starved: bool = False
    was_starved: bool = False
    """At some time in the last day."""


@dataclass(frozen=True, slots=True)
class GuestNeed:
    now_mb: int
    peak_mb: int
    at_host_peak_mb: int


@dataclass
class Starvation:
    """Of one guest. It takes a while to begin and to end, so that a host's state does not flap."""

    seconds: float = 0.0
    last_at: float = -math.inf

    def add(self, now: float, seconds: float) -> None:
        self.seconds = seconds + self.seconds * (now - self.last_at < STARVED_FOR_S)
        self.last_at = now

    def lasts(self, now: float) -> bool:
        return self.seconds >= STARVED_AFTER_S and now - self.last_at < STARVED_FOR_S


@dataclass(slots=True)
class _Slot:
    """An hour."""

    number: int
    peaks_mb: dict[str, int] = field(default_factory=dict)
    needs_mb: dict[str, int] = field(default_factory=dict)
    """At the moment at which the host needed the most."""
    total_mb: int = 0


class Needs:
    def __init__(self) -> None:
        self.now_mb: Mapping[str, int] = {}
        self._slots: deque[_Slot] = deque()
        self._first_slots: dict[str, int] = {}
        self._starved_at = -math.inf

    def note(self, now: float, needs_mb: Mapping[str, int], is_starved: bool) -> None:
        number, slots = int(now // _SLOT_S), self._slots
        while slots and slots[0].number < number - DAY_S // _SLOT_S:
            slots.popleft()
        for key in self.now_mb.keys() - needs_mb.keys():
            del self._first_slots[key]
            for slot in slots:
                slot.total_mb -= slot.needs_mb.pop(key, 0)
                slot.peaks_mb.pop(key, None)
        if not slots or slots[-1].number != number:
            slots.append(_Slot(number))
        last = slots[-1]
        for key in needs_mb.keys() - self.now_mb.keys():
            self._first_slots[key], last.needs_mb[key] = number, needs_mb[key]
            last.total_mb += needs_mb[key]
        last.peaks_mb |= {k: mb for k, mb in needs_mb.items() if mb > last.peaks_mb.get(k, 0)}
        if (total_mb := sum(needs_mb.values())) >= last.total_mb:
            last.needs_mb, last.total_mb = dict(needs_mb), total_mb
        self.now_mb = needs_mb
        if is_starved:
            self._starved_at = now

    def of_host(self, now: float, room_mb: int, is_starved: bool) -> HostNeed:
        need_mb = sum(self.now_mb.values())
        was_starved = is_starved or now - self._starved_at < DAY_S
        return HostNeed(room_mb, need_mb, self._peak()[0], is_starved, was_starved)

    def of_guests(self) -> dict[str, GuestNeed]:
        at_peak = self._peak()[1]
        return {
            key: GuestNeed(
                now_mb,
                max(slot.peaks_mb.get(key, 0) for slot in self._slots),
                at_peak.get(key, now_mb),
            )
            for key, now_mb in self.now_mb.items()
        }

    def _peak(self) -> tuple[int, Mapping[str, int]]:
        """Before a guest came, it counts with what it needs now."""
        arrivals = sorted((number, self.now_mb[key]) for key, number in self._first_slots.items())
        later_mb, peak = 0, (sum(self.now_mb.values()), self.now_mb)
        for slot in reversed(self._slots):
            while arrivals and arrivals[-1][0] > slot.number:
                later_mb += arrivals.pop()[1]
            if slot.total_mb + later_mb > peak[0]:
                peak = slot.total_mb + later_mb, slot.needs_mb
        return peak
