# SPDX-License-Identifier: Apache-2.0
"""A trust group's region and a guest's networks, as a domain's XML has them.

The region is only ever plugged into a running domain, so no definition has it.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lxml import etree
from lxml.builder import E, ElementMaker

from memlego_plugin.host.libvirt.elements import QEMU_NAMESPACE, attribute, child, remove
from memlego_plugin.spec.group import VECTORS

_NAME = re.compile(r"memlego\.([0-9a-f]{16})\.([0-9]{1,4})m")
_BRIDGE_ALIAS = "ua-memlego-bridge"
_BRIDGE = f"devices/controller/alias[@name='{_BRIDGE_ALIAS}']/.."
_LAST_SLOT = 0x1F
# The largest region, and as much again to align it.
_RESERVE_MB = 2048
# An AMD guest may not use the 12 GiB below 1 TiB. SeaBIOS 1.16.3 puts its 64-bit PCI window there,
# and then moves it down only by the window's own size.
_LEAST_RESERVE_MB = 12 << 10
_MAC = re.compile(r"[0-9a-f]{2}(:[0-9a-f]{2}){5}")


@dataclass(frozen=True)
class Device:
    """Its name says all this, which is so known without the doorbell server."""

    region: str
    size_mb: int

    def xml(self, server: Path, bus: int | None) -> str:
        shmem = E.shmem(
            E.model(type="ivshmem-doorbell"),
            E.server(path=str(server)),
            E.msi(vectors=str(VECTORS), ioeventfd="on"),
            E.alias(name=self.alias),
            name=f"memlego.{self.region}.{self.size_mb}m",
        )
        if bus is not None:
            shmem.append(_address(bus, _LAST_SLOT))
        return etree.tostring(shmem, encoding="unicode")

    @property
    def alias(self) -> str:
        return f"ua-memlego-{self.region}"


def read(root: etree._Element) -> Device | None:
    for shmem in root.iterfind("devices/shmem"):
        if found := _NAME.fullmatch(shmem.get("name", "")):
            return Device(found[1], int(found[2]))
    return None


def strip(root: etree._Element) -> None:
    for shmem in root.findall("devices/shmem"):
        if _NAME.fullmatch(shmem.get("name", "")):
            remove(shmem)


def bus(root: etree._Element) -> int | None:
    """Where the region must be plugged, if libvirt cannot be left to choose."""
    bridge = root.find(f"{_BRIDGE}[@index]")
    return None if bridge is None else int(bridge.get("index", ""))


def provide_bus(root: etree._Element, window_mb: int) -> None:
    """A q35 machine hot-plugs only behind bridges, for each of which firmware keeps just 2 MiB
    of addresses. libvirt may put the window behind this one too."""
    if not any("q35" in each.get("machine", "") for each in root.iterfind("os/type")):
        return
    if root.find(_BRIDGE) is None:
        addresses = root.iterfind("devices/*/address[@type='pci']")
        used = {int(a.get("slot", "0"), 0) for a in addresses if not int(a.get("bus", "0"), 0)}
        slot = max(set(range(_LAST_SLOT)) - used, default=0)
        parts = E.alias(name=_BRIDGE_ALIAS), _address(0, slot)
        child(root, "devices").append(E.controller(*parts, type="pci", model="pci-bridge"))
    qemu = ElementMaker(namespace=QEMU_NAMESPACE, nsmap={"qemu": QEMU_NAMESPACE})
    size = str(max(_RESERVE_MB + window_mb, _LEAST_RESERVE_MB) << 20)
    reserve = qemu.property(name="pref64-reserve", type="unsigned", value=size)
    if (overrides := root.find(f"{{{QEMU_NAMESPACE}}}override")) is None:
        root.append(overrides := qemu.override())
    overrides.append(qemu.device(qemu.frontend(reserve), alias=_BRIDGE_ALIAS))


def drop_reserve(root: etree._Element) -> None:
    """The bridge goes with the other unused controllers, as devices may be behind it."""
    for overrides in root.findall(f"{{{QEMU_NAMESPACE}}}override"):
        remove(overrides.find(f"*[@alias='{_BRIDGE_ALIAS}']"))
        if not len(overrides):
            remove(overrides)


def _address(bus: int, slot: int) -> etree._Element:
    return E.address(type="pci", bus=hex(bus), slot=hex(slot))


def networks(root: etree._Element, named: Mapping[str, str] | None) -> dict[str, str]:
    """For each NIC that is up, by its MAC address, a text that is the same on the same network.

    Under nova one bridge carries every network, so they are `named` instead.
    """
    found = {}
    for nic in root.iterfind("devices/interface"):
        mac = attribute(nic, "mac", "address").lower()
        network = _source(nic) if named is None else named.get(mac)
        if network and _MAC.fullmatch(mac) and attribute(nic, "link", "state") != "down":
            found[mac] = network
    return found


def _source(nic: etree._Element) -> str | None:
    # An isolated port hears no other guest, and only a switch's controller knows who hears whom.
    if nic.find("port[@isolated='yes']") is not None or nic.find("virtualport") is not None:
        return None
    place = attribute(nic, "source", "bridge") or attribute(nic, "source", "network")
    tags = sorted(tag.get("id", "") for tag in nic.iterfind("vlan/tag"))
    return " ".join([place, *tags]) if place else None
