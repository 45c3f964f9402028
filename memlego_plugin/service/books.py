# SPDX-License-Identifier: Apache-2.0
"""Who is charged what against the budget, and who may be promised more."""

import asyncio
import logging
import time
from dataclasses import dataclass, field, replace

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.conf import Settings
from memlego_plugin.errors import InvalidError, NoRoomError
from memlego_plugin.host import procfs
from memlego_plugin.host.libvirt.events import EventFeed
from memlego_plugin.host.libvirt.hypervisor import Qemu, State
from memlego_plugin.policy import admission
from memlego_plugin.policy.admission import Capacity, Promise
from memlego_plugin.pool.pool import Pool
from memlego_plugin.service import orders
from memlego_plugin.service.events import Events
from memlego_plugin.service.guest import Guest, Worker
from memlego_plugin.spec.model import BRICKS

LOG = logging.getLogger(__name__)

# Longer than a boot takes to load the balloon driver.
_NO_BALLOON_S = 120.0
_FEW_GUESTS = 30
_MOST_STRETCH = 5.0
OBSERVING = "the agent only observes: set [host] mode = manage, and restart it"


@dataclass
class Health:
    """How the agent itself is doing."""

    decisions: int = 0
    decision_cpu_s: float = 0.0
    journal_error: str | None = None
    metrics_error: str | None = None
    reload_error: str | None = None
    awaiting_restart: list[str] = field(default_factory=list)


def capacity(settings: Settings) -> Capacity:
    backstop_mb = procfs.swap_mb() if settings.require_swap else None
    return Capacity(settings.budget_mb, settings.pool_mb, settings.overhead_mb, backstop_mb)


def is_mute(guest: Guest) -> bool:
    """Whether it has run for long with no word from a balloon driver."""
    running = guest.run if guest.state is State.RUNNING else None
    return running is not None and running.sampler.silent_s(time.monotonic()) > _NO_BALLOON_S


