# SPDX-License-Identifier: Apache-2.0
"""Models of other systems' balloon rules, and MemLego's in the same shape.

Each is given the whole room to use. So the host's RAM is taken to be as much more as
puts the rule's own high-water line there. No model has KSM or host swap.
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
    reports_free_pages = False
    """Its guests hand the host whatever they free, with no move of the balloon."""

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
        charged_mb = sum(guest.charged_mb - self._returned_mb(guest) for guest in host.guests)
        grown = split(host.room_mb - charged_mb, claims)
        return {g.id: min(wanted[g.id], g.charged_mb + grown[g.id]) for g in host.guests}

    def _wanted(self, host):
        """The sizes that it would change."""
        return {}

    def _returned_mb(self, guest):
        return guest.sample.free_mb if self.reports_free_pages else 0

    def _host_used_mb(self, host):
        """What a guest has not returned, it is taken to have touched."""
        return sum(guest.current_mb - self._returned_mb(guest) for guest in host.guests)


class Static(Rule):
    name = "static split"
    published_period_s = 60.0


class Mom(Rule):
    """oVirt's: all guests shrink while the host is short, and all grow while it is not.

    It goes by averages, of the host as of the guests, and counts a guest's cache as used.
    """

    name = "MOM"
    published_period_s = 15.0
    SAMPLES = 10
    HOST_FREE = 0.20
    HOST_CRITICAL = 0.05
    CUSHION = 0.20
    """Of a guest's size, when the host is at its line. It is in proportion to the host's."""
    STEP = 0.05
    DEAD_BAND = 0.0025

    def __init__(self, period_s=None):
        super().__init__(period_s)
        self._host_free = deque(maxlen=self.SAMPLES)
        self._used_mb = defaultdict(lambda: deque(maxlen=self.SAMPLES))

    def _wanted(self, host):
        # It hunts round its line, which must therefore be a step below the budget.
        host_mb = host.room_mb * (1 - self.STEP) / (1 - self.HOST_FREE)
        self._host_free.append(1 - self._host_used_mb(host) / host_mb)
        host_free = fmean(self._host_free)
        if host_free > self.HOST_CRITICAL:
            cushion = self.CUSHION * host_free / self.HOST_FREE
        else:
            cushion = host_free - self.HOST_CRITICAL

        wanted = {}
        for guest in host.guests:
            self._used_mb[guest.id].append(guest.sample.size_mb - guest.sample.free_mb)
            size_mb = guest.current_mb
            least_mb = max(guest.min_mb, fmean(self._used_mb[guest.id]) + cushion * size_mb)
            if host_free < self.HOST_FREE:
                new_mb = min(size_mb, max(size_mb * (1 - self.STEP), least_mb))
            else:
                new_mb = min(guest.ram_mb, max(size_mb * (1 + self.STEP), least_mb))
            if abs(new_mb - size_mb) > self.DEAD_BAND * size_mb:
                wanted[guest.id] = new_mb
        return wanted


class Proxmox(Rule):
    """Holds what the host really uses at 80%. Full guests grow first, and roomy ones shrink first.

    Free memory in a guest is not in use, so the guests' sizes may add up to more than the host has.
    """

    name = "Proxmox"
    published_period_s = 10.0
    reports_free_pages = True
    STEP_MB = 100
    DEAD_BAND_MB = 10
    ROOMY = 0.25
    """Of a guest's floor, free."""
    _ROUNDING_MB = 0.001

    def _wanted(self, host):
        goal_mb = host.room_mb - self._host_used_mb(host)
        if abs(goal_mb) <= self.DEAD_BAND_MB:
            return {}
        moves_mb = defaultdict(float)
        first = [guest for guest in host.guests if self._is_roomy(guest) == (goal_mb < 0)]
        self._share(first, goal_mb, moves_mb)
        if sum(moves_mb.values()) / goal_mb <= 0:
            self._share(host.guests, goal_mb, moves_mb)
        return {guest.id: guest.current_mb + moves_mb[guest.id] for guest in host.guests}

    def _is_roomy(self, guest):
        return guest.current_mb >= guest.min_mb and guest.sample.free_mb > self.ROOMY * guest.min_mb

    def _share(self, guests, goal_mb, moves_mb):
        """Steps each guest towards its share of what they have above their floors.

        A guest that cannot move that way drops out, and the rest share again.
        """
        most_mb = self.STEP_MB if goal_mb > 0 else 0
        while guests and abs(unmet_mb := goal_mb - sum(moves_mb.values())) > self._ROUNDING_MB:
            above_mb = unmet_mb + sum(g.current_mb + moves_mb[g.id] - g.min_mb for g in guests)
            per_share_mb = max(0, above_mb) / sum(guest.shares for guest in guests)
            steps_mb = {}
            for guest in guests:
                fair_mb = min(guest.min_mb + per_share_mb * guest.shares, guest.ram_mb)
                step_mb = min(max(fair_mb - guest.current_mb, -self.STEP_MB), most_mb)
                if abs(step_mb) > self._ROUNDING_MB:
                    steps_mb[guest.id] = step_mb
            if all(abs(mb - moves_mb[key]) <= self._ROUNDING_MB for key, mb in steps_mb.items()):
                return
            moves_mb.update(steps_mb)
            guests = [guest for guest in guests if guest.id in steps_mb]


class SelfBallooning(Rule):
    """Each guest takes all that it lacks if the host has it, and returns a third of its surplus."""

    name = "self-ballooning"
    published_period_s = 5.0
    """Xen's."""
    HYSTERESIS = 3
    """From Mohapatra's thesis on coordinated memory management. Xen's 8 returns memory later."""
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
