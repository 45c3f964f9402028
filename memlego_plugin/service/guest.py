# SPDX-License-Identifier: Apache-2.0
"""All that the agent knows of one domain. Only the event loop's thread changes it."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

from memlego_plugin.bricks.demand.priority import Priority
from memlego_plugin.errors import NotFoundError
from memlego_plugin.host import procfs
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import DomainHandle, State
from memlego_plugin.policy.admission import Promise
from memlego_plugin.policy.confinement import Standing
from memlego_plugin.policy.history import History
from memlego_plugin.policy.model import Grade
from memlego_plugin.pool.account import Account
from memlego_plugin.service.demand import Daemon
from memlego_plugin.service.membership import Membership
from memlego_plugin.service.requests import Requests
from memlego_plugin.service.sampler import Sampler
from memlego_plugin.spec import Spec

RESPONSIVE_S = 3.0

P = ParamSpec("P")
T = TypeVar("T")


async def wait_for(event: asyncio.Event, timeout_s: float) -> None:
    """Return when the event is set or the time is up, and leave it clear."""
    if not event.is_set():
        # A plain timer, as asyncio.timeout would cancel the task and raise at each wait.
        timer = asyncio.get_running_loop().call_later(timeout_s, event.set)
        try:
            await event.wait()
        finally:
            timer.cancel()
    event.clear()


class Worker:
    """A thread for one guest's blocking calls, which it runs in order."""

    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)
        self._is_closed = False

    async def __call__(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        if self._is_closed:
            raise NotFoundError("the guest has just been deleted")
        return await asyncio.wrap_future(self._executor.submit(function, *args, **kwargs))

    def close(self) -> None:
        self._is_closed = True
        self._executor.shutdown(wait=False)


@dataclass
class Plug:
    """A guest's burst RAM."""

    target_mb: int | None = None
    """None until the agent takes charge of the device."""
    applied_mb: int | None = None
    applied_at: float = 0.0
    owed_since: float | None = None
    """Since when it has had more than its target."""


@dataclass
class Run:
    """One QEMU process. Sizes are the guest's RAM, without its burst or QEMU's own."""

    id: int
    sampler: Sampler
    current_mb: int
    pid: int | None = None
    resident_mb: int = 0
    """What QEMU really holds, its own memory included and the window not."""
    own_mb: int = 0
    """The part of that which is not its guest's. Measured only where it may be large."""
    own_measured_at: float = -math.inf
    chunks_known: bool = False
    """It has loaded no image, or its guest has said which chunks it holds. Else it may have any."""
    overdrawn_mb: int = 0
    """What it last wrote outside its grants."""
    overdrawn_at: float = -math.inf
    stats_asked_at: float = -math.inf
    target_mb: int | None = None
    """None until the agent takes charge of the balloon."""
    applied_mb: int | None = None
    applied_at: float = 0.0
    reach_mb: int = 0
    seen_at: float = 0.0
    in_job: bool = False
    history: History | None = None
    grade: Grade | None = None
    daemon: Daemon = field(default_factory=Daemon)
    requests: Requests = field(default_factory=Requests)
    membership: Membership = field(default_factory=Membership)
    plug: Plug = field(default_factory=Plug)
    hurried: bool = False
    """Some request waits for its balloon."""
    priority: Priority | None = None
    has_priority: bool = False
    logged_at: float = 0.0
    standing: Standing = field(default_factory=Standing)
    swapped_mb: int = 0
    """What the host has swapped out of QEMU. Known only while the guest is flagged."""
    unconfined_for: str | None = None
    """Why no soft limit could be set."""
    short_for: str | None = None
    """Why its working set does not fit, as the journal was last told."""
    due_at: float = 0.0
    """When its watcher was to look at it next."""

    @property
    def flagged(self) -> bool:
        """It has kept memory past the deadline, and gets nothing more."""
        return self.standing.share_mb is not None

    def answers(self, now: float) -> bool:
        """Whether libvirt does, for this domain."""
        return now < max(self.seen_at + RESPONSIVE_S, self.due_at + RESPONSIVE_S / 2)

    def aim(self, target_mb: int) -> None:
        self.target_mb = target_mb
        self.reach_mb = max(self.reach_mb, target_mb)


@dataclass
class Totals:
    """Since the agent first saw the guest."""

    stalled_s: float = 0.0
    unmet_s: float = 0.0
    resizes: int = 0
    cache_revoked_mb: int = 0


@dataclass(frozen=True)
class Reservation:
    """A place for a guest that is on its way from another host."""

    promise: Promise
    until: float


@dataclass(eq=False)
class Guest:
    uuid: str
    handle: DomainHandle
    account: Account
    domain: Domain | None = None
    state: State | None = None
    run: Run | None = None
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
    freezes: int = 0
    """How many of those are about to save or move it."""
    holds: list[Promise] = field(default_factory=list)
    """What those have been promised, whatever its XML says and even if it has none."""
    reservation: Reservation | None = None
    generation: int = 0
    """Rises when a request changes it, which voids what the watcher was looking at."""
    settled: int = -1
    """The last generation that the watcher has acted on."""
    stale: bool = True
    """Its XML must be read again."""
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    plugging: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while its region is put in or taken out."""
    editing: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while its spec is changed."""
    ask: Worker = field(default_factory=lambda: Worker("libvirt"))
    change: Worker = field(default_factory=lambda: Worker("pool"))
    totals: Totals = field(default_factory=Totals)

    @property
    def name(self) -> str:
        return self.domain.name if self.domain else self.account.entry.name or self.uuid

    @property
    def terms(self) -> tuple[int, int] | None:
        return self.domain.terms if self.domain else None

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
    def expected(self) -> Promise | None:
        """What it has been promised ahead of its XML."""
        if self.holds:
            return self.holds[-1]
        reservation = self.reservation
        return reservation.promise if reservation and time.monotonic() < reservation.until else None

    @property
    def spec(self) -> Spec | None:
        """Its spec, once admitted."""
        domain = self.domain
        return domain.spec if domain and domain.terms == self.account.entry.admitted else None

    @property
    def has_demand(self) -> bool:
        spec = self.spec
        return spec is not None and spec.has_demand

    @property
    def uses_pool(self) -> bool:
        """By its spec, whether or not it holds any of it now."""
        spec = self.domain and self.domain.spec
        return bool(spec and (spec.window_mb or spec.burst_mb or spec.member_of))

    @property
    def region_mb(self) -> int:
        return self.domain.region.size_mb if self.domain and self.domain.region else 0

    @property
    def plugged_mb(self) -> int:
        return self.domain.burst.plugged_mb if self.domain and self.domain.burst else 0

    @property
    def soft_limit_mb(self) -> int:
        """What its whole QEMU is confined to, if it is."""
        mark = self.domain and self.domain.confinement
        return mark.limit_mb if mark and self.run and self.run.flagged else 0

    @property
    def most_burst_mb(self) -> int:
        """What both its spec and its running QEMU allow."""
        spec, device = self.spec, self.domain and self.domain.burst
        return min(spec.burst_mb, device.size_mb) if spec and device else 0

    @property
    def awaits_admission(self) -> bool:
        return bool(self.terms) and not self.spec and not self.refusal

    @property
    def in_ledger(self) -> bool:
        """Managed now, or earlier in this run, so that its balloon may hold memory."""
        entry = self.account.entry
        return bool(entry.name or entry.window_mb)

    async def punch(self, run: Run, function: Callable[..., T], *args: object) -> T | None:
        """As `change`, but only while `run` has the window: its successor may be loading it."""

        def if_current() -> T | None:
            is_current = run.pid and procfs.find_qemu(self.uuid) == run.pid
            return function(*args) if is_current else None

        return await self.change(if_current)

    def end_run(self) -> None:
        if self.run:
            self.kept_mb, self.run = self.run.current_mb, None

    def look_again(self) -> None:
        self.stale = True
        self.wake.set()
