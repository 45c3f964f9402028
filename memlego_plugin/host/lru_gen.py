# SPDX-License-Identifier: Apache-2.0
"""The multi-generational LRU's file in debugfs: how long each cgroup's pages have gone unused.

Aging moves the pages that were used into the youngest generation, and then starts a new one. So
a page has not been seen in use since the generation after its own was born. Eviction checks each
page once more, and spares it if it has been used after all.
"""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from memlego_plugin.host import cgroups

FILE = Path("/sys/kernel/debug/lru_gen")
MOST_GENERATIONS = 4
"""With more, the kernel merges the oldest two, and their order is lost."""
PROTECTED_GENERATIONS = 2
"""The youngest, which it does not evict."""

_CGROUP = re.compile(rb"^memcg +(\d+) /(.*)\n((?: .*\n)*)", re.MULTILINE)
_ANONYMOUS_FIRST = 200


class Generation(NamedTuple):
    number: int
    age_s: float
    anonymous_mb: int


@dataclass(frozen=True)
class Lru:
    """One cgroup's pages on one NUMA node."""

    cgroup_id: int
    node: int
    generations: tuple[Generation, ...]
    """The oldest comes first."""


def read(groups: Collection[Path]) -> dict[Path, list[Lru]]:
    """Raises OSError without debugfs, and under kernel lockdown."""
    names = {os.fsencode(group.relative_to(cgroups.ROOT)): group for group in groups}
    return {
        names[name]: [_lru(int(number), text) for text in nodes.split(b"node")[1:]]
        for number, name, nodes in _CGROUP.findall(FILE.read_bytes())
        if name in names
    }


def _lru(cgroup_id: int, text: bytes) -> Lru:
    node, *figures = map(int, text.split())
    rows = zip(figures[0::4], figures[1::4], figures[2::4], strict=True)
    generations = (Generation(n, ms / 1000, pages // cgroups.PAGES_PER_MB) for n, ms, pages in rows)
    return Lru(cgroup_id, node, tuple(generations))


def age(lru: Lru) -> None:
    """Blocks while the kernel walks the page tables. It does nothing if `lru` is out of date."""
    FILE.write_text(f"+ {lru.cgroup_id} {lru.node} {lru.generations[-1].number} 1 1")


def evict(lru: Lru, youngest: int, size_mb: int) -> None:
    """Blocks while the kernel pages out that much, if the generations up to `youngest` have it."""
    pages = size_mb * cgroups.PAGES_PER_MB
    FILE.write_text(f"- {lru.cgroup_id} {lru.node} {youngest} {_ANONYMOUS_FIRST} {pages}")
