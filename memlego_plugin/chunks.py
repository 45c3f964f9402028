# SPDX-License-Identifier: Apache-2.0
"""Sets of a window's 2 MiB chunks. A set is an int, with bit n for chunk n."""

import re
from collections.abc import Iterable

CHUNK_MB = 2
CHUNK_BYTES = CHUNK_MB << 20
PAGES_PER_MB = 256
MAX_CHUNKS = 32768


def first(count: int) -> int:
    """Chunks 0 to count - 1."""
    return (1 << count) - 1


def last(count: int, of: int) -> int:
    """The `count` highest chunks of a window that has `of`."""
    return first(of) & ~first(max(0, of - count))


def count_last(chunks: int, of: int) -> int:
    """How many members there are in a row at the end of such a window."""
    return of - (first(of) & ~chunks).bit_length()


def to_runs(chunks: int) -> list[tuple[int, int]]:
    """Half-open ranges, lowest first."""
    return [run.span() for run in re.finditer("1+", f"{chunks:b}"[::-1])]


def from_runs(runs: Iterable[tuple[int, int]]) -> int:
    chunks = 0
    for start, end in runs:
        chunks |= first(end - start) << start
    return chunks


def lowest(chunks: int, count: int) -> int:
    """The `count` lowest members, or all if there are fewer."""
    rest = chunks
    for _ in range(count):
        rest &= rest - 1
    return chunks ^ rest