class Books:
    def __init__(self, settings: Settings, pool: Pool, feed: EventFeed) -> None:
        self.settings = settings
        self.pool = pool
        self._feed = feed
        self.guests: dict[str, Guest] = {}
        self.qemu = Qemu(owner=(0, 0), has_ivshmem=True)
        """Known before the books are complete."""
        self.complete = asyncio.Event()
        """Set once the domains that were there at start-up are counted."""
        self.changed = asyncio.Event()
        self.urgent = asyncio.Event()
        """Set as well as `changed`, when a guest is waiting for the answer."""
        self.admissions = asyncio.Lock()
        self.starved: tuple[str, ...] = ()
        """The guests whose demand the donors could not cover, at the last decision."""
        self.events = Events()
        self.health = Health()
        self._orders_file = settings.state_dir / "orders.json"
        self.orders = orders.Orders.read(self._orders_file)
        self._saving = Worker("orders")
        self.pool_mb = settings.pool_mb
        """What is set aside, which is nothing where no guest may use it."""
        if settings.observes:
            self.pool_mb = pool.size_chunks = 0

    @property
    def up_to_date(self) -> bool:
        return self._feed.connected and self.complete.is_set()

    @property
    def stretch(self) -> float:
        """How much longer the routine looks at all guests are apart, as there are many."""
        return min(max(1.0, len(self.guests) / _FEW_GUESTS), _MOST_STRETCH)

    async def save_orders(self) -> None:
        await self._saving(orders.write, self._orders_file, self.orders.text())

    def holds_still(self, guest: Guest) -> bool:
        paused = self.orders.paused or guest.uuid in self.orders.paused_guests
        return paused or self.settings.observes

    def check_manages(self, purpose: str) -> None:
        if self.settings.observes:
            raise InvalidError(f"cannot {purpose}, as {OBSERVING}")

    def check_open(self) -> None:
        if self.orders.draining:
            raise NoRoomError("this host is being drained: end that with 'memlego drain --cancel'")

    def capacity(self) -> Capacity:
        return replace(capacity(self.settings), pool_mb=self.pool_mb)

    def pool_users(self) -> set[str]:
        """Not one that was drained, to which nova has given its spec again for a moment."""
        drained = self.orders.released
        return {key for key, guest in self.guests.items() if guest.uses_pool and key not in drained}

    def fit_pool(self) -> None:
        """A pool that is to be larger grows only into what the balloons have freed."""
        unused = self.orders.draining and not self.pool_users()
        self.pool_mb = 0 if unused or self.settings.observes else self.settings.pool_mb
        before, size = self.pool.size_chunks, self.pool_mb // CHUNK_MB
        if size > before:
            size = max(before, size + min(0, self.free_mb()) // CHUNK_MB)
        if size != before:
            self.pool.size_chunks = size
            self.pool.promised_elsewhere.set()

    def charge_mb(self, guest: Guest) -> int:
        """The greater of what the guest may have and what its QEMU really holds."""
        return self._ram_charge_mb(guest) + guest.excess_mb

    def _ram_charge_mb(self, guest: Guest) -> int:
        run = guest.run
        if guest.starting_mb or not run:
            size_mb = guest.starting_mb or guest.kept_mb * bool(guest.expected)
            return size_mb and size_mb + self.settings.overhead_mb
        if guest.domain and not guest.in_ledger:
            return max(guest.domain.ram_mb + self.settings.overhead_mb, run.resident_mb)
        charge_mb = max(run.current_mb, run.reach_mb) + self.overhead_mb(guest)
        if limit_mb := guest.soft_limit_mb:
            return min(charge_mb, max(limit_mb, run.resident_mb) - guest.account.burst_mb)
        return charge_mb

    def overhead_mb(self, guest: Guest) -> int:
        """Whatever a QEMU holds beyond the balloon's figure and its burst, honestly or not."""
        run, burst_mb = guest.run, guest.account.burst_mb
        beyond_mb = run.resident_mb - run.current_mb - burst_mb if run else 0
        return max(self.settings.overhead_mb, beyond_mb)

    def pool_charge_mb(self) -> int:
        return self.pool.charged_chunks() * CHUNK_MB

    def used_mb(self) -> int:
        return sum(map(self.charge_mb, self.guests.values())) + self.pool_charge_mb()

    def free_mb(self) -> int:
        """The whole pool is set aside, so that a grant never waits for a balloon."""
        unused_pool_mb = max(0, self.pool_mb - self.pool_charge_mb())
        return self.settings.budget_mb - self.used_mb() - unused_pool_mb

    def missing_bricks(self) -> dict[str, str]:
        """Those that this host cannot offer, and why."""
        if self.settings.observes:
            return dict.fromkeys(BRICKS, OBSERVING)
        missing = {}
        if self.settings.pool_mb < CHUNK_MB:
            no_pool = "the host has no pool: set [pool] size_mb"
            missing = dict.fromkeys(("burst", "swap", "cache", "pipe"), no_pool)
        elif self.settings.pool_mb < self.settings.group_mb:
            missing["pipe"] = "the pool is smaller than [pool] group_mb: raise size_mb"
        if not self.qemu.has_virtio_mem:
            missing["burst"] = "the host's QEMU has no virtio-mem"
        if not self.qemu.has_ivshmem:
            missing |= dict.fromkeys(("swap", "cache", "pipe"), "the host's QEMU has no ivshmem")
        return missing

    def bricks(self) -> list[str]:
        missing = self.missing_bricks()
        return [brick for brick in BRICKS if brick not in missing]

    def note_change(self, urgent: bool = False) -> None:
        self.changed.set()
        if urgent:
            self.urgent.set()

    def promises(self) -> dict[str, Promise]:
        return {key: p for key, guest in self.guests.items() if (p := self._promise(guest))}

    def check(self, guest: Guest, promise: Promise) -> None:
        """Raise NoRoomError unless the host can keep `promise` beside all the others."""
        host = self.capacity()
        others = [other for key, other in self.promises().items() if key != guest.uuid]
        admission.check_backstop(host, [*others, promise])
        if admitted := guest.account.entry.admitted:
            # Asking for less is a way out of an overfull host, so it is never refused.
            before = admission.needed_mb(host, [*others, Promise(*admitted)])
            host = replace(host, budget_mb=max(host.budget_mb, before))
        admission.check_budget(host, [*others, promise])

    async def admit(self, guest: Guest) -> None:
        """Judge the spec in the guest's XML, and record the verdict."""
        await self.complete.wait()
        entry = guest.account.entry
        if guest.terms == entry.admitted and (guest.name == entry.name or not guest.in_ledger):
            # The usual case waits for no other guest's admission.
            guest.refusal = None
            return
        async with self.admissions:
            terms, refusal = guest.terms, None
            if terms and not guest.spec:
                try:
                    if self.settings.observes:
                        raise NoRoomError(OBSERVING)
                    if Promise(*terms) != guest.expected:
                        self.check(guest, Promise(*terms))
                except NoRoomError as error:
                    terms, refusal = None, str(error)
                    if refusal != guest.refusal:
                        LOG.warning("%r is not admitted: %s", guest.name, refusal)
                        self.events.add(guest, "spec", f"is not admitted: {refusal}")
                else:
                    LOG.info("%r is admitted: RAM %d, floor %d MiB", guest.name, *terms)
                    self.events.add(guest, "spec", "is admitted", ram_mb=terms[0], min_mb=terms[1])
            guest.refusal = refusal
            if terms or guest.in_ledger:
                await guest.change(guest.account.note_admission, guest.name, terms)

    def _promise(self, guest: Guest) -> Promise | None:
        if expected := guest.expected:
            return expected
        if not guest.domain:
            admitted = guest.account.entry.admitted
            return Promise(*admitted) if admitted else None
        if guest.terms and not guest.refusal and not is_mute(guest):
            return Promise(*guest.terms)
        return Promise(guest.domain.ram_mb, None) if guest.run or guest.starting_mb else None
