# SPDX-License-Identifier: Apache-2.0
"""Small things that are done to a domain's XML."""

from lxml import etree

from memlego_plugin.errors import InvalidError

QEMU_NAMESPACE = "http://libvirt.org/schemas/domain/qemu/1.0"

_BYTES_PER_UNIT = {"b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}


def from_text(xml: str) -> etree._Element:
    parser = etree.XMLParser(resolve_entities=False, no_network=True)
    try:
        return etree.fromstring(xml.encode(errors="replace"), parser)
    except etree.XMLSyntaxError as error:
        raise InvalidError(f"not XML: {error}") from None


def to_text(element: etree._Element) -> str:
    return etree.tostring(element, encoding="unicode")


def size_kb(element: etree._Element | None) -> int:
    if element is None:
        return 0
    unit = element.get("unit", "KiB")[:1].lower()
    return int(element.text or "") * _BYTES_PER_UNIT[unit] >> 10


def size_mb(element: etree._Element | None) -> int:
    return size_kb(element) >> 10


def attribute(parent: etree._Element, path: str, name: str) -> str:
    element = parent.find(path)
    return "" if element is None else element.get(name, "")


def child(parent: etree._Element, tag: str) -> etree._Element:
    """Made if there is none."""
    found = parent.find(tag)
    return etree.SubElement(parent, tag) if found is None else found


def set_size_kb(parent: etree._Element, tag: str, kb: int) -> etree._Element:
    element = child(parent, tag)
    element.set("unit", "KiB")
    element.text = str(kb)
    return element


def remove(element: etree._Element | None) -> None:
    if element is not None and (parent := element.getparent()) is not None:
        parent.remove(element)
