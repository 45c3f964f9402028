# SPDX-License-Identifier: Apache-2.0
"""One task a domain: look at it, apply its target, and keep its window in step.

A watcher waits only for its own domain, so a hung one delays no other.
"""

import logging
import math
import time

from memlego_plugin.bricks.demand.priority import Priority
from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.errors import MemLegoError, NotFoundError, UnavailableError
from memlego_plugin.host import procfs
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import Figures, Presence, State
from memlego_plugin.policy.confinement import Standing
from memlego_plugin.policy.model import Grade
from memlego_plugin.service import burst, pace, repairs, warden
from memlego_plugin.service.books import Books
from memlego_plugin.service.groups import Groups
from memlego_plugin.service.guest import Guest, Run, wait_for
from memlego_plugin.service.sampler import Sampler
from memlego_plugin.service.swap import SwapBroker
from memlego_plugin.service.windows import Windows

LOG = logging.getLogger(__name__)

_GLANCES_S = 120.0
_REST_FACTOR = 2
_RETRY_S = 1.0
# libvirt sends no event for some of what other tools may change.
_REREAD_S = 30.0
# Someone else may have moved the balloon, with 'virsh setmem'.
_REASSERT_S = 5.0


class Watcher:
    def __init__(
        self,
        guest: Guest,
        books: Books,
        broker: SwapBroker,
        windows: Windows,
        groups: Groups | None = None,
    ) -> None:
        self._groups = groups
        self._guest = guest
        self._books = books
        self._broker = broker
        self._windows = windows
        self._owes_a_look = False
        """News came while the guest was busy."""
        self._looked_at = self._read_at = -math.inf
        self._job_is_unknown = False

    async def run(self) -> None:
        """Returns when the domain and its QEMU are both gone."""
        guest = self._guest
        complaint = None
        while True:
            pause_s = _RETRY_S
            try:
                began = time.monotonic()
                if guest.run and guest.domain and self._needs_only_a_glance(guest.run, began):
                    await self._glance(guest.run, guest.domain)
                elif not await self._look():
                    return
                # On a host that is short of CPU, polling would slow what it waits for.
                rest_s = min((time.monotonic() - began) * _REST_FACTOR, pace.MANAGED_S)
                pause_s, complaint = max(pace.pause_s(guest, self._books, began), rest_s), None
                if guest.run and guest.run.seen_at >= began:
                    guest.run.due_at = time.monotonic() + pause_s
                    guest.run.sampler.period_s = pause_s * (self._books.stretch > 1)
            except UnavailableError:
                guest.stale = True
            except (MemLegoError, OSError) as error:
                guest.stale = True
                # A call that meets a stopping domain fails once, and that is no news.
                if complaint == str(error):
                    LOG.warning("Cannot look after %r: %s", guest.name, error)
                    pause_s = pace.UNMANAGED_S
                complaint = str(error)
            except Exception:
                LOG.exception("The watcher of %r failed", guest.name)
                pause_s = pace.UNMANAGED_S
            if self._books.stretch > 1:
                pause_s = pace.in_step(pause_s, time.monotonic())
            await wait_for(guest.wake, pause_s)

    def _needs_only_a_glance(self, run: Run, now: float) -> bool:
        """Among many guests, events are trusted to tell of all but its figures."""
        is_due = self._owes_a_look or now > self._looked_at + _GLANCES_S
        return self._books.stretch > 1 and not is_due and pace.is_settled(self._guest, run, now)

    async def _glance(self, run: Run, domain: Domain) -> None:
        handle, pid, pooled_mb = self._guest.handle, run.pid, self._pooled_mb()

        def read() -> tuple[Figures, int]:
            return handle.figures(with_job=False), procfs.resident_mb(pid, pooled_mb) if pid else 0

        figures, run.resident_mb = await self._guest.ask(read)
        self._take_figures(run, domain, figures)
        self._job_is_unknown = True
        self._note_change(run)

    def _note_change(self, run: Run) -> None:
        """Among many guests, one that is running out does not wait for the next decision."""
        sample, low = run.sampler.fresh(run.seen_at), self._books.settings.tuning.critical_free
        is_low = bool(sample and sample.available_mb < low * sample.size_mb)
        is_news = is_low and run.grade is not Grade.CRITICAL and self._books.stretch > 1
        self._books.note_change(urgent=run.hurried or is_news)

    def _pooled_mb(self) -> int:
        """The kernel does not count a window on memlegofs as shared memory."""
        account = self._guest.account
        on_tmpfs = account.entry.window_mb and account.window.fills_when_read
        count = account.charged_chunks() + account.excess_chunks() if on_tmpfs else 0
        return count * CHUNK_MB + self._guest.region_mb

    async def _look(self) -> bool:
        guest = self._guest
        generation = guest.generation
        self._looked_at = time.monotonic()
        try:
            presence = await guest.ask(guest.handle.presence)
        except NotFoundError:
            return not await self._forget(generation)
        domain = guest.domain
        run_id = guest.run.id if guest.run else -1
        news = guest.stale or presence.state is not guest.state or presence.run_id != run_id
        is_due = guest.spec and self._looked_at > self._read_at + _REREAD_S * self._books.stretch
        if news or not domain or (guest.run and is_due):
            guest.stale, self._read_at = False, self._looked_at
            domain = domain_xml.parse(await guest.ask(guest.handle.xml))
            news = news or domain != guest.domain
        if guest.generation != generation or (news and await self._repair(presence, domain)):
            guest.stale = True
            return True

        had_run = guest.run
        self._take_in(presence, domain)
        if had_run and guest.run and guest.run is not had_run:
            await guest.change(guest.account.forget_cache)
        if news or guest.refusal:
            await self._books.admit(guest)
        if guest.run:
            await self._measure(guest.run, domain)
            await self._follow_move()
        if guest.busy or guest.generation != generation:
            self._owes_a_look = True
            return True
        news, self._owes_a_look = news or self._owes_a_look, False
        if not guest.run and not guest.expected:
            guest.kept_mb, guest.booted_id = 0, None
        if news and not guest.run:
            await self._windows.clean_up(guest, domain)
        manages = not self._books.settings.observes
        if news and manages:
            await self._link(domain)
            for link in self._broker.links.values():
                link.cache.reconsider(self._books.guests.values())
        if self._groups and manages and (guest.in_ledger or domain.region):
            await self._groups.follow(guest, news)
        guest.settled = generation
        return True

    async def _repair(self, presence: Presence, domain: Domain) -> bool:
        guest, run, before = self._guest, self._guest.run, self._guest.domain
        is_same = run and run.id == presence.run_id and presence.state is State.RUNNING
        if not is_same or not before or guest.busy or self._books.settings.observes:
            return False
        try:
            return await repairs.put_back(guest, before, domain, self._books.events)
        except MemLegoError as error:
            LOG.warning("Cannot put back what %r has lost: %s", guest.name, error)
            return False

    async def _follow_move(self) -> None:
        """Once libvirt's job has begun, a move lasts for as long as that does."""
        guest, entry = self._guest, self._guest.account.entry
        if entry.moving_until and guest.run and not guest.operations:
            if guest.run.in_job and entry.moving:
                await guest.change(guest.account.end_move, int(time.time()))
            elif not guest.run.in_job and not entry.moving:
                await guest.change(guest.account.end_move)

    def _take_in(self, presence: Presence, domain: Domain) -> None:
        guest, now = self._guest, time.monotonic()
        if domain.problem and (not guest.domain or domain.problem != guest.domain.problem):
            LOG.warning("%r is not managed: %s", domain.name, domain.problem)
        if presence.state is not guest.state:
            LOG.info("%r is %s", domain.name, presence.state)
            if guest.state or presence.state is not State.STOPPED:
                self._books.events.add(guest, "state", f"is {presence.state}")
            self._books.changed.set()
            if guest.run:
                guest.run.sampler = Sampler(now)
        if guest.domain and domain.burst != guest.domain.burst:
            self._books.changed.set()
        guest.domain, guest.state = domain, presence.state

        if guest.run and guest.run.id != presence.run_id:
            self._disconnect()
            guest.end_run()
            self._books.pool.promise_burst(guest.account, 0)
        if presence.state.active and not guest.run:
            guest.run = Run(presence.run_id, Sampler(now), min(presence.current_mb, domain.ram_mb))
            if domain.confinement:
                guest.run.standing = Standing(share_mb=domain.confinement.share_mb)
        # libvirt shows a starting domain as paused, at the size that it will shrink to.
        if not guest.busy and presence.state is not State.PAUSED:
            if guest.run:
                guest.run.current_mb = max(guest.run.current_mb, guest.starting_mb)
            guest.starting_mb = 0

    async def _measure(self, run: Run, domain: Domain) -> None:
        guest = self._guest
        before = run.current_mb, run.reach_mb
        sampled = False
        in_ledger = guest.in_ledger and not self._books.settings.observes
        is_ours = guest.state is State.RUNNING and in_ledger
        if is_ours:
            sampled = await self._drive_balloon(run, domain)
        elif guest.state is State.RUNNING:
            await self._read_balloon(run, domain)
        run.pid = run.pid or await guest.change(procfs.find_qemu, guest.uuid)
        if run.pid and guest.booted_id == run.id:
            run.chunks_known, guest.booted_id = True, None
        if run.pid:
            run.resident_mb = await guest.change(procfs.resident_mb, run.pid, self._pooled_mb())
            if not run.resident_mb and await guest.change(procfs.find_qemu, guest.uuid) != run.pid:
                # It has ended. A libvirtd that has restarted may give the next one the same ID.
                run.pid, run.chunks_known, guest.stale = None, False, True
        if sampled or before != (run.current_mb, run.reach_mb):
            self._note_change(run)
        if run.pid and in_ledger:
            await self._set_priority(run, run.pid)
        if is_ours and not run.in_job:
            await repairs.keep_statistics(guest, run)
            await warden.enforce(guest, run, domain, self._books.settings.overhead_mb)
        if is_ours and domain.burst and not run.in_job:
            charged_mb = guest.account.burst_mb
            await burst.drive(guest, run, domain.ram_mb, domain.burst, self._books.settings.tuning)
            if guest.account.burst_mb != charged_mb:
                self._books.note_change()

    async def _set_priority(self, run: Run, pid: int) -> None:
        guest, wanted = self._guest, run.hurried
        # An earlier agent may have left it raised.
        if not run.priority or wanted != run.has_priority:
            record = self._books.settings.state_dir / "hurried" / guest.uuid
            run.priority = run.priority or await guest.change(Priority, pid, record)
            run.has_priority = wanted
            try:
                await guest.change(run.priority.raise_ if wanted else run.priority.restore)
            except OSError as error:
                LOG.debug("Cannot change the priority of %r: %s", guest.name, error)

    async def _drive_balloon(self, run: Run, domain: Domain) -> bool:
        guest = self._guest
        if (run.target_mb or math.inf) < run.current_mb and self._job_is_unknown:
            await self._read_balloon(run, domain)
        target_mb = run.target_mb
        if target_mb is None:
            run.stats_asked_at = time.monotonic()
            await guest.ask(guest.handle.start_stats)
        elif run.in_job and target_mb < run.current_mb:
            LOG.debug("%r is not shrunk during its job", guest.name)
        elif target_mb != run.applied_mb or (
            target_mb != run.current_mb and time.monotonic() - run.applied_at > _REASSERT_S
        ):
            await guest.ask(guest.handle.set_size, target_mb)
            run.applied_mb, run.applied_at = target_mb, time.monotonic()

        sampled = await self._read_balloon(run, domain)
        if run.target_mb is None:
            # QEMU does not tell what an earlier agent asked for, so ask for what is.
            run.aim(min(run.current_mb, run.standing.share_mb or run.current_mb))
            guest.wake.set()
        elif run.applied_mb is not None:
            run.reach_mb = max(run.applied_mb, run.target_mb)
        return sampled

    async def _read_balloon(self, run: Run, domain: Domain) -> bool:
        self._job_is_unknown = False
        return self._take_figures(run, domain, await self._guest.ask(self._guest.handle.figures))

    def _take_figures(self, run: Run, domain: Domain, figures: Figures) -> bool:
        guest = self._guest
        # The guest writes this figure too.
        run.current_mb = (
            figures.current_mb if 0 < figures.current_mb <= domain.ram_mb else domain.ram_mb
        )
        run.in_job, run.seen_at = figures.in_job, time.monotonic()
        burst_mb = guest.account.burst_mb
        size_mb, most_mb = run.current_mb + guest.plugged_mb, domain.ram_mb + burst_mb
        return run.sampler.take(run.seen_at, size_mb, most_mb, figures.stats)

    async def _link(self, domain: Domain) -> None:
        guest, run = self._guest, self._guest.run
        if not (run and domain.channel and guest.in_ledger):
            self._broker.disconnect(guest)
        elif link := self._broker.links.get(guest.uuid):
            link.wake()
        elif not domain.window_mb:
            self._broker.connect(guest, domain.channel, has_window=False)
        elif await self._windows.in_use(guest):
            self._broker.connect(guest, domain.channel, has_window=True)

    def _disconnect(self) -> None:
        self._broker.disconnect(self._guest)
        if self._groups and self._guest.run:
            self._groups.note_end(self._guest, self._guest.run)

    async def _forget(self, generation: int) -> bool:
        guest = self._guest
        qemu = await guest.change(procfs.find_qemu, guest.uuid)
        if not qemu and guest.generation == generation:
            self._disconnect()
            guest.end_run()
        if qemu or guest.busy or guest.expected or guest.generation != generation:
            guest.stale = True
            return False
        await guest.change(guest.account.remove)
        return not guest.busy and not guest.expected and not guest.wake.is_set()
