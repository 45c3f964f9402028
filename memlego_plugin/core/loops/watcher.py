# SPDX-License-Identifier: Apache-2.0
"""One task a domain: poll it, let its bricks act, and keep its window in step.

A watcher waits only for its own domain, so a hung one delays no other.
"""

import logging
import math
import time

from memlego_plugin.core import commitments, windows
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.loops import enforcer, polling, readings, repairs, session
from memlego_plugin.core.loops.sweeper import Sweeper
from memlego_plugin.core.run import Run
from memlego_plugin.core.sampler import Sampler
from memlego_plugin.core.state import HostState
from memlego_plugin.core.tasks import wait_for
from memlego_plugin.errors import MemLegoError, NotFoundError, UnavailableError
from memlego_plugin.host import procfs
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import Figures, Presence, State
from memlego_plugin.policy.confinement import Standing

LOG = logging.getLogger(__name__)

_FULL_REFRESH_S = 120.0
_REST_FACTOR = 2
_RETRY_S = 1.0
# libvirt sends no event for some of what other tools may change.
_REREAD_S = 30.0


class Watcher:
    def __init__(self, host: HostState, guest: Guest, sweeper: Sweeper) -> None:
        self._host = host
        self._guest = guest
        self._sweeper = sweeper
        self._has_backlog = False
        """News came while the guest was busy."""
        self._refreshed_at = self._read_at = -math.inf
        self._job_is_unknown = False

    async def run(self) -> None:
        """Returns when the domain and its QEMU are both gone."""
        host, guest, last_error = self._host, self._guest, None
        while True:
            pause_s, is_swept = _RETRY_S, False
            try:
                began = time.monotonic()
                if guest.run and guest.domain and self._needs_only_figures(guest.run, began):
                    await self._refresh_figures(guest.run, guest.domain)
                elif not await self._refresh():
                    return
                # On a host that is short of CPU, polling would slow what it waits for.
                rest_s = min((time.monotonic() - began) * _REST_FACTOR, polling.MANAGED_S)
                pause_s, last_error = max(polling.interval_s(host, guest, began), rest_s), None
                if guest.run and guest.run.seen_at >= began:
                    guest.run.due_at = time.monotonic() + pause_s
                    guest.run.sampler.period_s = pause_s * self._is_sparing()
                    is_swept = not self._has_backlog and polling.is_swept(host, guest, began)
            except UnavailableError:
                guest.stale = True
            except (MemLegoError, OSError) as error:
                guest.stale = True
                # A call that meets a stopping domain fails once, and that is no news.
                if last_error == str(error):
                    LOG.warning("Cannot look after %r: %s", guest.name, error)
                    pause_s = polling.UNMANAGED_S
                last_error = str(error)
            except Exception:
                LOG.exception("The watcher of %r failed", guest.name)
                pause_s = polling.UNMANAGED_S
            if is_swept and guest.run and guest.domain:
                await self._leave_to_sweeper(guest.run, guest.domain)
                continue
            if host.poll_factor > 1:
                pause_s = polling.in_step(pause_s, time.monotonic())
            await wait_for(guest.wake, pause_s)

    async def _leave_to_sweeper(self, run: Run, domain: Domain) -> None:
        """Until there is news, or all of the domain is to be read again."""
        guest, self._job_is_unknown = self._guest, True
        with self._sweeper.polls(guest, run, domain):
            await wait_for(guest.wake, self._refreshed_at + _FULL_REFRESH_S - time.monotonic())

    def _is_sparing(self) -> bool:
        """Whether polls are to be few, and events are trusted to tell of all but the figures."""
        return self._host.poll_factor > 1 or self._host.lets_rest(self._guest)

    def _needs_only_figures(self, run: Run, now: float) -> bool:
        is_due = self._has_backlog or now > self._refreshed_at + _FULL_REFRESH_S
        return self._is_sparing() and not is_due and polling.is_settled(self._guest, run, now)

    async def _refresh_figures(self, run: Run, domain: Domain) -> None:
        handle, pid, pooled_mb = self._guest.handle, run.pid, readings.pooled_mb(self._guest)
        with_job = self._host.poll_factor == 1

        def read() -> tuple[Figures, int]:
            return handle.figures(with_job), procfs.resident_mb(pid, pooled_mb) if pid else 0

        figures, run.resident_mb = await self._guest.call_libvirt(read)
        readings.take_figures(self._guest, run, domain, figures)
        self._job_is_unknown = not with_job
        readings.note_change(self._host, self._guest, run)

    async def _refresh(self) -> bool:
        host, guest, generation = self._host, self._guest, self._guest.generation
        self._refreshed_at = now = time.monotonic()
        try:
            presence = await guest.call_libvirt(guest.handle.presence)
        except NotFoundError:
            return not await self._forget(generation)
        domain = guest.domain
        run_id = guest.run.id if guest.run else -1
        news = guest.stale or presence.state is not guest.state or presence.run_id != run_id
        is_due = guest.spec and now > self._read_at + _REREAD_S * host.poll_factor
        if news or not domain or (guest.run and is_due):
            guest.stale, self._read_at = False, now
            domain = domain_xml.parse(await guest.call_libvirt(guest.handle.xml))
            news = news or domain != guest.domain
        if guest.generation != generation or (
            news and await repairs.repair(host, guest, presence, domain)
        ):
            guest.stale = True
            return True

        had_run = guest.run
        self._take_in(presence, domain)
        if had_run and guest.run and guest.run is not had_run:
            await guest.call_pool(guest.account.forget_revocable)
        if news or guest.refusal:
            await commitments.admit(host, guest)
        if guest.run:
            await self._poll(guest.run, domain)
            await self._follow_move()
        if guest.busy or guest.generation != generation:
            self._has_backlog = True
            return True
        news, self._has_backlog = news or self._has_backlog, False
        if not guest.run and not guest.expected:
            guest.kept_mb, guest.booted_id = 0, None
        if news and not guest.run:
            await windows.clean_up(host, guest, domain)
        if not host.settings.observes:
            if news and guest.run:
                await self._link(guest.run, domain)
            for brick in guest.bricks.values():
                await brick.reconcile(news)
        guest.settled = generation
        return True

    async def _follow_move(self) -> None:
        """Once libvirt's job has begun, a move lasts for as long as that does."""
        guest, entry = self._guest, self._guest.account.entry
        if entry.moving_until and guest.run and not guest.operations:
            if guest.run.in_job and entry.moving:
                await guest.call_pool(guest.account.end_move, int(time.time()))
            elif not guest.run.in_job and not entry.moving:
                await guest.call_pool(guest.account.end_move)

    def _take_in(self, presence: Presence, domain: Domain) -> None:
        host, guest, now = self._host, self._guest, time.monotonic()
        if domain.problem and (not guest.domain or domain.problem != guest.domain.problem):
            LOG.warning("%r is not managed: %s", domain.name, domain.problem)
        if presence.state is not guest.state:
            LOG.info("%r is %s", domain.name, presence.state)
            if guest.state or presence.state is not State.STOPPED:
                host.events.add(guest, "state", f"is {presence.state}")
            host.note_change()
            if guest.run:
                guest.run.sampler = Sampler(now)
        if guest.domain and domain.virtio_mem != guest.domain.virtio_mem:
            host.note_change()
        guest.domain, guest.state = domain, presence.state

        if guest.run and guest.run.id != presence.run_id:
            host.end_run(guest)
        if presence.state.active and not guest.run:
            guest.run = Run(presence.run_id, Sampler(now), min(presence.current_mb, domain.ram_mb))
            if domain.confinement:
                guest.run.standing = Standing(share_mb=domain.confinement.share_mb)
        # libvirt shows a starting domain as paused, at the size that it will shrink to.
        if not guest.busy and presence.state is not State.PAUSED:
            if guest.run:
                guest.run.current_mb = max(guest.run.current_mb, guest.starting_mb)
            guest.starting_mb = 0

    async def _poll(self, run: Run, domain: Domain) -> None:
        guest, bricks, before_mb = self._guest, self._guest.bricks.values(), run.current_mb
        is_managed = guest.in_ledger and not self._host.settings.observes
        is_running = guest.state is State.RUNNING
        if is_managed and is_running:
            if self._job_is_unknown and (run.target_mb or math.inf) < run.current_mb:
                await self._read_figures(run, domain)
            for brick in bricks:
                await brick.before_poll(run)
        sampled = is_running and await self._read_figures(run, domain)
        await self._read_process(run)
        if sampled or run.current_mb != before_mb:
            readings.note_change(self._host, guest, run)
        if is_managed and is_running and not run.in_job:
            await enforcer.enforce(guest, run, domain, self._host.settings.overhead_mb)
        for brick in bricks if is_managed and guest.run is run else ():
            await brick.after_poll(run, domain)

    async def _read_process(self, run: Run) -> None:
        guest, call = self._guest, self._guest.call_pool
        if not run.pid and (pid := await call(procfs.find_qemu, guest.uuid)):
            run.pid = pid
            # Its cgroup is to be protected.
            self._host.note_change(urgent=bool(self._host.paging))
        if run.pid and guest.booted_id == run.id:
            run.chunks_known, guest.booted_id = True, None
        if run.pid:
            run.resident_mb = await call(procfs.resident_mb, run.pid, readings.pooled_mb(guest))
            if not run.resident_mb and await call(procfs.find_qemu, guest.uuid) != run.pid:
                # It has ended. A libvirtd that has restarted may give the next one the same ID.
                run.pid, run.chunks_known, guest.stale = None, False, True

    async def _read_figures(self, run: Run, domain: Domain) -> bool:
        guest, self._job_is_unknown = self._guest, False
        figures = await guest.call_libvirt(guest.handle.figures)
        return readings.take_figures(guest, run, domain, figures)

    async def _link(self, run: Run, domain: Domain) -> None:
        guest = self._guest
        if not (domain.channel and guest.in_ledger):
            run.disconnect()
        elif run.link:
            guest.wake_link()
        elif (not domain.window_mb or await windows.in_use(guest)) and guest.run is run:
            session.connect(self._host, guest, run, domain.channel, bool(domain.window_mb))

    async def _forget(self, generation: int) -> bool:
        guest = self._guest
        qemu = await guest.call_pool(procfs.find_qemu, guest.uuid)
        if not qemu and guest.generation == generation:
            self._host.end_run(guest)
        if qemu or guest.busy or guest.expected or guest.generation != generation:
            guest.stale = True
            return False
        await guest.call_pool(guest.account.remove)
        return not guest.busy and not guest.expected and not guest.wake.is_set()
