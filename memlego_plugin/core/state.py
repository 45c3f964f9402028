# SPDX-License-Identifier: Apache-2.0
"""The host as the agent sees it, which all of its parts share."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from memlego_plugin.conf import Settings
from memlego_plugin.core import admin_state
from memlego_plugin.core.allocator import PoolAllocator
from memlego_plugin.core.announcements import Announcements
from memlego_plugin.core.event_log import EventLog
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.rest import Rest
from memlego_plugin.core.tasks import Worker
from memlego_plugin.errors import InvalidError, NoRoomError
from memlego_plugin.host.libvirt.hypervisor import DomainHandle, Qemu
from memlego_plugin.policy.needs import Needs
from memlego_plugin.pool.ledger import Entry
from memlego_plugin.pool.pool import Pool

if TYPE_CHECKING:
    from memlego_plugin.core.brick import Brick

_FEW_GUESTS = 30
_MOST_POLL_FACTOR = 5.0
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


@dataclass
class Paging:
    """The host pages guests' memory out as it must, so the budget is spent on what is resident."""

    headroom_mb: int
    """What is kept free of the budget, for guests to grow into."""
    overflow_mb: int = 0
    """By how much the guests' sizes may exceed the budget."""
    extra_overhead_mb: int = 0
    """What the QEMUs hold beyond `[host] overhead_mb`, on average."""


class HostState:
    def __init__(
        self,
        settings: Settings,
        pool: Pool,
        bricks: Sequence[Callable[["HostState"], "Brick[Any]"]],
    ) -> None:
        self.settings = settings
        self.pool = pool
        self.guests: dict[str, Guest] = {}
        self.allocator = PoolAllocator(pool, self.guests.values())
        self.qemu = Qemu(owner=(0, 0), has_ivshmem=True)
        """Known before the inventory is complete."""
        self.reaches_libvirt: Callable[[], bool] = lambda: False
        self.complete = asyncio.Event()
        """Set once the domains that were there at start-up are counted."""
        self.changed = asyncio.Event()
        self.urgent = asyncio.Event()
        """Set as well as `changed`, when a guest is waiting for the answer."""
        self.rest = Rest()
        self.admissions = asyncio.Lock()
        self.starved: tuple[str, ...] = ()
        """The guests that the donors could not cover, at the last decision."""
        self.needs = Needs()
        self.events = EventLog()
        self.announcements = Announcements()
        self.health = Health()
        self._admin_file = settings.state_dir / "orders.json"
        self.admin = admin_state.AdminState.read(self._admin_file)
        self._saving = Worker("admin")
        self.pool_mb = settings.pool_mb
        """What is set aside, which is nothing where no guest may use it."""
        if settings.observes:
            self.pool_mb = pool.size_chunks = 0
        self.paging: Paging | None = None
        """Set by a brick that can do that. Otherwise the guests' sizes must fit the budget."""
        self.bricks = [brick(self) for brick in bricks]

    @property
    def up_to_date(self) -> bool:
        return self.reaches_libvirt() and self.complete.is_set()

    @property
    def poll_factor(self) -> float:
        """How much further apart the routine polls of all guests are, as there are many."""
        return min(max(1.0, len(self.guests) / _FEW_GUESTS), _MOST_POLL_FACTOR)

    def add_guest(self, uuid: str, handle: DomainHandle) -> Guest:
        guest = self.guests[uuid] = Guest(uuid, handle, self.pool.open(Entry(uuid)))
        self.reset_bricks(guest)
        return guest

    def reset_bricks(self, guest: Guest) -> None:
        if guest.run:
            guest.run.disconnect()
        for brick in guest.bricks.values():
            brick.detach()
        guest.bricks = {brick.name: brick.attach(guest) for brick in self.bricks}

    def end_run(self, guest: Guest) -> None:
        if guest.run:
            self.reset_bricks(guest)
            guest.kept_mb, guest.run = guest.run.current_mb, None

    def missing_bricks(self) -> dict[str, str]:
        """Those that this host cannot offer, and why."""
        observes = self.settings.observes
        reasons = {b.name: OBSERVING if observes else b.unavailable() for b in self.bricks}
        return {name: reason for name, reason in reasons.items() if reason}

    def note_change(self, urgent: bool = False) -> None:
        self.changed.set()
        if urgent:
            self.urgent.set()

    async def save_admin_state(self) -> None:
        await self._saving(admin_state.write, self._admin_file, self.admin.text())

    def holds_still(self, guest: Guest) -> bool:
        paused = self.admin.paused or guest.uuid in self.admin.paused_guests
        return paused or self.settings.observes

    def leaves_alone(self, guest: Guest) -> bool:
        """It keeps all of its RAM and can have no more, so no decision waits for its figures."""
        if not (self.paging and (run := guest.run) and guest.domain):
            return False
        is_whole = run.current_mb == run.target_mb == guest.domain.ram_mb
        return is_whole and run.fair_mb is None and not guest.most_hotplug_mb

    def lets_rest(self, guest: Guest) -> bool:
        """It is left alone, and no brick but the cold one has work to do for it."""
        uses_pool = guest.account.entry.window_mb or (guest.spec and guest.spec.uses_pool)
        return self.leaves_alone(guest) and not uses_pool

    def check_manages(self, purpose: str) -> None:
        if self.settings.observes:
            raise InvalidError(f"cannot {purpose}, as {OBSERVING}")

    def check_open(self) -> None:
        if self.admin.draining:
            raise NoRoomError("this host is being drained: end that with 'memlego drain --cancel'")
