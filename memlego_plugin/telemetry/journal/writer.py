# SPDX-License-Identifier: Apache-2.0
"""Adding to the journal, and keeping it within its age and its size."""

import json
import logging
import sqlite3
from collections.abc import Iterable, Sequence
from operator import attrgetter
from pathlib import Path

from memlego_plugin.core.event import Event
from memlego_plugin.errors import MemLegoError
from memlego_plugin.telemetry.journal import schema
from memlego_plugin.telemetry.journal.schema import HOST, Identity, Span

LOG = logging.getLogger(__name__)

_PRUNE_S = 3600
_SAFE_EVENTS = 1000
_FIELDS = tuple(Span.__annotations__)
_values = attrgetter(*_FIELDS)
_ADD_SPAN = f"""
INSERT INTO minutes (guest, {", ".join(_FIELDS)}) VALUES (?{", ?" * len(_FIELDS)})
ON CONFLICT DO UPDATE SET
    ram_mb = excluded.ram_mb, min_mb = excluded.min_mb,
    least_mb = min(least_mb, excluded.least_mb), most_mb = max(most_mb, excluded.most_mb),
    used_mb = CASE sign(is_guess - excluded.is_guess)
        WHEN 0 THEN max(used_mb, excluded.used_mb) WHEN 1 THEN excluded.used_mb ELSE used_mb END,
    is_guess = min(is_guess, excluded.is_guess),
    burst_mb = max(burst_mb, excluded.burst_mb), swap_mb = max(swap_mb, excluded.swap_mb),
    stalled_ms = stalled_ms + excluded.stalled_ms,
    unmet_mb = max(unmet_mb, excluded.unmet_mb), unmet_ms = unmet_ms + excluded.unmet_ms
"""
_ADD_GUEST = """
INSERT INTO guests (uuid, name, title, project, minute) VALUES (?, ?, ?, ?, ?)
ON CONFLICT (uuid) DO UPDATE SET
    name = excluded.name, title = excluded.title, project = excluded.project,
    minute = excluded.minute
RETURNING id
"""


class Writer:
    """For one thread. It blocks."""

    def __init__(self, path: Path, days: int, size_mb: int) -> None:
        self._path = path
        self._days = days
        self._most_bytes = size_mb << 20
        self._connection: sqlite3.Connection | None = None
        self._ids: dict[Identity, int] = {}
        self._pruned_at = 0.0

    def write(
        self,
        now: float,
        spans: Iterable[tuple[Identity, Span]],
        events: Sequence[tuple[Identity | None, Event]],
    ) -> None:
        """All or nothing. An event of nobody's is the host's."""
        try:
            database = self._connection = self._connection or self._open()
            with database:
                if abs(now - self._pruned_at) > _PRUNE_S:
                    self._drop_before(database, now - self._days * 86400)
                    self._pruned_at = now
                rows = [(self._id(database, who, now), *_values(span)) for who, span in spans]
                database.executemany(_ADD_SPAN, rows)
                for who, event in events:
                    guest, inputs = self._id(database, who, now), json.dumps(event.inputs)
                    row = event.at, guest, event.kind, event.text, inputs
                    database.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?)", row)
                self._fit(database)
        except sqlite3.Error as error:
            self.close()
            # Only a file that is corrupt, or is no database, raises none of its subclasses.
            if type(error) is sqlite3.DatabaseError:
                self._set_aside()
            raise MemLegoError(f"{self._path}: {error}") from None

    def close(self) -> None:
        connection, self._connection, self._ids = self._connection, None, {}
        if connection:
            connection.close()

    def _open(self) -> sqlite3.Connection:
        self._path.touch(mode=0o640)
        connection = sqlite3.connect(self._path)
        try:
            if not schema.version_of(connection, self._path):
                connection.executescript(schema.TABLES)
            # A power cut may cost the last minutes, and no reader holds a write up.
            for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "journal_size_limit = 0"):
                connection.execute(f"PRAGMA {pragma}")
        except BaseException:
            connection.close()
            raise
        return connection

    def _set_aside(self) -> None:
        kept = self._path.replace(self._path.with_suffix(".damaged"))
        for suffix in ("-wal", "-shm"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        LOG.error("The journal is damaged, and is begun again. The old one is %s", kept)

    def _id(self, database: sqlite3.Connection, who: Identity | None, now: float) -> int:
        if who is None:
            return HOST
        if who not in self._ids:
            row = *vars(who).values(), int(now // 60)
            (self._ids[who],) = database.execute(_ADD_GUEST, row).fetchone()
        return self._ids[who]

    def _drop_before(self, database: sqlite3.Connection, at: float) -> None:
        database.execute("DELETE FROM minutes WHERE minute < ?", [at // 60])
        database.execute("DELETE FROM events WHERE at < ?", [at])
        # A guest's own minute is renewed only once its id is looked up again.
        database.execute("DELETE FROM guests WHERE minute < ?", [(at - 2 * _PRUNE_S) // 60])
        self._ids = {}

    def _fit(self, database: sqlite3.Connection) -> None:
        """A guest that is resized without end loses its own past before any other does."""
        size = """SELECT (page_count - freelist_count) * page_size
                  FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        while database.execute(size).fetchone()[0] > self._most_bytes:
            most = "SELECT count(*), guest FROM events GROUP BY guest ORDER BY 1 DESC"
            count, guest = database.execute(most).fetchone() or (0, HOST)
            first, last = database.execute(
                "SELECT min(minute), max(minute) FROM minutes"
            ).fetchone()
            if count > _SAFE_EVENTS or (count > 1 and first == last):
                oldest = "SELECT rowid FROM events WHERE guest = ? ORDER BY at LIMIT ?"
                database.execute(
                    f"DELETE FROM events WHERE rowid IN ({oldest})", [guest, count // 2]
                )
            elif first != last:
                self._drop_before(database, 60 * (first + (last - first) // 20 + 1))
            else:
                return
