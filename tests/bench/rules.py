# SPDX-License-Identifier: Apache-2.0
"""Other systems' balloon rules, from their published parameters, and MemLego's in the same shape.

Each is given the whole room to use. So the host's RAM is taken to be as much more as
puts the rule's own high-water line there.
"""

from collections import defaultdict, deque
from statistics import fmean

from memlego_plugin.policy import balloon
from memlego_plugin.policy.model import Tuning
from memlego_plugin.policy.shares import Claim, split


class Rule:
    name = ""
    published_period_s = 0.0
    has_daemon = False

    def __init__(self, period_s=None):
        self.period_s = period_s or self.published_period_s
        if period_s:
            self.name += f" at {period_s:g} s"

    def targets(self, host):
        """Growth stops at the budget, where a real host would begin to swap."""
        wanted = self._wanted(host)
        claims = {}
        for guest in host.guests:
            size_mb = round(wanted.get(guest.id, guest.target_mb))
            wanted[guest.id] = min(max(size_mb, guest.min_mb), guest.ram_mb)
            growth_mb = max(0, wanted[guest.id] - guest.charged_mb)
            claims[guest.id] = Claim(0, growth_mb, growth_mb)
        grown = split(host.room_mb - sum(guest.charged_mb for guest in host.guests), claims)
        return {g.id: min(wanted[g.id], g.charged_mb + grown[g.id]) for g in host.guests}

    def _wanted(self, host):
        """The sizes that it would change."""
        return {}


class Static(Rule):
    name = "static split"
    published_period_s = 60.0


class Mom(Rule):
    """oVirt's: all guests shrink while the host is short, and all grow while it is not."""

    name = "MOM"
    published_period_s = 15.0
    SAMPLES = 10
    HOST_FREE = 0.20
    CUSHION = 0.20
    STEP = 0.05
    DEAD_BAND = 0.0025

    def __init__(self, period_s=None):
        super().__init__(period_s)
        self._used_mb = defaultdict(lambda: deque(maxlen=self.SAMPLES))

    def _wanted(self, host):
        # It hunts round its line, which must therefore be a step below the budget.
        host_mb = host.room_mb * (1 - self.STEP) / (1 - self.HOST_FREE)
        host_free = 1 - sum(guest.current_mb for guest in host.guests) / host_mb
        wanted = {}
        for guest in host.guests:
            self._used_mb[guest.id].append(guest.sample.size_mb - guest.sample.available_mb)
            used_mb, size_mb = fmean(self._used_mb[guest.id]), guest.current_mb
            if host_free < self.HOST_FREE:
                least_mb = used_mb + self.CUSHION * host_free / self.HOST_FREE * size_mb
                new_mb = min(size_mb, max(size_mb * (1 - self.STEP), least_mb))
            else:
                new_mb = max(size_mb * (1 + self.STEP), used_mb + self.CUSHION * size_mb)
            if abs(new_mb - size_mb) > self.DEAD_BAND * size_mb:
                wanted[guest.id] = new_mb
        return wanted


class Proxmox(Rule):
    """Holds the host at 80%, by shares. Full guests grow first, and roomy ones shrink first."""

    name = "Proxmox"
    published_period_s = 10.0
    STEP_MB = 100
    DEAD_BAND_MB = 10
    ROOMY = 0.25
    """Of a guest's floor, free."""

    def _wanted(self, host):
        goal_mb = host.room_mb - sum(guest.current_mb for guest in host.guests)
        if abs(goal_mb) <= self.DEAD_BAND_MB:
            return {}
        first = [
            guest
            for guest in host.guests
            if (guest.sample.free_mb > self.ROOMY * guest.min_mb) == (goal_mb < 0)
        ]
        return self._share(first, goal_mb) or self._share(host.guests, goal_mb)

    def _share(self, guests, goal_mb):
        above_mb = goal_mb + sum(guest.current_mb - guest.min_mb for guest in guests)
        parts = split(above_mb, {g.id: Claim(0, g.ram_mb - g.min_mb, g.shares) for g in guests})
        moves = {g: g.min_mb + parts[g.id] - g.current_mb for g in guests}
        return {
            guest.id: guest.current_mb + min(max(move_mb, -self.STEP_MB), self.STEP_MB)
            for guest, move_mb in moves.items()
            if move_mb < 0 or (move_mb and goal_mb > 0)
        }


class SelfBallooning(Rule):
    """Each guest takes all that it lacks if the host has it, and returns a third of its surplus."""

    name = "self-ballooning"
    published_period_s = 5.0
    """Xen's."""
    HYSTERESIS = 3
    CUSHION = 0.20

    def _wanted(self, host):
        wanted = {}
        for guest in host.guests:
            sample = guest.sample
            # It stands in for the committed memory that a guest would read for itself.
            paging_mb = (sample.fault_mb_s + sample.swap_out_mb_s) * self.published_period_s
            lack_mb = paging_mb if sample.free_mb < self.CUSHION * sample.size_mb else 0
            need_mb = (sample.size_mb - sample.available_mb + lack_mb) / (1 - self.CUSHION)
            surplus_mb = max(0, guest.current_mb - need_mb)
            wanted[guest.id] = need_mb + surplus_mb * (1 - 1 / self.HYSTERESIS)
        return wanted


class MemLego(Rule):
    """The real policy. On real guests the agent runs it."""

    name = "MemLego"
    has_daemon = True

    def __init__(self, tuning=None):
        super().__init__()
        self._tuning = tuning or Tuning()
        self._histories = {}

    def targets(self, host):
        decision = balloon.decide(host, self._histories, self._tuning)
        self._histories = decision.histories
        return {resize.id: resize.target_mb for resize in decision.resizes}


RIVALS = {"mom": Mom, "proxmox": Proxmox, "self_ballooning": SelfBallooning}


def rivals():
    """Afresh, by their names in figures: each at its own period, and at one second."""
    return {
        f"{key}{suffix}": rule(period_s)
        for key, rule in RIVALS.items()
        for suffix, period_s in (("", None), ("_1s", 1.0))
    }
