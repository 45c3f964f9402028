# SPDX-License-Identifier: Apache-2.0
"""A trust group's region and a guest's networks, as a domain's XML has them.

The region is only ever plugged into a running domain, so no definition has it.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lxml import etree
from lxml.builder import E

from memlego_plugin.host.doorbell import VECTORS
from memlego_plugin.host.elements import child, remove

_NAME = re.compile(r"memlego\.([0-9a-f]{16})\.([0-9]{1,4})m")
_MAC = re.compile(r"[0-9a-f]{2}(:[0-9a-f]{2}){5}")


@dataclass(frozen=True)
class Device:
    """Its name says all this, which is so known without the doorbell server."""

    region: str
    size_mb: int

    def xml(self, server: Path) -> str:
        shmem = E.shmem(
            E.model(type="ivshmem-doorbell"),
            E.server(path=str(server)),
            E.msi(vectors=str(VECTORS), ioeventfd="on"),
            E.alias(name=self.alias),
            name=f"memlego.{self.region}.{self.size_mb}m",
        )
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


def provide_slot(root: etree._Element) -> None:
    """ivshmem is plain PCI, of which a q35 machine can hot-plug none without a bridge."""
    is_q35 = any("q35" in each.get("machine", "") for each in root.iterfind("os/type"))
    if is_q35 and root.find("devices/controller[@model='pcie-to-pci-bridge']") is None:
        child(root, "devices").append(E.controller(type="pci", model="pcie-to-pci-bridge"))


def networks(root: etree._Element, named: Mapping[str, str] | None) -> dict[str, str]:
    """For each NIC that is up, by its MAC address, a text that is the same on the same network.

    Under nova one bridge carries every network, so they are `named` instead.
    """
    found = {}
    for nic in root.iterfind("devices/interface"):
        mac = _attribute(nic, "mac", "address").lower()
        network = _source(nic) if named is None else named.get(mac)
        if network and _MAC.fullmatch(mac) and _attribute(nic, "link", "state") != "down":
            found[mac] = network
    return found


def _source(nic: etree._Element) -> str | None:
    # An isolated port hears no other guest, and only a switch's controller knows who hears whom.
    if nic.find("port[@isolated='yes']") is not None or nic.find("virtualport") is not None:
        return None
    place = _attribute(nic, "source", "bridge") or _attribute(nic, "source", "network")
    tags = sorted(tag.get("id", "") for tag in nic.iterfind("vlan/tag"))
    return " ".join([place, *tags]) if place else None


def _attribute(parent: etree._Element, tag: str, name: str) -> str:
    element = parent.find(tag)
    return "" if element is None else element.get(name, "")
