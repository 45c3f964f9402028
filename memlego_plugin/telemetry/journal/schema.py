# SPDX-License-Identifier: Apache-2.0
"""The journal's tables, and the records that go into them."""

import sqlite3
from dataclasses import dataclass
from pathlib import Path

from memlego_plugin.errors import MemLegoError

VERSION = 1
HOST = 0
"""In place of a guest's id."""

# Minutes are in the order of time, so that a write touches few pages and old ones go whole.
TABLES = f"""
PRAGMA auto_vacuum = FULL;
BEGIN;
CREATE TABLE guests (id INTEGER PRIMARY KEY, uuid TEXT UNIQUE, name, title, project, minute);
CREATE TABLE minutes (
    minute INTEGER, guest INTEGER, ram_mb, min_mb, least_mb, most_mb, used_mb, is_guess,
    burst_mb, swap_mb, stalled_ms, unmet_mb, unmet_ms, PRIMARY KEY (minute, guest)
) WITHOUT ROWID;
CREATE TABLE events (at REAL, guest INTEGER, kind, text, inputs);
CREATE INDEX events_of ON events (guest, at);
PRAGMA user_version = {VERSION};
COMMIT;
"""


@dataclass(frozen=True)
class Identity:
    uuid: str
    name: str
    title: str | None = None
    """What its owner calls it."""
    project: str | None = None


@dataclass(slots=True)
class Span:
    """A part of one minute of a running guest. Sizes are the highest seen, but for `least_mb`."""

    minute: int
    """Of Unix time."""
    ram_mb: int
    min_mb: int | None
    least_mb: int
    most_mb: int = 0
    used_mb: int = 0
    is_guess: bool = False
    """It gave no figures, so its use is what its QEMU held."""
    burst_mb: int = 0
    swap_mb: int = 0
    stalled_ms: int = 0
    unmet_mb: int = 0
    unmet_ms: int = 0


def version_of(connection: sqlite3.Connection, path: Path) -> int:
    """Zero for a file that is new."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        raise MemLegoError(
            f"{path} has format {version}, and this release reads up to {VERSION}: "
            "install the release that wrote it, or move it away"
        )
    return int(version)
