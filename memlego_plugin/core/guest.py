# SPDX-License-Identifier: Apache-2.0
"""All that the agent knows of one domain. Only the event loop's thread changes it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from memlego_plugin.core.guest_brick import GuestBrick
from memlego_plugin.core.link import Link
from memlego_plugin.core.run import Run
from memlego_plugin.core.tasks import T, Worker
from memlego_plugin.host import procfs
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import DomainHandle, State
from memlego_plugin.policy.admission import Commitment
from memlego_plugin.pool.account import Account
from memlego_plugin.spec import Spec

# Longer than a boot takes to load the balloon driver.
_MUTE_S = 120.0
_TOTALS = "stalled_s", "unmet_s", "resizes"


@dataclass(frozen=True)
class Reservation:
    """For a guest that is on its way from another host."""

    commitment: Commitment
    until: float


@dataclass(eq=False)
class Guest:
    uuid: str
    handle: DomainHandle
    account: Account
    domain: Domain | None = None
    state: State | None = None
    run: Run | None = None
    bricks: dict[str, GuestBrick] = field(default_factory=dict)
    """One for each of the host's bricks, whether or not its spec asks for it."""
    refusal: str | None = None
    """Why its spec was not admitted."""
    starting_mb: int = 0
    """Set aside for a QEMU that is about to start."""
    starting_since: float = 0.0
    booted_id: int | None = None
    """The ID of a QEMU that has just started with no image."""
    kept_mb: int = 0
    """What its last QEMU had, which stays its own while it is expected back."""
    excess_mb: int = 0
    """What its window takes beyond its grants, and could not be trimmed."""
    operations: int = 0
    """How many requests are at work on it."""
    holds: list[Commitment] = field(default_factory=list)
    """What those have been promised, whatever its XML says and even if it has none."""
    reservation: Reservation | None = None
    generation: int = 0
    """Rises when a request changes it, which voids what the watcher was reading."""
    settled: int = -1
    """The last generation that the watcher has acted on."""
    stale: bool = True
    """Its XML must be read again."""
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    editing: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while its spec is changed."""
    call_libvirt: Worker = field(default_factory=lambda: Worker("libvirt"))
    call_pool: Worker = field(default_factory=lambda: Worker("pool"))
    totals: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_TOTALS, 0))
    """Since the agent first saw the guest. Bricks add their own."""

    @property
    def name(self) -> str:
        return self.domain.name if self.domain else self.account.entry.name or self.uuid

    @property
    def terms(self) -> tuple[int, int] | None:
        return self.domain.terms if self.domain else None

    @property
    def link(self) -> Link | None:
        return self.run.link if self.run else None

    @property
    def busy(self) -> bool:
        """Its size and its window are left alone meanwhile."""
        return self.operations > 0 or self.account.entry.moving

    @property
    def frozen(self) -> bool:
        """Its grants stand still: it could not answer, or another host has been told of them."""
        entry = self.account.entry
        is_leaving = entry.moving_until and self.run and self.run.in_job
        return self.state is not State.RUNNING or entry.moving or bool(is_leaving)

    @property
    def is_mute(self) -> bool:
        """It has run for long with no statistics."""
        running = self.run if self.state is State.RUNNING else None
        return running is not None and running.sampler.silent_s(time.monotonic()) > _MUTE_S

    @property
    def expected(self) -> Commitment | None:
        """What it has been promised ahead of its XML."""
        if self.holds:
            return self.holds[-1]
        reserved = self.reservation
        return reserved.commitment if reserved and time.monotonic() < reserved.until else None

    @property
    def spec(self) -> Spec | None:
        """Its spec, once admitted."""
        domain = self.domain
        return domain.spec if domain and domain.terms == self.account.entry.admitted else None

    @property
    def region_mb(self) -> int:
        return self.domain.region.size_mb if self.domain and self.domain.region else 0

    @property
    def plugged_mb(self) -> int:
        return self.domain.virtio_mem.plugged_mb if self.domain and self.domain.virtio_mem else 0

    @property
    def most_hotplug_mb(self) -> int:
        return self.domain.most_hotplug_mb if self.domain and self.spec else 0

    @property
    def soft_limit_mb(self) -> int:
        """What its whole QEMU is confined to, if it is."""
        mark = self.domain and self.domain.confinement
        return mark.limit_mb if mark and self.run and self.run.flagged else 0

    @property
    def awaits_admission(self) -> bool:
        return bool(self.terms) and not self.spec and not self.refusal

    @property
    def in_ledger(self) -> bool:
        """Managed now, or earlier in this run, so that its balloon may hold memory."""
        entry = self.account.entry
        return bool(entry.name or entry.window_mb)

    async def punch(self, run: Run, function: Callable[..., T], *args: object) -> T | None:
        """As `call_pool`, but only while `run` has the window: its successor may be loading it."""

        def if_current() -> T | None:
            is_current = run.pid and procfs.find_qemu(self.uuid) == run.pid
            return function(*args) if is_current else None

        return await self.call_pool(if_current)

    def invalidate(self) -> None:
        self.stale = True
        self.wake.set()

    def wake_link(self) -> None:
        """What its daemon is to be told may have changed."""
        if link := self.link:
            link.wake.set()
