# SPDX-License-Identifier: Apache-2.0
"""Setting and removing a domain's spec on a plain libvirt host."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace

from memlego_plugin.errors import InvalidError, UnavailableError, suggest
from memlego_plugin.group import Group, parse_name
from memlego_plugin.host import domain_xml
from memlego_plugin.host.hypervisor import State
from memlego_plugin.policy.admission import Promise
from memlego_plugin.service.books import Books
from memlego_plugin.service.guest import Guest
from memlego_plugin.service.operations import at_work_on
from memlego_plugin.service.windows import Windows
from memlego_plugin.spec import KEYS, Spec, parse_disks
from memlego_plugin.values import parse_keys

LOG = logging.getLogger(__name__)

_ANSWER_S = 20.0


class Specs:
    """Everything is checked before anything is changed."""

    def __init__(self, books: Books, windows: Windows) -> None:
        self._books = books
        self._windows = windows

    async def set(self, guest: Guest, pairs: Sequence[tuple[str, str]], disk: str | None) -> bool:
        """Keys left out keep their values. Returns whether a part waits for the next start."""
        self._books.check_manages("set a spec")
        self._books.check_open()
        keys = parse_keys(pairs, (*KEYS, "trust_group", "cache_disks"))
        group, disks = keys.pop("trust_group", None), keys.pop("cache_disks", None)
        with at_work_on(guest):
            definition, live = await self._read(guest)
            old = domain_xml.parse(definition).spec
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
                    await self._swap_disk_mb(guest, definition, disk),
                    "attach one, or name the disk that holds its swap with --swap-disk",
                )
            return await self._write(guest, spec, definition, live)

    async def unset(self, guest: Guest) -> bool:
        self._books.check_manages("give a guest its RAM back")
        return await self.replace(guest, None)

    async def replace(self, guest: Guest, spec: Spec | None, checked: bool = True) -> bool:
        """If it is not `checked`, the caller knows that the budget has room."""
        with at_work_on(guest):
            return await self._write(guest, spec, *await self._read(guest), checked)

    async def _read(self, guest: Guest) -> tuple[str, str | None]:
        """The definition, and the live XML if the domain runs."""
        try:
            async with asyncio.timeout(_ANSWER_S):
                state = (await guest.ask(guest.handle.presence)).state
                definition = await guest.ask(guest.handle.definition)
                live = await guest.ask(guest.handle.xml) if state.active else None
        except TimeoutError:
            raise UnavailableError(
                f"libvirt did not answer for {guest.name!r} in {_ANSWER_S:.0f} s: "
                "see whether its QEMU hangs"
            ) from None
        if definition is None:
            raise InvalidError(f"{guest.name!r} is transient: keep it with 'virsh define' first")
        if state is State.SAVED:
            raise InvalidError(
                f"{guest.name!r} has a saved image with its old devices: start it first"
            )
        return definition, live

    async def _swap_disk_mb(self, guest: Guest, definition: str, named: str | None) -> int:
        disks = domain_xml.disks(definition)
        if named and named not in disks:
            raise InvalidError(f"{guest.name!r} has no disk {named!r}: {suggest(named, disks)}")
        targets = [named] if named else [target for target, swap in disks.items() if swap]
        return max([await guest.ask(guest.handle.disk_mb, t) for t in targets], default=0)

    async def _write(
        self, guest: Guest, spec: Spec | None, before: str, live: str | None, checked: bool = True
    ) -> bool:
        after = domain_xml.with_spec(before, spec)
        defined = domain_xml.parse(after)
        if live and spec:
            domain_xml.check(live, spec)
        now = replace(domain_xml.parse(live), spec=spec, problem=None) if live else defined

        await self._books.complete.wait()
        async with self._books.admissions:
            if spec and checked:
                self._books.check(guest, Promise(max(now.ram_mb, defined.ram_mb), spec.min_mb))
            elif live and guest.spec and checked:
                self._books.check(guest, Promise(now.ram_mb, None))
            await guest.ask(guest.handle.define, after)
            try:
                # A running QEMU keeps its window; the watcher changes it once that is gone.
                if not (live and now.window_mb):
                    await self._windows.provide(guest, defined)
                if live:
                    await guest.ask(guest.handle.set_live_spec, spec)
            except Exception:
                await guest.ask(guest.handle.define, before)
                raise
            guest.domain, guest.refusal = now, None
            if spec or guest.in_ledger:
                await guest.change(guest.account.describe, guest.name, guest.terms)
        LOG.info("%r now has %s", guest.name, spec or "no spec")
        keys = spec.to_keys() if spec else {}
        self._books.events.add(guest, "spec", "has a new spec" if spec else "has no spec", **keys)
        return _device_sizes(defined) != _device_sizes(now)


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


def _device_sizes(domain: domain_xml.Domain) -> tuple[int, int]:
    return domain.window_mb, domain.burst.size_mb if domain.burst else 0
