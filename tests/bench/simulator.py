# SPDX-License-Identifier: Apache-2.0
"""Model guests for a rule to balance. Each serves random reads of its data, and swaps to a disk.

It models balloons, cold memory and swap-in. It has no pool, no burst and no shortage of CPUs.
"""

import math
from dataclasses import dataclass, field

from memlego_plugin.policy.model import Guest, Host, Sample

TICK_S = 0.25


@dataclass(frozen=True)
class Speeds:
    """Of an emulated guest that runs Redis, from other benchmarks than the one that checks it."""

    reads_per_s: float = 65_000
    fault_s: float = 0.00036
    """With the swap-out that makes room for it."""
    fill_mb_s: float = 130
    swap_out_mb_s: float = 45
    inflate_mb_s: float = 500
    deflate_mb_s: float = 700
    prefetch_mb_s: float = 90
    system_mb: int = 85
    """What it uses with no data."""
    cold_after_s: float = 7.5


@dataclass(frozen=True)
class Peak:
    start_s: float
    end_s: float
    data_mb: int
    keeps_data: bool = False


@dataclass
class Vm:
    id: str
    ram_mb: int
    min_mb: int
    size_mb: float
    peaks: list[Peak] = field(default_factory=list)
    """In order of time."""
    shares: int = 1000
    data_mb: float = 0.0
    resident_mb: float = 0.0
    reads: float = 0.0
    busy_at: float = -math.inf
    fault_mb_s: float = 0.0
    swap_out_mb_s: float = 0.0

    def __post_init__(self):
        self.target_mb = round(self.size_mb)


class Simulation:
    def __init__(self, rule, room_mb, vms, speeds=None):
        self.rule = rule
        self.room_mb = room_mb
        self.vms = vms
        self.speeds = speeds or Speeds()
        self.now = 0.0
        self.peak_mb = 0.0
        self.floors_held = True
        # A change of load falls in the middle of a period, on average.
        self._due_s = rule.period_s / 2

    def run(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            for vm in self.vms:
                self._move_balloon(vm)
                self._work(vm)
            self.peak_mb = max(self.peak_mb, sum(map(self._held_mb, self.vms)))
            self.floors_held &= all(vm.size_mb >= vm.min_mb for vm in self.vms)
            if self.now >= self._due_s:
                self._due_s += self.rule.period_s
                self._decide()
        return self

    @property
    def reads(self):
        return sum(vm.reads for vm in self.vms)

    def _decide(self):
        host = Host(self.now, self.room_mb, tuple(map(self._view, self.vms)))
        targets = self.rule.targets(host)
        for vm in self.vms:
            vm.target_mb = targets.get(vm.id, vm.target_mb)

    def _free_mb(self, vm):
        return max(0.0, vm.size_mb - self.speeds.system_mb - vm.resident_mb)

    def _held_mb(self, vm):
        return vm.size_mb - (self._free_mb(vm) if self.rule.reports_free_pages else 0)

    def _view(self, vm):
        size_mb, free_mb = math.ceil(vm.size_mb), round(self._free_mb(vm))
        told = {"fault_mb_s": vm.fault_mb_s, "swap_out_mb_s": vm.swap_out_mb_s}
        if self.rule.has_daemon:
            asks = vm.busy_at == self.now and any(told.values())
            cold = self.now - vm.busy_at > self.speeds.cold_after_s
            told = told if asks else {}
            told |= {"prompt": True, "asks": asks, "cold_mb": round(vm.resident_mb * cold)}
            told["swapped_mb"] = round(vm.data_mb - vm.resident_mb)
        sample = Sample(self.now, size_mb, free_mb, free_mb, **told)
        sizes = size_mb, vm.target_mb, vm.target_mb
        return Guest(vm.id, vm.ram_mb, vm.min_mb, vm.shares, *sizes, sample)

    def _move_balloon(self, vm):
        speeds, vm.fault_mb_s, vm.swap_out_mb_s = self.speeds, 0.0, 0.0
        if vm.target_mb >= vm.size_mb:
            vm.size_mb = min(vm.target_mb, vm.size_mb + speeds.deflate_mb_s * TICK_S)
            return
        owed_mb = vm.size_mb - vm.target_mb
        free_mb = min(owed_mb, self._free_mb(vm), speeds.inflate_mb_s * TICK_S)
        left_s = TICK_S - free_mb / speeds.inflate_mb_s
        swapped_mb = min(owed_mb - free_mb, vm.resident_mb, speeds.swap_out_mb_s * left_s)
        vm.size_mb = max(vm.target_mb, vm.size_mb - free_mb - swapped_mb)
        vm.resident_mb -= swapped_mb
        vm.swap_out_mb_s = swapped_mb / TICK_S

    def _work(self, vm):
        while vm.peaks and self.now > vm.peaks[0].end_s:
            if not vm.peaks.pop(0).keeps_data:
                vm.data_mb = vm.resident_mb = 0.0
        if self.rule.has_daemon and vm.resident_mb < vm.data_mb:
            room_mb = max(0.0, self._free_mb(vm) - 0.2 * vm.size_mb)
            fetched_mb = min(room_mb, self.speeds.prefetch_mb_s * TICK_S)
            vm.resident_mb = min(vm.data_mb, vm.resident_mb + fetched_mb)
        if vm.peaks and self.now > vm.peaks[0].start_s:
            vm.busy_at = self.now
            if vm.data_mb < vm.peaks[0].data_mb:
                self._fill(vm, vm.peaks[0].data_mb - vm.data_mb)
            else:
                self._serve(vm)

    def _fill(self, vm, missing_mb):
        speeds = self.speeds
        into_free_mb = min(missing_mb, self._free_mb(vm), speeds.fill_mb_s * TICK_S)
        left_s = TICK_S - into_free_mb / speeds.fill_mb_s
        pushed_mb = min(missing_mb - into_free_mb, speeds.swap_out_mb_s * left_s)
        vm.data_mb += into_free_mb + pushed_mb
        vm.resident_mb += into_free_mb
        vm.swap_out_mb_s += pushed_mb / TICK_S

    def _serve(self, vm):
        miss = 1 - vm.resident_mb / vm.data_mb
        reads = TICK_S / (1 / self.speeds.reads_per_s + miss * self.speeds.fault_s)
        faulted_mb = min(reads * miss / 256, vm.data_mb - vm.resident_mb)
        stays_mb = min(faulted_mb, self._free_mb(vm))
        vm.reads += reads
        vm.resident_mb += stays_mb
        vm.fault_mb_s = faulted_mb / TICK_S
        vm.swap_out_mb_s += (faulted_mb - stays_mb) / TICK_S
