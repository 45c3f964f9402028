# SPDX-License-Identifier: Apache-2.0
"""The methods of the local API, and those of them that other agents may call."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from memlego_plugin.api import rpc
from memlego_plugin.api.peers import Peers
from memlego_plugin.api.server import Handler, Request
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.operations import pause
from memlego_plugin.core.operations.drain import Drain
from memlego_plugin.core.operations.lifecycle import Lifecycle, quiesced
from memlego_plugin.core.operations.reservations import Claim, Reservations
from memlego_plugin.core.operations.spec_editor import SpecEditor
from memlego_plugin.core.state import HostState
from memlego_plugin.errors import InvalidError, MemLegoError, NotFoundError, UnavailableError
from memlego_plugin.host.libvirt import domain_xml, hypervisor
from memlego_plugin.spec import Spec
from memlego_plugin.spec.values import MAX_MB
from memlego_plugin.telemetry import advice, needs, status
from memlego_plugin.telemetry.dirty_rates import DirtyRates

LOG = logging.getLogger(__name__)

_MOST_RESERVED_S = 24 * 3600
_PING_S = 10.0
_LAST_SECOND = 1 << 40


class Handlers:
    def __init__(self, host: HostState, peers: Peers | None, guest: Callable[[str], Guest]) -> None:
        """`guest` finds a guest by its UUID, and has it watched from then on."""
        self._host = host
        self._peers = peers
        self._guest = guest
        self._lifecycle = Lifecycle(host)
        self._reservations = Reservations(host, self._lifecycle)
        self._editor = SpecEditor(host)
        self._dirty_rates = DirtyRates()
        self._report: dict[str, str] = {}
        """nova-compute's last, as the scheduler has it."""
        self.drain = Drain(host)

    def local(self) -> dict[str, Handler]:
        return {
            "status": self._status,
            "capacity": self._capacity,
            "set_spec": self._set_spec,
            "adopt": self._adopt,
            "unset_spec": self._unset_spec,
            "pause": self._pause,
            "resume": self._resume,
            "drain": self._drain,
            "drain_progress": self._drain_progress,
            "cancel_drain": self._cancel_drain,
            "in_placement": self._in_placement,
            "keep_report": self._keep_report,
            "freeze": self._freeze,
            "admit": self._admit,
            "check_arrival": self._check_arrival,
            "reserve": self._here_or_there("reserve"),
            "release": self._here_or_there("release"),
            "hand_over": self._hand_over,
            "prepare_start": self._prepare_start,
            "prepare_reboot": self._prepare_reboot,
            "prepare_restore": self._prepare_restore,
        }

    def remote(self) -> dict[str, Handler]:
        return {
            "status": self._status,
            "survey": self._survey,
            "advice": self._advice,
            "reserve": self._reserve,
            "receive": self._receive,
            "release": self._release,
        }

    async def _status(self, request: Request) -> object:
        if not request.flag("dirty_rate"):
            return status.describe(self._host)
        rates = await self._dirty_rates.measure(self._host.guests.values())
        described = status.describe(self._host)
        for guest in described["guests"]:
            guest["dirty_rate"] = rates.get(guest["uuid"])
        return described

    async def _capacity(self, _: Request) -> object:
        self._check_complete()
        return status.describe_capacity(self._host) | {"has_report": bool(self._report)}

    async def _keep_report(self, request: Request) -> None:
        self._report = dict(request.pairs("stats"))

    async def _survey(self, request: Request) -> object:
        status, by_guest = await self._status(request), self._host.needs.of_guests()
        return {
            "status": status,
            "report": self._report,
            "need": vars(needs.of_host(self._host)),
            "guest_needs": {key: asdict(need) for key, need in by_guest.items()},
        }

    async def _advice(self, request: Request) -> object:
        since, until = (request.number(key, _LAST_SECOND) for key in ("since", "until"))
        guests, settings = status.describe(self._host)["guests"], self._host.settings
        found = await asyncio.to_thread(advice.from_journal, settings, since, until, guests)
        return found.report | {"used": sorted(found.used_mb.items()), "step": found.step}

    async def _pause(self, request: Request) -> None:
        await pause.pause(self._host, await self._named_if_any(request))

    async def _resume(self, request: Request) -> None:
        await pause.resume(self._host, await self._named_if_any(request))

    async def _drain(self, request: Request) -> object:
        self._check_complete()
        await self.drain.begin()
        return self.drain.progress()

    async def _drain_progress(self, _: Request) -> object:
        self._check_complete()
        return self.drain.progress()

    async def _cancel_drain(self, _: Request) -> object:
        self._check_complete()
        return await self.drain.cancel()

    async def _in_placement(self, request: Request) -> None:
        if (floors := request.flag("floors")) != self._host.admin.in_placement:
            self._host.admin.in_placement = floors
            await self._host.save_admin_state()

    async def _set_spec(self, request: Request) -> object:
        pairs, options = request.pairs("keys"), {"swap_disk": request.optional_text("swap_disk")}
        guest = await self._named(request)
        return {"needs_restart": await self._editor.set(guest, pairs, options)}

    async def _adopt(self, request: Request) -> None:
        spec = Spec.adopted(request.number("min_mb", MAX_MB))
        await self._editor.adopt(await self._named(request), spec)

    async def _unset_spec(self, request: Request) -> object:
        return {"needs_restart": await self._editor.unset(await self._named(request))}

    async def _freeze(self, request: Request) -> None:
        await request.until_hang_up.enter_async_context(quiesced(await self._named(request)))

    async def _admit(self, request: Request) -> None:
        claim, resident = _claim(request), request.flag("resident")
        held = self._reservations.held(self._guest(request.uuid()), claim, resident)
        await request.until_hang_up.enter_async_context(held)

    async def _check_arrival(self, request: Request) -> None:
        claim = _claim(request)
        await self._reservations.check_arrival(self._guest(request.uuid()), claim)
        if source := request.optional_text("source"):
            try:
                await self._ask(source, "hosts", _PING_S)
            except UnavailableError as error:
                # nova's driver would take that for this agent's own absence.
                raise InvalidError(str(error)) from None

    async def _reserve(self, request: Request) -> None:
        claim, for_s = _claim(request), request.number("for_s", _MOST_RESERVED_S)
        flags = {key: request.flag(key) for key in ("arriving", "resident")}
        await self._reservations.reserve(self._guest(request.uuid()), claim, for_s, **flags)

    async def _release(self, request: Request) -> None:
        if guest := self._host.guests.get(request.uuid()):
            await self._reservations.release(guest)

    async def _hand_over(self, request: Request) -> None:
        with request.taking_long():
            await self._send(self._known(request), request.text("host"))

    async def _send(self, guest: Guest, host: str) -> None:
        timeout_s = self._room_timeout_s(guest.domain.ram_mb if guest.domain else 0)
        # This finds a silent agent soon.
        await self._ask(host, "release", rpc.TIMEOUT_S, uuid=guest.uuid)
        if guest.region_mb or guest.account.entry.cache_chunks:
            # StartQueue comes first, so that a guest which must stay keeps those.
            xml = domain_xml.without_region(await guest.call_libvirt(guest.handle.xml))
            await self._ask(host, "receive", timeout_s, xml=xml, held="0")
        try:
            xml, held = await self._reservations.send(guest)
            await self._ask(host, "receive", timeout_s, xml=xml, held=f"{held:x}")
        except BaseException:
            await self._reservations.release(guest)
            with suppress(MemLegoError):
                await self._ask(host, "release", rpc.TIMEOUT_S, uuid=guest.uuid)
            raise
        LOG.info("%r is handed over to %r with %d chunks", guest.name, host, held.bit_count())

    async def _receive(self, request: Request) -> None:
        domain = domain_xml.parse(request.text("xml"))
        try:
            held = int(request.text("held"), 16)
        except ValueError:
            raise InvalidError("the parameter held is not a set of chunks: give hex") from None
        await self._reservations.receive(self._guest(domain.uuid), domain, held)

    async def _prepare_start(self, request: Request) -> None:
        domain = domain_xml.parse(request.text("xml"))
        guest = self._guest(domain.uuid)
        try:
            with request.taking_long():
                await self._lifecycle.prepare_start(guest, domain)
        except MemLegoError as error:
            LOG.warning("No start prepared for %r: %s", domain.name, error)
            self._host.events.add(guest, "room", f"is refused a start: {error}")
            raise

    async def _prepare_reboot(self, request: Request) -> None:
        with request.taking_long():
            await self._lifecycle.prepare_reboot(self._known(request))

    async def _prepare_restore(self, request: Request) -> None:
        self._lifecycle.expect_image(domain_xml.parse(request.text("xml")).uuid)

    def _here_or_there(self, method: str) -> Handler:
        async def handle(request: Request) -> object:
            with request.taking_long():
                host = request.optional_text("host")
                if host is None or host == self._host.settings.host_name:
                    return await self.remote()[method](request)
                params = {key: value for key, value in request.params.items() if key != "host"}
                timeout_s = rpc.TIMEOUT_S
                if request.flag("arriving"):
                    timeout_s = self._room_timeout_s(_claim(request).ram_mb)
                return await self._ask(host, method, timeout_s, **params)

        return handle

    def _room_timeout_s(self, ram_mb: int) -> float:
        """For a call in which the other agent makes room."""
        return rpc.TIMEOUT_S + self._host.settings.room_timeout_s(ram_mb)

    async def _ask(self, host: str, method: str, timeout_s: float, /, **params: object) -> Any:
        if not self._peers:
            raise InvalidError(
                f"the agent has no way to reach {host!r}: set [DEFAULT] transport_url"
            )
        return await self._peers.call(host, method, timeout_s, **params)

    def _check_complete(self) -> None:
        if not self._host.complete.is_set():
            raise UnavailableError("the agent has not reached libvirt yet: see its log")

    async def _named_if_any(self, request: Request) -> Guest | None:
        """These need no word from libvirt for a guest that is known."""
        if (name := request.optional_text("name")) is None:
            return None
        guests, name = self._host.guests.values(), name.strip()
        found = [guest for guest in guests if name in (guest.name, guest.uuid)]
        found = found or [guest for guest in guests if guest.domain and guest.domain.title == name]
        if len(found) > 1:
            uuids = ", ".join(guest.uuid for guest in found[:10])
            raise InvalidError(f"{len(found)} guests are called {name[:80]!r}: use one of {uuids}")
        return found[0] if found else await self._named(request)

    async def _named(self, request: Request) -> Guest:
        uri, name = self._host.settings.libvirt_uri, request.text("name")
        return self._guest(await asyncio.to_thread(hypervisor.find_uuid, uri, name))

    def _known(self, request: Request) -> Guest:
        uuid = request.text("uuid")
        if uuid not in self._host.guests:
            raise NotFoundError(f"no guest has the UUID {uuid!r:.80}: see 'memlego status --json'")
        return self._host.guests[uuid]


def _claim(request: Request) -> Claim:
    ram_mb = request.number("ram_mb", MAX_MB)
    spec = None if request.params.get("keys") is None else Spec.parse(request.pairs("keys"))
    if spec:
        spec.check_ram(ram_mb)
    return Claim(ram_mb, spec)
