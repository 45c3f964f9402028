# SPDX-License-Identifier: Apache-2.0
"""Setting and removing the spec of a domain that is defined already."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

import async_timeout

from memlego_plugin.core import commitments, windows
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.guest_brick import SpecEdit
from memlego_plugin.core.operations.lifecycle import operation
from memlego_plugin.core.state import HostState
from memlego_plugin.errors import InvalidError, MemLegoError, NotFoundError, UnavailableError
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.definition import Undo
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.policy.admission import Commitment
from memlego_plugin.spec import Spec, edit

LOG = logging.getLogger(__name__)

_ANSWER_S = 20.0


@dataclass(frozen=True)
class _Xml:
    definition: str
    live: str | None
    """None unless the domain runs."""


class SpecEditor:
    """Changes to one guest take turns, and each is made whole or not at all."""

    def __init__(self, host: HostState) -> None:
        self._host = host

    async def set(
        self, guest: Guest, pairs: Sequence[tuple[str, str]], options: Mapping[str, str | None]
    ) -> bool:
        """Keys left out keep their values. Returns whether a part waits for the next start."""
        self._host.check_manages("set a spec")
        self._host.check_open()
        async with _turn(guest):
            before = await self._read(guest)
            domain = domain_xml.parse(before.definition)
            is_of_group = domain.spec and {key for key, _ in pairs} == {"trust_group"}
            if domain.is_instance and not is_of_group:
                raise InvalidError(
                    f"{guest.name!r} is nova's, which would not count these settings and would "
                    "forget them: use 'memlego adopt', or resize it to a MemLego flavor"
                )
            old = domain.spec
            spec = edit.edited(old, pairs)
            await self._host.complete.wait()
            for brick in guest.bricks.values():
                await brick.check_spec(SpecEdit(old or Spec(0), spec, before.definition, options))
            after = await self._write(guest, spec, before, is_new=True)
        running = after.live or after.definition
        return domain_xml.devices(running) != domain_xml.devices(after.definition)

    async def adopt(self, guest: Guest, spec: Spec) -> None:
        """For nova's driver, which keeps the floor."""
        self._host.check_manages("adopt an instance")
        self._host.check_open()
        async with _turn(guest):
            await self._write(guest, spec, await self._read(guest), is_new=True)

    async def unset(self, guest: Guest) -> bool:
        self._host.check_manages("give a guest its RAM back")
        return await self.replace(guest, None)

    async def replace(self, guest: Guest, spec: Spec | None, checked: bool = True) -> bool:
        """Take the spec away or give it back. Returns whether its window or burst has to wait.

        If it is not `checked`, the caller knows that the budget has room.
        """
        async with _turn(guest):
            after = await self._write(guest, spec, await self._read(guest), checked=checked)
        return _device_sizes(after.live or after.definition) != _device_sizes(after.definition)

    async def _read(self, guest: Guest, timeout_s: float | None = _ANSWER_S) -> _Xml:
        try:
            async with async_timeout.timeout(timeout_s):
                state = (await guest.call_libvirt(guest.handle.presence)).state
                definition = await guest.call_libvirt(guest.handle.definition)
                live = await guest.call_libvirt(guest.handle.xml) if state.active else None
        except asyncio.TimeoutError:
            raise UnavailableError(
                f"libvirt did not answer for {guest.name!r} in {_ANSWER_S:.0f} s: "
                "try again if it is starting, or see whether its QEMU hangs"
            ) from None
        if definition is None:
            raise InvalidError(f"{guest.name!r} is transient: keep it with 'virsh define' first")
        if state is State.SAVED:
            raise InvalidError(
                f"{guest.name!r} has a saved image with its old devices: start it first"
            )
        return _Xml(definition, live)

    async def _write(
        self,
        guest: Guest,
        spec: Spec | None,
        before: _Xml,
        checked: bool = True,
        is_new: bool = False,
    ) -> _Xml:
        planned = _Xml(domain_xml.with_any_spec(before.definition, spec), before.live)
        for xml in filter(None, (planned.definition, planned.live)):
            if spec:
                domain_xml.check(xml, spec, is_new)
        await self._host.complete.wait()
        try:
            async with AsyncExitStack() as rollback:
                after = await self._apply(guest, spec, planned, checked, rollback)
                rollback.pop_all()
        except OSError as error:
            raise MemLegoError(
                f"{guest.name!r} is unchanged, as its ledger entry or window cannot be written "
                f"({error}): see that {self._host.settings.state_dir} is writable and has room"
            ) from None
        LOG.info("%r now has %s", guest.name, spec or "no spec")
        keys = spec.to_keys() if spec else {}
        self._host.events.add(guest, "spec", "has a new spec" if spec else "has no spec", **keys)
        return after

    async def _apply(
        self,
        guest: Guest,
        spec: Spec | None,
        planned: _Xml,
        checked: bool,
        rollback: AsyncExitStack,
    ) -> _Xml:
        """The ledger goes first, so that on a full disk libvirt is not even told.

        No call to libvirt is made under `admissions`: a start has the domain locked while its
        hook waits for that.
        """

        def on_failure(step: Callable[..., Awaitable[None]], *args: object) -> None:
            rollback.push_async_callback(_put_back, guest, partial(step, *args))

        handle, entry = guest.handle, guest.account.entry
        old = guest.domain, guest.refusal, entry.name, entry.admitted
        await self._admit(guest, spec, planned, checked)
        on_failure(self._unadmit, guest, *old)

        undo = Undo()
        on_failure(guest.call_libvirt, handle.revert_spec, undo)
        # One call, so that the watcher reads nothing between the definition and the live XML.
        await guest.call_libvirt(handle.write_spec, spec, undo)

        after = await self._read(guest, timeout_s=None)
        defined = domain_xml.parse(after.definition)
        if spec and not defined.spec:
            raise InvalidError(defined.problem or "another program removed the spec: try again")
        # A running QEMU keeps its window; the watcher changes it once that is gone.
        if not (after.live and domain_xml.parse(after.live).window_mb):
            if defined.window_mb != guest.account.entry.window_mb:
                sized = replace(defined, window_mb=guest.account.entry.window_mb)
                on_failure(windows.provide, self._host, guest, sized)
            await windows.provide(self._host, guest, defined)
        # Its start or another tool's edit may have changed what was admitted.
        is_same = _commitment(spec, after) == _commitment(spec, planned)
        is_admitted = is_same and guest.account.entry.admitted == _domain(spec, after).terms
        await self._admit(guest, spec, after, checked and not is_admitted)
        return after

    async def _admit(self, guest: Guest, spec: Spec | None, xml: _Xml, checked: bool) -> None:
        domain = _domain(spec, xml)
        async with self._host.admissions:
            if checked and (spec or (xml.live and guest.spec)):
                commitments.check(self._host, guest, _commitment(spec, xml))
            if spec or guest.in_ledger:
                await guest.call_pool(guest.account.describe, domain.name, domain.terms)
            guest.domain, guest.refusal = domain, None

    async def _unadmit(
        self,
        guest: Guest,
        domain: Domain | None,
        refusal: str | None,
        name: str,
        admitted: tuple[int, int] | None,
    ) -> None:
        async with self._host.admissions:
            await guest.call_pool(guest.account.describe, name, admitted)
            guest.domain, guest.refusal = domain, refusal
            if not guest.in_ledger:
                await guest.call_pool(guest.account.remove)


@asynccontextmanager
async def _turn(guest: Guest) -> AsyncIterator[None]:
    with operation(guest):
        async with guest.editing:
            yield


async def _put_back(guest: Guest, step: Callable[[], Awaitable[None]]) -> None:
    """The caller is to hear of the first failure, and the other steps are still to be tried."""
    try:
        await step()
    except NotFoundError:
        LOG.info("%r is gone, so it has no spec to put back", guest.name)
    except (MemLegoError, OSError) as error:
        LOG.warning("Cannot put back all of the old spec of %r: %s", guest.name, error)


def _domain(spec: Spec | None, xml: _Xml) -> Domain:
    return replace(domain_xml.parse(xml.live or xml.definition), spec=spec, problem=None)


def _commitment(spec: Spec | None, xml: _Xml) -> Commitment:
    ram_mb = _domain(spec, xml).budgeted_mb
    if not spec:
        return Commitment(ram_mb, None)
    return Commitment(max(ram_mb, domain_xml.parse(xml.definition).ram_mb), spec.min_mb)


def _device_sizes(xml: str) -> tuple[int, int]:
    domain = domain_xml.parse(xml)
    return domain.window_mb, domain.virtio_mem.size_mb if domain.virtio_mem else 0
