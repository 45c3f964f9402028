# SPDX-License-Identifier: Apache-2.0
"""What a spec changes in a domain besides its own devices, and the record that puts it back.

The record is metadata in a namespace of its own. A domain may have a spec and no record, and then
only what is plainly ours is taken away.
"""

from collections.abc import Iterable, Iterator
from copy import deepcopy

from lxml import etree

from memlego_plugin.errors import InvalidError
from memlego_plugin.host.libvirt import region_xml
from memlego_plugin.host.libvirt.elements import child, from_text, remove, to_text

NAMESPACE = "urn:memlego:changes"
PREFIX = "changes"
VERSION = "1"

_TAG = f"{{{NAMESPACE}}}changes"
_RECORD = f"metadata/{_TAG}"
_ABSENT = "absent"
_BALLOON_FEATURES = ("autodeflate", "freePageReporting")
_PCI_ADDRESSES = "devices/*/address[@type='pci']"


def begin(root: etree._Element) -> None:
    """Turn on the balloon's features, only once: whoever turns one off again means it."""
    if _record(root) is not None:
        return
    noted = {"version": VERSION}
    if (metadata := root.find("metadata")) is not None and not len(metadata):
        noted["metadata"] = "empty"
    balloon = root.find("devices/memballoon")
    for feature in _BALLOON_FEATURES:
        if balloon is not None and balloon.get(feature) != "on":
            noted[feature] = balloon.get(feature, _ABSENT)
            balloon.set(feature, "on")
    etree.SubElement(child(root, "metadata"), _TAG, noted, nsmap={PREFIX: NAMESPACE})


def end(root: etree._Element, had_spec: bool) -> None:
    """The spec and its devices are gone already."""
    record = _record(root)
    noted = {} if record is None else dict(record.items())
    remove(record)
    for feature in _BALLOON_FEATURES:
        balloon = root.find(f"devices/memballoon[@{feature}='on']")
        if balloon is not None and (before := noted.get(feature)):
            if before == _ABSENT:
                del balloon.attrib[feature]
            else:
                balloon.set(feature, before)
    metadata = root.find("metadata")
    is_ours = (had_spec or noted) and "metadata" not in noted
    if is_ours and metadata is not None and not len(metadata):
        remove(metadata)


def drop_unused_controllers(root: etree._Element, keep_bridge: bool) -> None:
    """Those that came for our devices, unless some device has come to need them."""
    record = _record(root)
    if record is None:
        record = etree.Element(_TAG)
    ours = set(record.get("controllers", "").split())
    if (bridge := region_xml.bus(root)) is not None:
        ours = ours - {f"pci:{bridge}"} if keep_bridge else ours | {f"pci:{bridge}"}
    for kind, is_used in (("virtio-serial", _has_ports), ("pci", _has_devices)):
        controllers = root.findall(f"devices/controller[@type='{kind}'][@index]")
        # libvirt would fill a gap in the numbers of the PCI buses again.
        for controller in sorted(controllers, key=_index, reverse=True):
            if _name(controller) in ours and not is_used(root, _index(controller)):
                remove(controller)
            elif kind == "pci":
                break
    _note(record, "controllers", set(record.get("controllers", "").split()) & _controllers(root))

    slots = set(record.get("multifunction", "").split())
    shared = {_slot(a) for a in root.iterfind(_PCI_ADDRESSES) if _number(a, "function")}
    for address in _multifunction(root):
        if _slot(address) in slots - shared:
            del address.attrib["multifunction"]
    _note(record, "multifunction", slots & shared)


def with_libvirts(defines: Iterable[tuple[str, str]]) -> str | None:
    """The record with what libvirt has added between each XML submitted and the one it stored.

    As virDomainSetMetadata takes it, or None if there is nothing to add.
    """
    added: dict[str, set[str]] = {"controllers": set(), "multifunction": set()}
    record = None
    for texts in defines:
        submitted, stored = map(from_text, texts)
        record = _record(stored)
        added["controllers"] |= _controllers(stored) - _controllers(submitted)
        slots = [set(map(_slot, _multifunction(each))) for each in (submitted, stored)]
        added["multifunction"] |= slots[1] - slots[0]
    if record is None or not any(added.values()):
        return None
    element = etree.Element("changes", dict(record.items()))
    for key, names in added.items():
        _note(element, key, names.union(record.get(key, "").split()))
    return to_text(element)


def with_record_of(source: str, xml: str) -> str:
    root, record = from_text(xml), _record(from_text(source))
    if record is not None and (old := _record(root)) is not None:
        child(root, "metadata").replace(old, deepcopy(record))
    return to_text(root)


def _record(root: etree._Element) -> etree._Element | None:
    record = root.find(_RECORD)
    if record is not None and record.get("version") != VERSION:
        raise InvalidError("its spec was set by a later release of MemLego: install that one")
    return record


def _note(record: etree._Element, key: str, names: set[str]) -> None:
    if names:
        record.set(key, " ".join(sorted(names)))
    elif key in record.attrib:
        del record.attrib[key]


def _controllers(root: etree._Element) -> set[str]:
    controllers = root.iterfind("devices/controller[@index]")
    return {_name(each) for each in controllers if each.get("type") in ("pci", "virtio-serial")}


def _has_ports(root: etree._Element, index: int) -> bool:
    for port in root.iterfind("devices/*/target[@type='virtio']/.."):
        # libvirt shows no address for a console that it puts on the first controller.
        address = port.find("address[@type='virtio-serial']")
        if index == (0 if address is None else _number(address, "controller")):
            return True
    return False


def _has_devices(root: etree._Element, bus: int) -> bool:
    return any(_number(address, "bus") == bus for address in root.iterfind(_PCI_ADDRESSES))


def _multifunction(root: etree._Element) -> Iterator[etree._Element]:
    return root.iterfind(f"{_PCI_ADDRESSES}[@multifunction='on']")


def _name(controller: etree._Element) -> str:
    return f"{controller.get('type')}:{_index(controller)}"


def _index(controller: etree._Element) -> int:
    return _number(controller, "index")


def _slot(address: etree._Element) -> str:
    return f"{_number(address, 'bus')}:{_number(address, 'slot')}"


def _number(element: etree._Element, attribute: str) -> int:
    return int(element.get(attribute, "0"), 0)
