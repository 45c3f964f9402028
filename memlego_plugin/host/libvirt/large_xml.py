# SPDX-License-Identifier: Apache-2.0
"""QEMU options that a large window, or burst in a large guest, needs and libvirt has no tag for."""

import re
from collections.abc import Iterator

from lxml import etree

from memlego_plugin.host.libvirt import burst_xml
from memlego_plugin.host.libvirt.elements import QEMU_NAMESPACE, remove
from memlego_plugin.spec import Spec
from memlego_plugin.spec.model import BURST_UNIT_MB

_COMMAND_LINE = f"{{{QEMU_NAMESPACE}}}commandline"
_ARG = f"{{{QEMU_NAMESPACE}}}arg"
_APERTURE = "opt/ovmf/X-PciMmio64Mb"
_DEFAULT_APERTURE_MB = 32 << 10
# For the window, a q35's reserve for the region, other devices, and aligning each.
_WINDOWS_IN_APERTURE = 4
_LOW_RAM = "max-ram-below-4g"
# Linux makes its memory blocks as large as divides the end of RAM, once that is at 64 GiB. With
# this much RAM below 4 GiB the end is an odd number of burst's blocks, and they stay that size.
_LOW_RAM_MB = 2048 - BURST_UNIT_MB
_LARGE_RAM_MB = 60 << 10
# In spellings that an operator's own options are unlikely to have.
_OURS = re.compile(rf"string=[0-9]+,name={_APERTURE}|{_LOW_RAM}={_LOW_RAM_MB << 10}k")


def read(root: etree._Element) -> list[str]:
    return [arg.get("value", "") for arg in _ours(root)]


def write(root: etree._Element, spec: Spec | None) -> None:
    """An option that the domain sets by itself is left as it is."""
    for arg in _ours(root):
        remove(arg.getprevious())
        remove(arg)
    theirs = " ".join(arg.get("value", "") for arg in root.iter(_ARG))
    words = [w for key, *pair in _needed(root, spec) if key not in theirs for w in pair]
    line = root.find(_COMMAND_LINE)
    if words and line is None:
        line = etree.SubElement(root, _COMMAND_LINE, nsmap={"qemu": QEMU_NAMESPACE})
    if line is not None:
        line.extend(etree.Element(_ARG, value=word) for word in words)
        remove(None if len(line) else line)


def _ours(root: etree._Element) -> list[etree._Element]:
    return [arg for arg in root.iter(_ARG) if _OURS.fullmatch(arg.get("value", ""))]


def _needed(root: etree._Element, spec: Spec | None) -> Iterator[tuple[str, str, str]]:
    """What each sets, its option, and its value."""
    if not spec:
        return
    aperture_mb, ram_mb = spec.window_mb * _WINDOWS_IN_APERTURE, burst_xml.ram_kb(root) >> 10
    is_uefi = root.find("os[@firmware='efi']") is not None or root.find("os/loader") is not None
    if is_uefi and aperture_mb > _DEFAULT_APERTURE_MB:
        yield _APERTURE, "-fw_cfg", f"string={aperture_mb},name={_APERTURE}"
    if spec.burst_mb and ram_mb >= _LARGE_RAM_MB and not ram_mb % (2 * BURST_UNIT_MB):
        yield _LOW_RAM, "-machine", f"{_LOW_RAM}={_LOW_RAM_MB << 10}k"
