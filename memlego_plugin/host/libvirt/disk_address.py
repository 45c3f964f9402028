# SPDX-License-Identifier: Apache-2.0
"""Where a guest finds a disk of a running domain. The twin of daemon/cache/disk_address.c.

An address is a root bus, each PCI slot and function from there down, and for SCSI the channel,
target and LUN: `00/02.1/00.0` or `00/05.0/0:0:1`. It has no other bus numbers, because libvirt's
are only the indexes of controllers, and the guest picks its own.
"""

from lxml import etree

# Linux numbers the disks of these controllers as QEMU does. RAID and SAS drivers may not.
ADDRESS_BYTES = 48
_SCSI_MODELS = ("virtio-scsi", "virtio-transitional", "virtio-non-transitional", "vmpvscsi")
# Expanders are root buses. QEMU puts a bridge of its own under the conventional one.
_EXPANDERS = {"pci-expander-bus": "/00.0", "pcie-expander-bus": ""}


def read(root: etree._Element, disk: etree._Element) -> str:
    """Empty if the XML does not tell."""
    try:
        address = _pci(root, disk) if _is_on(disk, "virtio") else _scsi(root, disk)
    except (LookupError, ValueError):
        return ""
    return address if len(address) < ADDRESS_BYTES else ""


def _is_on(disk: etree._Element, bus: str) -> bool:
    return disk.find(f"target[@bus='{bus}']") is not None


def _scsi(root: etree._Element, disk: etree._Element) -> str:
    if not _is_on(disk, "scsi"):
        return ""
    index, channel, target, unit = _numbers(disk, "drive", "controller", "bus", "target", "unit")
    controller = _controller(root, "scsi", index)
    if controller.get("model") == "lsilogic":
        target, unit = unit, 0
    elif controller.get("model") not in _SCSI_MODELS:
        return ""
    return f"{_pci(root, controller)}/{channel}:{target}:{unit}"


def _pci(root: etree._Element, device: etree._Element) -> str:
    path = ""
    while len(path) < ADDRESS_BYTES:
        bus, slot, function = _numbers(device, "pci", "bus", "slot", "function")
        path = f"/{slot:02x}.{function:x}{path}"
        if not bus:
            return f"00{path}"
        device = _controller(root, "pci", bus)
        if (bridge := _EXPANDERS.get(device.get("model", ""))) is not None:
            return f"{int(device.findall('target')[0].get('busNr', '')):02x}{bridge}{path}"
    return path


def _controller(root: etree._Element, kind: str, index: int) -> etree._Element:
    return root.findall(f"devices/controller[@type='{kind}'][@index='{index}']")[0]


def _numbers(device: etree._Element, kind: str, *names: str) -> list[int]:
    address = device.findall(f"address[@type='{kind}']")[0]
    return [int(address.get(name, ""), 0) for name in names]
