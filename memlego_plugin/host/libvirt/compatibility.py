# SPDX-License-Identifier: Apache-2.0
"""What a domain must not have if it is to be given a spec.

`check_movable` applies whenever a spec is read, and a domain that fails it does not start.
`check_new_spec` applies only when one is set, as a guest that was admitted must go on starting.
"""

import platform
import re
from collections.abc import Iterator
from itertools import pairwise

from lxml import etree

from memlego_plugin.errors import InvalidError
from memlego_plugin.host.libvirt import burst_xml
from memlego_plugin.host.libvirt.elements import QEMU_NAMESPACE, size_kb, size_mb
from memlego_plugin.spec import Spec

_PINS_MEMORY = {
    "memoryBacking/hugepages": "huge pages",
    "memoryBacking/locked": "locked memory",
    "launchSecurity": "encrypted memory",
    "devices/hostdev[@type='pci']": "PCI passthrough",
    "devices/hostdev[@type='mdev']": "a mediated device",
    "devices/interface[@type='hostdev']": "PCI passthrough",
    "devices/interface[@type='vdpa']": "a vDPA port",
}
# With any of these, QEMU ignores the balloon. They can be anywhere in a disk's backing chain.
_PINNING_DISKS = {"nvme": "an NVMe disk of the host", "vhostvdpa": "a vDPA disk"}
# libvirt counts these in <memory>, and QEMU leaves them out of the balloon's figure.
_BEYOND_THE_BALLOON = {
    "virtio-mem": "a virtio-mem device of its own",
    "nvdimm": "an NVDIMM",
    "virtio-pmem": "a virtio-pmem device",
    "sgx-epc": "SGX enclave memory",
}
_PINNED = "so a balloon would free nothing"
_UNSEEN = "so its RAM is not what libvirt says"
_DRIVER = r"(^|\bdriver\W+)"  # as KEY=VALUE or as JSON
# Patterns of a QEMU option and of its value, and what comes of them.
_ARGUMENTS = (
    ("device", rf"{_DRIVER}(vfio-|vhost-vdpa)", _PINNED),
    ("netdev|nic|net", r"(^|\btype\W+)vhost-vdpa", _PINNED),
    (
        "drive|blockdev|hd[a-d]",
        rf"\bnvme://|{_DRIVER}(nvme|virtio-blk-(vfio-pci|vhost-vdpa))(?![\w.-])",
        _PINNED,
    ),
    ("overcommit|realtime", r"(^|,)(mem-lock|mlock)(?!=(off|no|false|n)\b)", _PINNED),
    ("object", r"(^|\bqom-type\W+)(sev|sev-snp|tdx|s390-pv)-guest|\bhugetlb\W+(on|true)", _PINNED),
    ("device", rf"{_DRIVER}(pc-dimm|nvdimm|virtio-p?mem)", _UNSEEN),
    ("m|mem-path", "", _UNSEEN),
    ("machine|M|numa", r"\b(memory-backend|memdev)=", _UNSEEN),
)
_PAGE_KB = 4
_MACHINES_WITHOUT_PCI = ("isapc", "microvm")


def check_movable(root: etree._Element) -> None:
    for path, what in _PINS_MEMORY.items():
        if root.find(path) is not None:
            raise _refusal(f"{what}, {_PINNED}")


def check_new_spec(root: etree._Element, spec: Spec) -> None:
    for obstacle in _obstacles(root):
        raise _refusal(obstacle)
    _check_backing(root)
    _check_machine(root, spec)
    room_mb = burst_xml.room_mb(root)
    if room_mb is not None and spec.burst_mb > room_mb:
        limit_mb = size_mb(root.find("memtune/hard_limit"))
        raise InvalidError(
            f"burst_mb={spec.burst_mb} would take the guest past its <hard_limit> of {limit_mb} "
            f"MiB, where the host kills it: use {room_mb} or less, or raise the limit to "
            f"{burst_xml.least_limit_mb(root, spec.burst_mb)} MiB"
        )


def _obstacles(root: etree._Element) -> Iterator[str]:
    for disk in root.iterfind("devices/disk"):
        for layer in disk.iter("disk", "backingStore", "mirror", "dataStore"):
            if what := _PINNING_DISKS.get(layer.get("type", "")):
                yield f"{what}, {_PINNED}"
    for device in burst_xml.others(root):
        if what := _BEYOND_THE_BALLOON.get(device.get("model", "")):
            yield f"{what}, which a balloon neither counts nor frees"
        if size_kb(device.find("source/pagesize")) > _PAGE_KB:
            yield "a DIMM of huge pages, of which a balloon would free nothing"
    if root.find("memoryBacking/source[@type='memfd']") is not None and _has(root, "private"):
        yield "private access to memfd memory, so the host would hold each page twice"
    arguments = root.iterfind(f"{{{QEMU_NAMESPACE}}}commandline/{{{QEMU_NAMESPACE}}}arg")
    for option, value in pairwise(each.get("value", "") for each in arguments):
        for options, values, outcome in _ARGUMENTS:
            if re.fullmatch(f"--?({options})", option) and re.search(values, value):
                yield f"{f'{option} {value}'[:80]!r} in <qemu:commandline>, {outcome}"


def _check_backing(root: etree._Element) -> None:
    """QEMU punches ballooned pages out of a memfd, and the host counts the rest as QEMU's. Out of
    a file on disk they leave the page cache only as whole folios, and nothing counts the rest."""
    source = root.find("memoryBacking/source")
    kind = None if source is None else source.get("type")
    if kind == "file" or (kind != "memfd" and _has(root, "shared")):
        raise InvalidError(
            "the domain keeps its RAM in a file, of which a balloon would free little: "
            "put <source type='memfd'/> in its <memoryBacking>, or leave the domain unmanaged"
        )


def _has(root: etree._Element, access: str) -> bool:
    paths = ("memoryBacking/access[@mode", "cpu/numa/cell[@memAccess", "devices/memory[@access")
    return any(root.find(f"{path}='{access}']") is not None for path in paths)


def _check_machine(root: etree._Element, spec: Spec) -> None:
    """The guest's side is for x86-64, and finds its devices on PCI."""
    element = root.find("os/type")
    kind = {} if element is None else dict(element.items())
    arch, machine = kind.get("arch", platform.machine()), kind.get("machine")
    if arch == "x86_64" and machine not in _MACHINES_WITHOUT_PCI:
        return
    for key in ("swap_mb", "cache_mb", "burst_mb", "pipe"):
        if getattr(spec, key):
            raise InvalidError(
                f"{key}={spec.to_keys()[key]} needs an x86_64 machine with PCI, and the domain is "
                f"{machine if arch == 'x86_64' else arch}: "
                f"use {key}={'false' if key == 'pipe' else 0}"
            )


def _refusal(what: str) -> InvalidError:
    return InvalidError(f"the domain has {what}: remove that, or leave the domain unmanaged")
