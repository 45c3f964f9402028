# SPDX-License-Identifier: Apache-2.0
"""The ledger on disk: one small file a guest, so that no guest waits for another's."""

import json
import logging
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path

from memlego_plugin import chunks, linux
from memlego_plugin.errors import MemLegoError
from memlego_plugin.spec.values import MAX_MB

LOG = logging.getLogger(__name__)

VERSION = 1

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MOST_ID = 2**32 - 2
_LONGEST_MOVE_S = 24 * 3600


def is_uuid(name: str) -> bool:
    return bool(_UUID.fullmatch(name))


@dataclass(frozen=True)
class Entry:
    uuid: str
    name: str = ""
    admitted: tuple[int, int] | None = None
    """The RAM and the floor, in MiB, that the guest was admitted with."""
    window_mb: int = 0
    owner: tuple[int, int] = (0, 0)
    """QEMU's user and group."""
    held: int = 0
    """A set of chunks."""
    moving_until: int = 0
    """Until this Unix time a migration may begin. After that, one may still be running."""
    burst_mb: int = 0
    """The most that it may have plugged, running or saved."""
    cache_chunks: int = 0
    """How many of the window's last chunks it holds as cache. No others are ever taken unasked."""

    @property
    def swap_chunks(self) -> int:
        return self.held.bit_count() - self.cache_chunks

    def holding(self, held: int) -> "Entry":
        in_a_row = chunks.count_last(held, self.window_chunks)
        return replace(self, held=held, cache_chunks=min(self.cache_chunks, in_a_row))

    @property
    def moving(self) -> bool:
        return time.time() < self.moving_until

    @property
    def window_chunks(self) -> int:
        return self.window_mb // chunks.CHUNK_MB


class Ledger:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def read(self) -> dict[str, Entry]:
        """Damaged entries are left out, for the pool to rebuild."""
        entries = {}
        for path in sorted(self._directory.glob("*.json")):
            if not is_uuid(path.stem):
                LOG.warning("Ignoring %s, which is not named after a guest's UUID", path)
                continue
            try:
                entries[path.stem] = _decode(path)
            except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
                LOG.warning("Ignoring the damaged ledger entry %s: %.200r", path, error)
        return entries

    def write(self, entry: Entry, is_grant: bool = False) -> None:
        """If it fails, the old entry stays. Like its window, a grant may go with the power."""
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        document = {"version": VERSION, **vars(entry), "held": chunks.to_runs(entry.held)}
        for optional in ("moving_until", "burst_mb", "cache_chunks"):
            if not document[optional]:
                del document[optional]
        write = linux.write_whole if is_grant else linux.write_durably
        write(self._directory / f"{entry.uuid}.json", json.dumps(document))

    def remove(self, uuid: str) -> None:
        for suffix in ("json", "new"):
            (self._directory / f"{uuid}.{suffix}").unlink(missing_ok=True)


def _decode(path: Path) -> Entry:
    document = json.loads(path.read_bytes())
    if _number(document["version"], _MOST_ID) > VERSION:
        raise MemLegoError(
            f"{path} has format {document['version']}, and this release reads up to {VERSION}: "
            "install the release that wrote it"
        )
    window_mb = _number(document["window_mb"], chunks.MAX_CHUNKS * chunks.CHUNK_MB)
    runs = [_pair(run, window_mb // chunks.CHUNK_MB) for run in document["held"]]
    if not all(start < end for start, end in runs):
        raise ValueError("an empty range of chunks")
    return Entry(
        uuid=path.stem,
        name=str(document["name"]),
        admitted=_pair(document["admitted"], MAX_MB) if document["admitted"] else None,
        window_mb=window_mb,
        owner=_pair(document["owner"], _MOST_ID),
        moving_until=_number(document.get("moving_until", 0), time.time() + _LONGEST_MOVE_S),
        burst_mb=_number(document.get("burst_mb", 0), MAX_MB),
        cache_chunks=_number(document.get("cache_chunks", 0), chunks.MAX_CHUNKS),
    ).holding(chunks.from_runs(runs))


def _pair(numbers: list[object], most: int) -> tuple[int, int]:
    first, second = numbers
    return _number(first, most), _number(second, most)


def _number(value: object, most: float) -> int:
    if type(value) is not int or not 0 <= value <= most:
        raise ValueError(f"{value!r:.40} is not a whole number from 0 to {most:.0f}")
    return value
