# SPDX-License-Identifier: Apache-2.0
"""A domain's disks: what they are called, which is for swap, and which may be cached."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from lxml import etree

from memlego_plugin.host.libvirt import disk_address, disk_source
from memlego_plugin.host.libvirt.elements import remove

SERIAL_BYTES = 20
_OURS = "memlego-"
_VOLUME = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_EPHEMERAL = re.compile(r"disk\.(eph[0-9]+|local)$")
# On rbd and LVM, the instance's UUID and an underscore come first.
_NOVA_SWAP = re.compile(r"(^|_)disk\.swap$")
_SWAP = re.compile(r"(?<![^\W\d_])swap(disk|file|space)?(?![^\W\d_])")


@dataclass(frozen=True)
class Disk:
    target: str
    serial: str
    """As much of it as virtio shows."""
    is_known_by_serial: bool
    """It has one, and no other disk shows the same."""
    address: str
    """Empty if it is not known."""
    names: frozenset[str]
    """Those that mean this disk alone."""
    kinds: frozenset[str]
    reads: frozenset[str]
    writes: frozenset[str]
    refusal: str | None
    """Why it is never cached."""
    doubt: str | None
    """Why it is not known to have one writer."""

    @property
    def label(self) -> str:
        """What a tenant's choice is saved under. Unlike an address, it outlasts a hard reboot."""
        return self.serial or _OURS + self.target

    def is_among(self, chosen: Collection[str]) -> bool:
        return not (self.names | self.kinds).isdisjoint(chosen)

    def obstacle(self, chosen: Collection[str], writers: Mapping[str, str]) -> str | None:
        """Why it may not be cached. `writers` names another domain for each source that has one.

        To name a disk itself is to say that it has one writer, unless the XML shows otherwise.
        """
        if self.refusal or not self.doubt:
            return self.refusal
        if others := sorted(writers[key] for key in self.reads if key in writers):
            return f"domain {others[0]!r} can write to it too"
        if self.names.isdisjoint(chosen):
            return (
                f"{self.doubt}: if only this guest writes to it, add {self.target} to --cache-disks"
            )
        return None


def read(root: etree._Element) -> tuple[Disk, ...]:
    """Every disk, with what stands against caching it."""
    disks = _disks(root)
    serials = [_serial(disk) for disk in root.iterfind("devices/disk")]
    writers: dict[str, list[etree._Element]] = {}
    for disk in disks:
        for key in disk_source.writes(disk) | _identifiers(disk):
            writers.setdefault(key, []).append(disk)

    def describe(disk: etree._Element) -> Disk:
        serial, reads = _serial(disk), disk_source.reads(disk)
        address, is_known = disk_address.read(root, disk), serials.count(serial) == 1 and serial
        others = (each for key in reads | _identifiers(disk) for each in writers.get(key, ()))
        twins = sorted({_target(other) for other in others if other is not disk})
        return Disk(
            target=_target(disk),
            serial=serial,
            is_known_by_serial=bool(is_known),
            address=address,
            names=frozenset(filter(None, (_target(disk), _volume_id(disk)))),
            kinds=frozenset(_kinds(disk)),
            reads=reads,
            writes=disk_source.writes(disk),
            refusal=_refusal(disk, twins, can_be_found=bool(address or is_known)),
            doubt=disk_source.doubt(root, disk),
        )

    return tuple(map(describe, disks))


def is_for_swap(disk: etree._Element) -> bool:
    """Whether 'swap' is a word of its serial or its source's name, and it could be that."""
    root, name = disk.getroottree().getroot(), disk_source.base_name(disk).lower()
    if disk_source.is_under_nova(root):
        return bool(_NOVA_SWAP.search(name))
    # Tools name a domain's images after it, and a domain may be called swap-shop.
    name = re.sub(rf"^{re.escape(root.findtext('name', '').lower())}(?![^\W_])", "", name)
    if not (_SWAP.search(name) or _SWAP.search(disk.findtext("serial", "").lower())):
        return False
    return disk.find("readonly") is None and disk is not _boot_disk(root)


def remove_old_serials(root: etree._Element) -> None:
    """Earlier releases gave these to disks that had none. A guest may rely on them by now."""
    for disk in _disks(root):
        if disk.findtext("serial") == _OURS + _target(disk):
            remove(disk.find("serial"))


def _disks(root: etree._Element) -> list[etree._Element]:
    return [d for d in root.iterfind("devices/disk") if d.get("device", "disk") in ("disk", "lun")]


def _boot_disk(root: etree._Element) -> etree._Element | None:
    """The first in the boot order, or else in the XML."""
    disks = _disks(root)
    orders = {d: boot.get("order", "").zfill(10) for d in disks for boot in d.iterfind("boot")}
    return min(orders, key=orders.__getitem__) if orders else next(iter(disks), None)


def _refusal(disk: etree._Element, twins: list[str], can_be_found: bool) -> str | None:
    if disk.find("shareable") is not None:
        return "it is shareable, so another guest may write to it"
    if twins:
        return f"the guest can also reach it as {twins[0]}, by its source, serial or WWN"
    if disk.get("device") == "lun":
        return "it is a LUN that is passed through"
    if not any(target.get("bus") in ("virtio", "scsi") for target in disk.iterfind("target")):
        return "it is neither a virtio nor a SCSI disk"
    if not can_be_found:
        return "the guest cannot find it by its address: give it a <serial> of its own"
    return None


def _identifiers(disk: etree._Element) -> set[str]:
    """Disks that share one are paths to the same data, as multipath takes them."""
    serial, wwn = disk.findtext("serial", ""), disk.findtext("wwn", "").lower().removeprefix("0x")
    return {f"{kind}:{value}" for kind, value in (("serial", serial), ("wwn", wwn)) if value}


def _kinds(disk: etree._Element) -> Iterator[str]:
    if not is_for_swap(disk):
        yield "all"
    if _volume_id(disk):
        yield "volumes"
    if _EPHEMERAL.search(disk_source.base_name(disk)):
        yield "ephemeral"


def _volume_id(disk: etree._Element) -> str | None:
    serial = disk.findtext("serial", "").lower()
    return serial if _VOLUME.fullmatch(serial) else None


def _serial(disk: etree._Element) -> str:
    return disk.findtext("serial", "")[:SERIAL_BYTES]


def _target(disk: etree._Element) -> str:
    return next((target.get("dev", "") for target in disk.iterfind("target")), "")
