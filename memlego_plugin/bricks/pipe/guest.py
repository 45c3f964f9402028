# SPDX-License-Identifier: Apache-2.0
"""Plugging a trust group's region into one guest, and taking it out again."""

import asyncio
import errno
import logging
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress

from memlego_plugin.bricks.pipe.doorbell_client import Membership
from memlego_plugin.bricks.pipe.messages import PeerTable, Pipes, PipeStatus
from memlego_plugin.bricks.pipe.regions import Regions
from memlego_plugin.core import inactive
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.guest_brick import GuestBrick, SpecEdit
from memlego_plugin.core.link import Latest
from memlego_plugin.core.run import Run
from memlego_plugin.core.state import HostState
from memlego_plugin.errors import InvalidError, MemLegoError, NoRoomError, UnavailableError
from memlego_plugin.host.channel.connection import Channel
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import UNPLUG_AGAIN_S, State
from memlego_plugin.host.libvirt.region_xml import Device
from memlego_plugin.spec.group import Group

AUDIT = logging.getLogger("memlego.audit")

RELEASE_S = 20.0
_FULL_RETRY_S = 1.0
_FAILED_RETRY_S = 10.0
_POLL_S = 0.1
_REPEAT_S = 1.0
_REASONS = {
    PipeStatus.OFF: inactive.NOT_TOLD,
    PipeStatus.STARTING: inactive.LOADING,
    PipeStatus.OLD_MODULE: inactive.OLD_MODULE,
}


