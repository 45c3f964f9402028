# SPDX-License-Identifier: Apache-2.0
"""Who is told of whom in a trust group."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from memlego_plugin.bricks.pipe.guest import GuestPipe
from memlego_plugin.bricks.pipe.messages import MAX_LINKS, PeerLink, PeerTable, Pipes
from memlego_plugin.bricks.pipe.regions import Regions
from memlego_plugin.core.brick import Brick, Metric, Status
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.log_once import LogOnce
from memlego_plugin.core.state import HostState
from memlego_plugin.core.tasks import Loop, wait_for
from memlego_plugin.host.libvirt.region_xml import Device
from memlego_plugin.spec import Spec

LOG = logging.getLogger(__name__)

_CHECK_S = 2.0
_GAP_S = 0.1
_TRAFFIC = ("tx_packets", "tx_bytes", "rx_packets", "rx_bytes", "ring_kb", "segment_kb", "stalls")


def _traffic(key: str, guest: Status) -> int | None:
    members = (member for group in guest["groups"] for member in group["members"])
    return next((member[key] for member in members if member["uuid"] == guest["uuid"]), None)


class Pipe(Brick[GuestPipe]):
    name = "pipe"
    receives = Pipes
    metrics = tuple(
        Metric(
            f"guest_pipe_{way}_bytes",
            "Piped traffic, by its own word.",
            partial(_traffic, key),
            True,
        )
        for way, key in (("transmit", "tx_bytes"), ("receive", "rx_bytes"))
    )

    def __init__(self, host: HostState) -> None:
        super().__init__(host)
        self._regions = Regions(host)

    def wanted(self, spec: Spec) -> bool:
        return bool(spec.group)

    def attach(self, guest: Guest) -> GuestPipe:
        return GuestPipe(self.host, guest, self._regions)

    def unavailable(self) -> str | None:
        return self._regions.unavailable()

    def loops(self) -> Sequence[Loop]:
        return () if self.host.settings.observes else [self._run]

    async def _run(self) -> None:
        log_once = LogOnce(LOG, "Trust groups stay as they are: %s", logging.WARNING)
        while True:
            with log_once.trying():
                await self._regions.check_server()
            self._regions.charge_unless_offering()
            self._tell_members()
            await self.host.rest.sleep(_GAP_S * (self.host.poll_factor - 1))
            await wait_for(self._regions.changed, _CHECK_S * self.host.poll_factor)

    def _tell_members(self) -> None:
        running = [self.of(guest) for guest in self.host.guests.values() if guest.run]
        # Until each member has been looked at, a peer table would leave some out.
        if not self.host.complete.is_set() or any(
            own.guest.region_mb and own.guest.settled < 0 and not own.honoured for own in running
        ):
            return
        members: defaultdict[Device, list[GuestPipe]] = defaultdict(list)
        for own in running:
            if own.honoured:
                members[own.honoured.device].append(own)
        for own in running:
            own.set_peers(_peer_table(own, members[own.honoured.device] if own.honoured else []))

    def add_status(self, status: dict[str, Any]) -> None:
        groups: dict[Device, dict[str, Any]] = {}
        guests = sorted(self.host.guests.values(), key=lambda guest: guest.name)
        members = [(own, own.membership) for own in map(self.of, guests) if own.membership]
        for own, membership in members:
            group, device, said = (
                membership.group,
                membership.device,
                own.said.get(time.monotonic()),
            )
            names = {"name": group.name, "project": group.project or None}
            region = {"region": device.region, "region_mb": device.size_mb}
            peers = said and [
                peer.guest.name
                for peer, theirs in members
                if theirs.device == device and said.peers >> theirs.slot & 1
            ]
            traffic = {figure: getattr(said, figure, None) for figure in _TRAFFIC}
            member = {"name": own.guest.name, "uuid": own.guest.uuid, "peers": peers, **traffic}
            groups.setdefault(device, {**names, **region, "members": []})["members"].append(member)
        status["groups"] = sorted(groups.values(), key=lambda g: (g["project"] or "", g["name"]))


def _peer_table(own: GuestPipe, members: list[GuestPipe]) -> PeerTable:
    if not (domain := own.guest.domain) or not own.group:
        return PeerTable()
    links = [
        PeerLink(_address(theirs), _address(ours), membership.slot, membership.id)
        for other in sorted(members, key=lambda member: member.guest.uuid)
        if other is not own and other.guest.domain and (membership := other.honoured)
        for theirs, their_network in other.guest.domain.networks.items()
        for ours, our_network in domain.networks.items()
        if their_network == our_network
    ]
    own_id = own.honoured.id if own.honoured else 0
    return PeerTable(True, domain.window_mb, own_id, tuple(links[:MAX_LINKS]))


def _address(mac: str) -> bytes:
    return bytes.fromhex(mac.replace(":", ""))
