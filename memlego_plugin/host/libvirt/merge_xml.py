# SPDX-License-Identifier: Apache-2.0
"""Comparing and merging versions of one domain's definition, whatever their layout."""

from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy

from lxml import etree

from memlego_plugin.host.libvirt.elements import from_text, remove, to_text


def same(first: str, second: str) -> bool:
    return _form(from_text(first)) == _form(from_text(second))


def nearest(submitted: str, versions: Sequence[str]) -> int:
    """The index of the version that libvirt made of `submitted`, to which it mostly adds."""
    wanted = Counter(_facts(from_text(submitted)))
    found = (Counter(_facts(from_text(version))) for version in versions)
    distances = [((wanted - facts).total(), (facts - wanted).total()) for facts in found]
    return distances.index(min(distances))


def merge(base: str, earlier: str, later: str) -> str:
    """Two edits of `base` in one. Where both have changed a value, the later one's stays."""
    if same(base, later):
        return earlier
    merged = from_text(later)
    _merge(from_text(base), from_text(earlier), merged)
    _resolve_clashes(merged)
    return to_text(merged)


def _resolve_clashes(root: etree._Element) -> None:
    """libvirt may have given one number or address to a new device in each edit."""
    seen: set[tuple[str | None, ...]] = set()
    for path, keys in (
        ("devices/controller[@index]", ("type", "index")),
        ("devices/*/address[@type='pci']", ("domain", "bus", "slot", "function")),
    ):
        for element in root.findall(path):
            if (place := tuple(map(element.get, keys))) in seen:
                remove(element)
            seen.add(place)


def _merge(base: etree._Element, earlier: etree._Element, later: etree._Element) -> None:
    if _text(later) == _text(base) != _text(earlier):
        later.text = earlier.text
    for key in dict.fromkeys([*base.keys(), *earlier.keys()]):
        if later.get(key) == base.get(key) != (value := earlier.get(key)):
            if value is None:
                del later.attrib[key]
            else:
                later.set(key, value)
    for tag in dict.fromkeys(str(each.tag) for each in (*_children(base), *_children(earlier))):
        old, edited, kept = (parent.findall(tag) for parent in (base, earlier, later))
        if len(old) == len(edited) == len(kept) == 1:
            _merge(old[0], edited[0], kept[0])
        elif not old and len(edited) == len(kept) == 1 and later.tag != "devices":
            _merge(etree.Element(tag), edited[0], kept[0])
        else:
            _merge_siblings(old, edited, kept, later)


def _merge_siblings(
    old: list[etree._Element],
    edited: list[etree._Element],
    kept: list[etree._Element],
    parent: etree._Element,
) -> None:
    """Nothing says which of several is which, so each is added or removed whole."""
    old_forms, edited_forms, kept_forms = (set(map(_form, each)) for each in (old, edited, kept))
    for element in kept:
        if _form(element) in old_forms - edited_forms:
            parent.remove(element)
    parent.extend(deepcopy(each) for each in edited if _form(each) not in old_forms | kept_forms)


def _form(element: etree._Element) -> tuple[object, ...]:
    # Order counts only among elements of one kind.
    children = sorted(_children(element), key=lambda each: each.tag)
    return element.tag, frozenset(element.items()), _text(element), *map(_form, children)


def _facts(element: etree._Element, path: str = "") -> Iterator[tuple[str, ...]]:
    path = f"{path}/{element.tag!s}"
    yield path, _text(element)
    yield from ((path, key, value) for key, value in element.items())
    for each in _children(element):
        yield from _facts(each, path)


def _children(element: etree._Element) -> list[etree._Element]:
    return element.findall("*")


def _text(element: etree._Element) -> str:
    return (element.text or "").strip()
