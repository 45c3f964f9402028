# SPDX-License-Identifier: Apache-2.0
"""What a disk's XML says of where its data is, and of who else could write there."""

import posixpath
import re
from collections.abc import Iterator

from lxml import etree

from memlego_plugin.host.libvirt.elements import QEMU_NAMESPACE

_NOVA = "{http://openstack.org/xmlns/libvirt/nova/"
_QEMU = f"{{{QEMU_NAMESPACE}}}"
_CHANGES_LOCKS = re.compile("share-rw|locking")
_NAMED_BY = ("file", "dev", "name", "volume")
# Their names mean the same through any monitor, portal or server.
_CLUSTERED = ("rbd", "iscsi", "gluster")
# QEMU locks a block device's node, which other nodes and other hosts do not see, and libvirt
# gives each QEMU nodes of its own. The XML does not say what a pool's volume is.
_UNLOCKED = {"block": "a block device", "network": "network storage", "volume": "a pool's volume"}


def reads(disk: etree._Element) -> frozenset[str]:
    """A key for its source, and for each in its backing chain."""
    return frozenset(filter(None, map(_key, _sources(disk))))


def writes(disk: etree._Element) -> frozenset[str]:
    if disk.find("readonly") is not None:
        return frozenset()
    sources = *disk.iterfind("source"), *disk.iterfind("source/dataStore/source")
    return frozenset(filter(None, map(_key, sources)))


def is_under_nova(root: etree._Element) -> bool:
    return any(str(each.tag).startswith(_NOVA) for each in root.iterfind("metadata/{*}instance"))


def doubt(root: etree._Element, disk: etree._Element) -> str | None:
    """Why the disk is not known to have one writer. None if it is."""
    # Cinder attaches a volume once unless it is multi-attach, which nova marks as shareable.
    if is_under_nova(root):
        return None
    for source in _sources(disk):
        if (kind := _kind(source)) != "file":
            what = _UNLOCKED.get(kind, f"storage of type {kind!r}")
            return f"it is on {what}, where QEMU's lock does not keep other writers out"
    if disk.find("readonly") is not None:
        return "it is read-only here, so something else may write to it"
    options = (each for tag in ("arg", "property") for each in root.iter(_QEMU + tag))
    if any(_CHANGES_LOCKS.search(value) for option in options for value in option.values()):
        return "the domain's own QEMU options may turn off the lock on it"
    return None


def base_name(disk: etree._Element) -> str:
    """That of its file, logical volume or image."""
    names = (source.get(key) for source in disk.iterfind("source") for key in _NAMED_BY)
    directory, name = posixpath.split(next(filter(None, names), ""))
    if directory == "/dev/mapper":
        # GROUP-VOLUME, with each dash in either doubled.
        return re.split("(?<!-)-(?!-)", name)[-1].replace("--", "-")
    return name


def _sources(disk: etree._Element) -> Iterator[etree._Element]:
    for path in ("source", ".//backingStore/source", ".//dataStore/source"):
        yield from disk.iterfind(path)


def _kind(source: etree._Element) -> str:
    parent = source.getparent()
    return "" if parent is None else parent.get("type", "file")


def _key(source: etree._Element) -> str | None:
    if protocol := source.get("protocol"):
        name = source.get("name", "")
        if protocol == "iscsi" and "/" not in name:
            name += "/0"
        hosts = () if protocol in _CLUSTERED else source.iterfind("host")
        places = sorted(h.get("socket") or f"{h.get('name')}:{h.get('port')}" for h in hosts)
        return f"{protocol}://{','.join(places)}/{name}"
    if volume := source.get("volume"):
        return f"volume://{source.get('pool')}/{volume}"
    path = source.get("file") or source.get("dev") or source.get("dir") or source.get("path")
    return path and posixpath.normpath(path)