class GuestPipe(GuestBrick):
    def __init__(self, host: HostState, guest: Guest, regions: Regions) -> None:
        super().__init__(host, guest)
        self._regions = regions
        self.membership: Membership | None = None
        """Once its QEMU has the region, and while the doorbell server knows of that."""
        self.said: Latest[Pipes] = Latest()
        self._peers: PeerTable | None = None
        """None until the agent knows, so that a new one does not part the members."""
        self._sent: PeerTable | None = None
        self._sent_at = -math.inf
        self._plugging = asyncio.Lock()
        self._refusal: str | None = None
        self._not_before = 0.0
        """For the next try at plugging or unplugging."""
        self._owed_since: float | None = None
        """Since when it has been asked to give the region up."""
        self._has_stale_watches: bool | None = None
        """None until the agent knows."""

    @property
    def group(self) -> Group | None:
        return self.guest.spec.member_of if self.guest.spec else None

    @property
    def honoured(self) -> Membership | None:
        """Its membership, while its spec still names that group."""
        return self.membership if self.membership and self.membership.group == self.group else None

    def on_message(self, message: Pipes, now: float) -> None:
        if not (before := self.said.get(now)) or before.status is not message.status:
            self.guest.wake.set()
        self.said.set(message, now)

    def on_disconnect(self) -> None:
        self.said.message = self._sent = None

    def set_peers(self, peers: PeerTable) -> None:
        if peers != self._peers:
            self._peers = peers
            self.guest.wake_link()

    def send(self, channel: Channel, now: float) -> None:
        if not (said := self.said.get(now)) or not self._peers or said.token == self._peers.token:
            return
        if self._peers != self._sent or self.said.heard_at > self._sent_at + _REPEAT_S:
            self._sent, self._sent_at = self._peers, now
            channel.send(self._peers)

    async def reconcile(self, has_changed: bool) -> None:
        guest, run, domain = self.guest, self.guest.run, self.guest.domain
        if not domain or not (guest.in_ledger or domain.region):
            return
        if has_changed:
            self._regions.changed.set()
        if not run or guest.stale or self._plugging.locked():
            return
        async with self._plugging:
            if domain.region:
                await self._keep_or_unplug(run, domain.region)
            else:
                await self._note_leaving(run)
                await self._plug_if_ready(run, domain)

    def is_settled(self) -> bool:
        return not self._owed_since and bool(self.group) == bool(self.membership)

    @asynccontextmanager
    async def quiesced(self) -> AsyncIterator[None]:
        """QEMU can neither save nor move a guest that has a region."""
        guest, deadline = self.guest, time.monotonic() + RELEASE_S
        async with self._plugging:
            while device := domain_xml.parse(await guest.call_libvirt(guest.handle.xml)).region:
                if (await guest.call_libvirt(guest.handle.presence)).state is State.PAUSED:
                    raise self._keeps(device, "it is paused: let it run first")
                if time.monotonic() > deadline:
                    why = f"it has ignored that for {RELEASE_S:.0f} s: see whether it hangs"
                    raise self._keeps(device, why)
                await self._ask_to_unplug(device)
                await asyncio.sleep(_POLL_S)
            if guest.run:
                await self._note_leaving(guest.run)
        yield

    def _keeps(self, device: Device, why: str) -> UnavailableError:
        self._audit(f"does not give up region {device.region}, as {why}")
        return UnavailableError(
            f"{self.guest.name!r} must give up its trust group's region for this, but {why}"
        )

    def detach(self) -> None:
        self._leave(", as it has stopped")

    def _leave(self, why: str = "") -> None:
        if self.membership:
            self._audit(f"leaves trust group {self.membership.group}{why}")
            self.membership, self._not_before = None, 0.0
            self._regions.changed.set()

    async def _keep_or_unplug(self, run: Run, device: Device) -> None:
        guest, self._has_stale_watches = self.guest, True
        if guest.uuid not in self._regions.memberships:
            await self._regions.check_server()
        known = self._regions.memberships.get(guest.uuid)
        if known and known.device == device and not self.membership:
            self.membership = known
            self._regions.changed.set()
        if guest.awaits_admission:
            return
        # Nobody could join a region whose server has died, so its members move to a new one.
        if known and known.device == device and known.group == self.group:
            self._owed_since = None
        elif guest.state is State.RUNNING and not run.in_job:
            await self._ask_to_unplug(device)

    async def _ask_to_unplug(self, device: Device) -> None:
        now = time.monotonic()
        if self._owed_since is None or now >= self._not_before:
            self._owed_since, self._not_before = self._owed_since or now, now + UNPLUG_AGAIN_S
            # It may have gone just now, or have been asked for already.
            with suppress(MemLegoError):
                await self.guest.call_libvirt(self.guest.handle.ask_to_unplug, device.alias)

    async def _note_leaving(self, run: Run) -> None:
        """Its QEMU has no region."""
        self._leave()
        self._owed_since = None
        await self._regions.withdraw(self.guest.uuid)
        if self._has_stale_watches and not run.in_job:
            # The next plugging tries again, and says why it cannot.
            self._has_stale_watches = None
            with suppress(MemLegoError):
                await self._clear_stale_watches()

    async def _plug_if_ready(self, run: Run, domain: Domain) -> None:
        guest, group, now = self.guest, self.group, time.monotonic()
        said = self.said.get(now)
        # A guest that cannot use the region might not know how to give it up either.
        is_ready = said and said.status is PipeStatus.READY and guest.state is State.RUNNING
        if not group or not is_ready or self._regions.unavailable():
            self._regions.waiting.discard(guest.uuid)
            self._refusal = None
            return
        if guest.busy or run.in_job or now < self._not_before or not run.pid:
            return
        if not self.host.complete.is_set():
            return
        try:
            await self._clear_stale_watches()
            made = await self._regions.offer(guest, group, run.pid)
            await guest.call_libvirt(
                guest.handle.plug, made.device.xml(made.path, domain.region_bus)
            )
        except (MemLegoError, OSError) as error:
            if str(error) != self._refusal:
                self._audit(f"is refused trust group {group}: {error}")
            self._refusal, is_full = str(error), isinstance(error, NoRoomError)
            self._not_before = now + (_FULL_RETRY_S if is_full else _FAILED_RETRY_S)
        else:
            self._audit(f"joins trust group {group} in region {made.device.region}")
            self.membership, self._refusal, self._has_stale_watches = made, None, True
        finally:
            guest.invalidate()
            self._regions.changed.set()

    async def _clear_stale_watches(self) -> None:
        guest = self.guest
        if self._has_stale_watches is not False and guest.domain and guest.domain.is_emulated:
            await guest.call_libvirt(guest.handle.clear_stale_watches)
        self._has_stale_watches = False

    def _audit(self, what: str) -> None:
        AUDIT.info("%r (%s) %s", self.guest.name, self.guest.uuid, what)

    async def check_spec(self, edit: SpecEdit) -> None:
        if edit.new.pipe and not edit.old.pipe and (reason := self._regions.unavailable()):
            raise InvalidError(f"pipe=true cannot work here, as {reason}")

    def leftover(self) -> str | None:
        has_region = self.guest.region_mb or self.membership
        return "it is giving up its trust group's region" if has_region else None

    def misbehaviour(self, now: float) -> Iterator[tuple[str, str]]:
        if self._owed_since and now - self._owed_since > RELEASE_S:
            yield "keeps-region", "it keeps the region of a trust group that it has left"

    def inactive_reason(self, run: Run, now: float) -> str | None:
        if not self.group:
            return "it has a trust group, but pipe=false"
        if (reason := inactive.no_daemon(self.guest, run)) or not (said := self.said.get(now)):
            return reason or inactive.OLD_DAEMON
        if said.error == errno.EOPNOTSUPP:
            return "the guest's kernel lacks CONFIG_NETFILTER_EGRESS, which came with Linux 5.16"
        if said.status is not PipeStatus.READY:
            return _REASONS.get(said.status) or inactive.no_module(said.error)
        if self._owed_since:
            return "it is giving up its region"
        if not self.membership:
            return self._refusal or "its region is not plugged in yet"
        if not said.region_mb:
            return "the guest's module has not found the region"
        is_told = self._peers and self._peers.membership and said.token == self._peers.token
        return None if is_told else inactive.NOT_TOLD
