# SPDX-License-Identifier: Apache-2.0
"""A host of model guests for the real policy to balance, half a second at a time."""

from dataclasses import dataclass, field

from memlego_plugin.policy import balloon
from memlego_plugin.policy.model import Guest, Host, Sample, Tuning

TICK_S = 0.5
TUNING = Tuning()


@dataclass
class Vm:
    id: str
    ram_mb: int = 1024
    min_mb: int = 128
    size_mb: int = 512
    use_mb: int = 64
    shares: int = 1000
    hot_files_mb: int = 0
    """Mapped files that it keeps reading. They count as available, and fault when evicted."""
    inflate_mb: int = 80
    """A tick. Zero is a guest that does not give."""
    reports: bool = True
    cold_mb: int | None = None
    """The part of `use_mb` that its daemon finds unused. None is a guest without one."""
    asks: bool = False
    target_mb: int | None = None
    reach_mb: int = 0

    def __post_init__(self):
        self.target_mb = self.reach_mb = self.size_mb

    def sample(self, now):
        available = max(0, self.size_mb - self.use_mb)
        lacking = self.use_mb + self.hot_files_mb - self.size_mb
        sizes = self.size_mb, available, max(0, -lacking)
        if self.cold_mb is None:
            return Sample(now, *sizes, min(max(0, lacking), 40))
        # It swaps its cold memory out first.
        fault_mb_s = min(max(0, lacking - self.cold_mb), 40)
        return Sample(
            now,
            *sizes,
            fault_mb_s,
            prompt=True,
            asks=self.asks or fault_mb_s > 0,
            cold_mb=max(0, self.cold_mb - max(0, lacking)),
            hot_cache_mb=self.hot_files_mb,
        )

    def follow_target(self):
        self.size_mb = min(max(self.target_mb, self.size_mb - self.inflate_mb), self.size_mb + 400)
        self.reach_mb = self.target_mb


@dataclass
class World:
    room_mb: int
    vms: list[Vm]
    now: float = 0.0
    histories: dict = field(default_factory=dict)
    samples: dict = field(default_factory=dict)
    starved: tuple = ()
    tuning: Tuning = TUNING

    def __getitem__(self, key):
        return next(vm for vm in self.vms if vm.id == key)

    def charged_mb(self):
        return sum(max(vm.size_mb, vm.reach_mb) for vm in self.vms)

    def tick(self):
        """Promises 1 and 2 are checked at every step of every test that uses a world."""
        self.now += TICK_S
        for vm in self.vms:
            if not vm.reports:
                self.samples[vm.id] = None
            elif self.now % 1 or not self.samples.get(vm.id):
                self.samples[vm.id] = vm.sample(self.now)
        guests = tuple(
            Guest(
                vm.id,
                vm.ram_mb,
                vm.min_mb,
                vm.shares,
                vm.size_mb,
                vm.target_mb,
                vm.reach_mb,
                self.samples[vm.id],
            )
            for vm in self.vms
        )
        decision = balloon.decide(Host(self.now, self.room_mb, guests), self.histories, self.tuning)
        self.histories, self.starved = decision.histories, decision.starved

        allowed_mb = max(self.room_mb, self.charged_mb())
        for resize in decision.resizes:
            vm = self[resize.id]
            assert resize.reason
            assert resize.target_mb <= vm.ram_mb
            if resize.target_mb < vm.target_mb:
                assert resize.target_mb >= vm.min_mb, "taken below its floor"
                assert vm.reports, "shrunk without statistics"
            vm.target_mb = resize.target_mb
            vm.reach_mb = max(vm.reach_mb, vm.target_mb)
            assert self.charged_mb() <= allowed_mb, "given before it was freed"
        for vm in self.vms:
            vm.follow_target()
        return decision.resizes

    def run(self, seconds):
        return [resize for _ in range(int(seconds / TICK_S)) for resize in self.tick()]
