# SPDX-License-Identifier: Apache-2.0
"""The virtio-mem device in a domain's XML, and what libvirt needs around it."""

from dataclasses import dataclass, field

from lxml import etree

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.errors import InvalidError
from memlego_plugin.host.libvirt.elements import child, remove, set_size_kb, size_kb, size_mb
from memlego_plugin.spec.model import BURST_UNIT_MB

_ALIAS = "ua-memlego-burst"
# This name says that the guest's NUMA node came with the device, and goes with it.
_ALIAS_WITH_NODE = f"{_ALIAS}-node"
# What QEMU itself takes of a hard limit.
_OVERHEAD_MB = 64


@dataclass(frozen=True)
class Device:
    size_mb: int
    """As much of it as the domain's hard limit leaves room for."""
    requested_mb: int
    plugged_mb: int
    """QEMU tells libvirt of a change up to a second late."""
    xml: str = field(compare=False, repr=False)

    def requesting(self, wanted_mb: int) -> str:
        """As virDomainUpdateDeviceFlags takes it."""
        device = etree.fromstring(self.xml)
        set_size_kb(child(device, "target"), "requested", wanted_mb << 10)
        return etree.tostring(device, encoding="unicode")


def read(root: etree._Element) -> Device | None:
    device = _find(root)
    if device is None:
        return None
    sizes = (size_mb(device.find(f"target/{tag}")) for tag in ("size", "requested", "current"))
    size, requested, plugged = sizes
    if (most_mb := room_mb(root)) is not None:
        size = min(size, most_mb)
    return Device(size, requested, plugged, etree.tostring(device, encoding="unicode"))


def ram_kb(root: etree._Element) -> int:
    """The guest's own RAM. libvirt counts the whole device in with it."""
    device = _find(root)
    burst_kb = 0 if device is None else size_kb(device.find("target/size"))
    return size_kb(root.find("memory")) - burst_kb


def others(root: etree._Element) -> list[etree._Element]:
    """The domain's own memory devices."""
    ours = _find(root)
    return [device for device in root.iterfind("devices/memory") if device is not ours]


def least_limit_mb(root: etree._Element, burst_mb: int) -> int:
    return -(-ram_kb(root) // 1024) + burst_mb + _OVERHEAD_MB


def room_mb(root: etree._Element) -> int | None:
    """The most burst that fits under the domain's hard limit, if it has one."""
    if (limit := root.find("memtune/hard_limit")) is None:
        return None
    return max(0, size_mb(limit) - least_limit_mb(root, 0)) // BURST_UNIT_MB * BURST_UNIT_MB


def check(root: etree._Element, burst_mb: int) -> None:
    ours = _find(root) is not None
    if burst_mb and (others(root) or (not ours and root.find("maxMemory") is not None)):
        raise InvalidError(
            f"burst_mb={burst_mb} needs the domain's memory hot-plug to itself: "
            "remove its <maxMemory> and memory devices, or leave burst_mb out"
        )


def write(root: etree._Element, burst_mb: int) -> None:
    """Give the domain a device of that size, or none."""
    device, own_kb = _find(root), ram_kb(root)
    if device is None and not burst_mb:
        return
    current_kb = min(size_kb(root.find("currentMemory")) or own_kb, own_kb)
    set_size_kb(root, "memory", own_kb + (burst_mb << 10))
    set_size_kb(root, "currentMemory", current_kb)
    if burst_mb:
        set_size_kb(root, "maxMemory", own_kb + (burst_mb << 10)).set("slots", "1")
        target = child(_add(root, own_kb) if device is None else device, "target")
        set_size_kb(target, "size", burst_mb << 10)
        set_size_kb(target, "requested", 0)
    elif device is not None:
        remove(device)
        if root.find("devices/memory") is None:
            remove(root.find("maxMemory"))
            if child(device, "alias").get("name") == _ALIAS_WITH_NODE:
                _remove_node(root)


def _remove_node(root: etree._Element) -> None:
    """Unless its owner has built on it since."""
    if len(root.findall("cpu/numa/*")) > 1 or root.find("numatune/memnode") is not None:
        return
    remove(root.find("cpu/numa"))
    if (cpu := root.find("cpu")) is not None and not len(cpu) and not cpu.attrib:
        remove(cpu)


def _find(root: etree._Element) -> etree._Element | None:
    for alias in root.iterfind("devices/memory[@model='virtio-mem']/alias"):
        if alias.get("name") in (_ALIAS, _ALIAS_WITH_NODE):
            return alias.getparent()
    return None


def _add(root: etree._Element, own_kb: int) -> etree._Element:
    has_node = root.find("cpu/numa/cell") is not None
    if not has_node:
        cpus = f"0-{int(root.findtext('vcpu', '1')) - 1}"
        numa = child(child(root, "cpu"), "numa")
        etree.SubElement(numa, "cell", id="0", cpus=cpus, memory=str(own_kb), unit="KiB")
    device = etree.SubElement(child(root, "devices"), "memory", model="virtio-mem")
    target = child(device, "target")
    child(target, "node").text = "0"
    set_size_kb(target, "block", CHUNK_MB << 10)
    etree.SubElement(device, "alias", name=_ALIAS if has_node else _ALIAS_WITH_NODE)
    return device
