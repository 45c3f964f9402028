# SPDX-License-Identifier: Apache-2.0
"""Which of a domain's disks may be cached. The guest knows each by its serial."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import PurePath

from lxml import etree

from memlego_plugin.host.elements import remove
from memlego_plugin.host.protocol import MAX_DISKS, SERIAL_BYTES

_OURS = "memlego-"
_VOLUME = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_EPHEMERAL = re.compile(r"disk\.(eph[0-9]+|local)$")


@dataclass(frozen=True)
class Disk:
    serial: str
    """As much of it as virtio shows."""
    names: frozenset[str]
    """All that a tenant may call it."""

    def is_among(self, names: Collection[str]) -> bool:
        return not self.names.isdisjoint(names)


def cacheable(root: etree._Element) -> tuple[Disk, ...]:
    """Another guest may write to a shared one, so none that could be taken for that is listed."""
    shared = {_serial(disk) for disk in root.iterfind("devices/disk/shareable/..")}
    found = (
        Disk(_serial(disk), frozenset(_names(disk)))
        for disk in _candidates(root)
        if _serial(disk) and _serial(disk) not in shared
    )
    return tuple(found)[:MAX_DISKS]


def is_for_swap(disk: etree._Element) -> bool:
    return any("swap" in name.lower() for name in (disk.findtext("serial", ""), *_files(disk)))


def write_serials(root: etree._Element, wanted: bool) -> None:
    """For the disks that have none, such as nova's local ones."""
    for disk in _candidates(root):
        ours, serial = _OURS + _target(disk), disk.find("serial")
        if wanted and serial is None:
            etree.SubElement(disk, "serial").text = ours
        elif not wanted and serial is not None and serial.text == ours:
            remove(serial)


def _candidates(root: etree._Element) -> Iterator[etree._Element]:
    for disk in root.iterfind("devices/disk[@device='disk']"):
        if any(target.get("bus") in ("virtio", "scsi") for target in disk.iterfind("target")):
            yield disk


def _names(disk: etree._Element) -> Iterator[str]:
    serial = disk.findtext("serial", "").lower()
    yield from (_target(disk), serial)
    if not is_for_swap(disk):
        yield "all"
    if _VOLUME.fullmatch(serial):
        yield "volumes"
    if any(map(_EPHEMERAL.search, _files(disk))):
        yield "ephemeral"


def _serial(disk: etree._Element) -> str:
    return disk.findtext("serial", "")[:SERIAL_BYTES]


def _target(disk: etree._Element) -> str:
    return next((target.get("dev", "") for target in disk.iterfind("target")), "")


def _files(disk: etree._Element) -> list[str]:
    return [PurePath(value).name for source in disk.iterfind("source") for value in source.values()]
