# SPDX-License-Identifier: Apache-2.0
"""How much of a domain's RAM comes from the host's static huge pages."""

from lxml import etree

_KB_PER_UNIT = {"k": 1, "m": 1 << 10, "g": 1 << 20}


def size_mb(root: etree._Element, ram_mb: int) -> int:
    if (backing := root.find("memoryBacking/hugepages")) is None:
        return 0
    nodesets = [page.get("nodeset") for page in backing.iterfind("page")]
    cells = root.findall("cpu/numa/cell")
    if not cells or not nodesets or None in nodesets:
        return ram_mb
    backed = (
        int(cell.get("memory", "0")) * _KB_PER_UNIT[cell.get("unit", "k")[:1].lower()]
        for number, cell in enumerate(cells)
        if any(_has(nodeset or "", int(cell.get("id", number))) for nodeset in nodesets)
    )
    return min(ram_mb, sum(backed) >> 10)


def _has(nodeset: str, node: int) -> bool:
    """libvirt writes it as numbers and ranges, between commas."""
    ranges = (part.split("-") for part in nodeset.split(","))
    return any(int(ends[0]) <= node <= int(ends[-1]) for ends in ranges)
