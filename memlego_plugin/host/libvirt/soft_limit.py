# SPDX-License-Identifier: Apache-2.0
"""A running domain's soft limit, and the mark in its metadata that says that it is ours.

Both are in the live XML alone. So they follow a save or a migration, and end with the guest's run.
"""

from dataclasses import dataclass

import libvirt
from lxml import etree

from memlego_plugin.errors import InvalidError
from memlego_plugin.host.libvirt.elements import size_mb

NAMESPACE = "urn:memlego:confinement"
VERSION = "1"

_KEY = libvirt.VIR_DOMAIN_MEMORY_SOFT_LIMIT
_LIVE = libvirt.VIR_DOMAIN_AFFECT_LIVE
_NEAR_MB = 16


@dataclass(frozen=True)
class Mark:
    share_mb: int
    usual_kb: int
    """The soft limit that it had before."""
    limit_mb: int = 0
    """The one that it has now, if any."""

    def allows(self, limit_mb: int) -> bool:
        """Whether `impose` would leave the limit about where it is."""
        return abs(self.limit_mb - min(limit_mb, self.usual_kb >> 10)) < _NEAR_MB


def read(root: etree._Element) -> Mark | None:
    element = root.find(f"metadata/{{{NAMESPACE}}}confined")
    if element is None:
        return None
    if element.get("version") != VERSION:
        raise InvalidError("it was confined by a later release of MemLego: install that one")
    share_mb, usual_kb = (int(element.attrib[key]) for key in ("share_mb", "usual_kb"))
    return Mark(share_mb, usual_kb, size_mb(root.find("memtune/soft_limit")))


def impose(domain: libvirt.virDomain, mark: Mark | None, share_mb: int, limit_mb: int) -> None:
    # This fails where libvirt has no memory cgroup, and before anything has changed.
    usual_kb = mark.usual_kb if mark else domain.memoryParameters(_LIVE)[_KEY]
    element = etree.Element(
        "confined", version=VERSION, share_mb=str(share_mb), usual_kb=str(usual_kb)
    )
    _set_mark(domain, etree.tostring(element, encoding="unicode"))
    domain.setMemoryParameters({_KEY: min(limit_mb << 10, usual_kb)}, _LIVE)


def lift(domain: libvirt.virDomain, mark: Mark) -> None:
    domain.setMemoryParameters({_KEY: mark.usual_kb}, _LIVE)
    _set_mark(domain, None)


def _set_mark(domain: libvirt.virDomain, xml: str | None) -> None:
    domain.setMetadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, xml, "confinement", NAMESPACE, _LIVE)
