# SPDX-License-Identifier: Apache-2.0
"""Setting and removing a domain's spec on a plain libvirt host."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from memlego_plugin.errors import (
    InvalidError,
    MemLegoError,
    NotFoundError,
    UnavailableError,
    suggest,
)
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.definition import Undo
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.policy.admission import Promise
from memlego_plugin.service.books import Books
from memlego_plugin.service.guest import Guest
from memlego_plugin.service.operations import at_work_on
from memlego_plugin.service.windows import Windows
from memlego_plugin.spec.group import Group, parse_name
from memlego_plugin.spec.model import KEYS, Spec, parse_disks
from memlego_plugin.spec.values import parse_keys

LOG = logging.getLogger(__name__)

_ANSWER_S = 20.0


@dataclass(frozen=True)
class _Xml:
    definition: str
    live: str | None
    """None unless the domain runs."""


class Specs:
    """Changes to one guest take turns, and each is made whole or not at all."""

    def __init__(self, books: Books, windows: Windows) -> None:
        self._books = books
        self._windows = windows

    async def set(self, guest: Guest, pairs: Sequence[tuple[str, str]], disk: str | None) -> bool:
        """Keys left out keep their values. Returns whether a part waits for the next start."""
        self._books.check_manages("set a spec")
        self._books.check_open()
        keys = parse_keys(pairs, (*KEYS, "trust_group", "cache_disks"))
        group, disks = keys.pop("trust_group", None), keys.pop("cache_disks", None)
        async with _turn(guest):
            before = await self._read(guest)
            old = domain_xml.parse(before.definition).spec
            spec = Spec.parse({**(old.to_keys() if old else {}), **keys}.items())
            if old:
                kept = {key: value for key, value in vars(old).items() if key not in KEYS}
                spec = replace(spec, **kept)
            if group is not None:
                spec = _in_group(spec, parse_name("trust_group", group))
            if disks is not None:
                spec = _caching(spec, parse_disks("cache_disks", disks))
            for brick, key in (("pipe", "pipe"), ("cache", "cache_mb")):
                if getattr(spec, key) and not (old and getattr(old, key)):
                    await self._books.complete.wait()
                    if reason := self._books.missing_bricks().get(brick):
                        raise InvalidError(f"{key}={keys[key]} cannot work here, as {reason}")
            if spec.burst_mb > (old.burst_mb if old else 0):
                await self._books.complete.wait()
                if not self._books.qemu.has_virtio_mem:
                    raise InvalidError(
                        f"burst_mb={spec.burst_mb} needs virtio-mem, which this QEMU lacks: "
                        "leave it out"
                    )
            if spec.swap_mb > (old.swap_mb if old else 0):
                await self._books.complete.wait()
                if not self._books.qemu.has_ivshmem:
                    raise InvalidError(
                        f"swap_mb={spec.swap_mb} needs ivshmem, which this QEMU lacks: leave it out"
                    )
                spec.check_swap_disk(
                    await self._swap_disk_mb(guest, before.definition, disk),
                    "attach one, or name the disk that holds its swap with --swap-disk",
                )
            after = await self._write(guest, spec, before, is_new=True)
        running = after.live or after.definition
        return domain_xml.devices(running) != domain_xml.devices(after.definition)

    async def unset(self, guest: Guest) -> bool:
        self._books.check_manages("give a guest its RAM back")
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
            async with asyncio.timeout(timeout_s):
                state = (await guest.ask(guest.handle.presence)).state
                definition = await guest.ask(guest.handle.definition)
                live = await guest.ask(guest.handle.xml) if state.active else None
        except TimeoutError:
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

    async def _swap_disk_mb(self, guest: Guest, definition: str, named: str | None) -> int:
        disks = domain_xml.disks(definition)
        if named and named not in disks:
            raise InvalidError(f"{guest.name!r} has no disk {named!r}: {suggest(named, disks)}")
        targets = [named] if named else [target for target, swap in disks.items() if swap]
        return max([await guest.ask(guest.handle.disk_mb, t) for t in targets], default=0)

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
        await self._books.complete.wait()
        try:
            async with AsyncExitStack() as rollback:
                after = await self._apply(guest, spec, planned, checked, rollback)
                rollback.pop_all()
        except OSError as error:
            raise MemLegoError(
                f"{guest.name!r} is unchanged, as its ledger entry or window cannot be written "
                f"({error}): see that {self._books.settings.state_dir} is writable and has room"
            ) from None
        LOG.info("%r now has %s", guest.name, spec or "no spec")
        keys = spec.to_keys() if spec else {}
        self._books.events.add(guest, "spec", "has a new spec" if spec else "has no spec", **keys)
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
        on_failure(guest.ask, handle.revert_spec, undo)
        # One call, so that the watcher reads nothing between the definition and the live XML.
        await guest.ask(handle.write_spec, spec, undo)

        after = await self._read(guest, timeout_s=None)
        defined = domain_xml.parse(after.definition)
        if spec and not defined.spec:
            raise InvalidError(defined.problem or "another program removed the spec: try again")
        # A running QEMU keeps its window; the watcher changes it once that is gone.
        if not (after.live and domain_xml.parse(after.live).window_mb):
            if defined.window_mb != guest.account.entry.window_mb:
                sized = replace(defined, window_mb=guest.account.entry.window_mb)
                on_failure(self._windows.provide, guest, sized)
            await self._windows.provide(guest, defined)
        # Its start or another tool's edit may have changed what was admitted.
        is_same = _promise(spec, after) == _promise(spec, planned)
        is_admitted = is_same and guest.account.entry.admitted == _domain(spec, after).terms
        await self._admit(guest, spec, after, checked and not is_admitted)
        return after

    async def _admit(self, guest: Guest, spec: Spec | None, xml: _Xml, checked: bool) -> None:
        domain = _domain(spec, xml)
        async with self._books.admissions:
            if checked and (spec or (xml.live and guest.spec)):
                self._books.check(guest, _promise(spec, xml))
            if spec or guest.in_ledger:
                await guest.change(guest.account.describe, domain.name, domain.terms)
            guest.domain, guest.refusal = domain, None

    async def _unadmit(
        self,
        guest: Guest,
        domain: Domain | None,
        refusal: str | None,
        name: str,
        admitted: tuple[int, int] | None,
    ) -> None:
        async with self._books.admissions:
            await guest.change(guest.account.describe, name, admitted)
            guest.domain, guest.refusal = domain, refusal
            if not guest.in_ledger:
                await guest.change(guest.account.remove)


@asynccontextmanager
async def _turn(guest: Guest) -> AsyncIterator[None]:
    with at_work_on(guest):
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


def _promise(spec: Spec | None, xml: _Xml) -> Promise:
    ram_mb = _domain(spec, xml).ram_mb
    if not spec:
        return Promise(ram_mb, None)
    return Promise(max(ram_mb, domain_xml.parse(xml.definition).ram_mb), spec.min_mb)


def _in_group(spec: Spec, name: str | None) -> Spec:
    if name and not spec.pipe:
        raise InvalidError(f"trust_group={name!r} needs the pipe brick: add --pipe true")
    if name and spec.group and spec.group.project:
        raise InvalidError(
            f"trust_group={name!r} is for nova to set on this guest: "
            "change the server's memlego_trust_group"
        )
    return replace(spec, group=Group(name) if name else None, networks=())


def _caching(spec: Spec, disks: tuple[str, ...]) -> Spec:
    if disks and not spec.cache_mb:
        raise InvalidError(f"cache_disks={','.join(disks)} needs the cache brick: add --cache-mb N")
    return replace(spec, cache_disks=disks)


def _device_sizes(xml: str) -> tuple[int, int]:
    domain = domain_xml.parse(xml)
    return domain.window_mb, domain.burst.size_mb if domain.burst else 0
