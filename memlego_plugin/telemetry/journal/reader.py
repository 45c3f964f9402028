# SPDX-License-Identifier: Apache-2.0
"""Questions to the journal. They need no agent."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memlego_plugin.core.event import Event
from memlego_plugin.errors import InvalidError, MemLegoError, NotFoundError, suggest
from memlego_plugin.policy.sizing import Moment
from memlego_plugin.telemetry.journal import schema
from memlego_plugin.telemetry.journal.schema import HOST, Identity

_WITHIN = "minute BETWEEN :first AND :last"
_NOTHING_YET = "start memlego-agent, or check --config-file and [journal] days"


@dataclass(frozen=True)
class Usage:
    ram_mb: int
    """As it last was, like its floor."""
    min_mb: int | None
    is_guess: bool
    minutes_at: Mapping[int, int]
    """In how many minutes each size was the most that it used."""


class Reader:
    """Sees one period, in Unix time."""

    def __init__(self, connection: sqlite3.Connection, since: float, until: float) -> None:
        self._connection = connection
        self._period = {"since": since, "until": until, "first": since // 60, "last": until // 60}
        rows = connection.execute(
            "SELECT id, uuid, name, title, project FROM guests ORDER BY minute"
        )
        self._guests: dict[int, Identity] = {row[0]: Identity(*row[1:]) for row in rows}

    def find(self, name: str) -> Identity:
        """By its UUID, its name in libvirt, or its owner's name for it."""
        guests, word = list(self._guests.values()), name.strip()
        # A name in libvirt may be used again, and then means the latest.
        for who in reversed(guests):
            if word == who.name or word.lower() == who.uuid:
                return who
        titled = [who for who in guests if who.title == word]
        if len(titled) > 1:
            uuids = ", ".join(who.uuid for who in titled[:10])
            raise InvalidError(f"{len(titled)} guests are called {word[:80]!r}: use one of {uuids}")
        if titled:
            return titled[0]
        names = {who.title or who.name for who in guests}
        fix = suggest(word, names) if 0 < len(names) <= 20 else "see 'memlego report'"
        raise NotFoundError(f"the journal has no guest {word[:80]!r}: {fix}")

    def extent(self) -> tuple[int, int] | None:
        """The first and the last minute on record."""
        ends = (
            self._ask(f"SELECT {end}(minute) FROM minutes WHERE {_WITHIN}").fetchone()[0]
            for end in ("min", "max")
        )
        first, last = ends
        return None if first is None else (first, last)

    def periods(self, who: Identity, minutes: int) -> list[dict[str, Any]]:
        """Its running time, that many minutes at a time."""
        rows = self._ask(
            f"""SELECT min(minute) * 60 AS at, count(*) AS minutes, max(ram_mb) AS ram_mb,
                max(min_mb) AS min_mb, min(least_mb) AS least_mb, max(most_mb) AS most_mb,
                max(used_mb) AS used_mb, max(burst_mb) AS burst_mb, max(swap_mb) AS swap_mb,
                sum(stalled_ms) / 1000.0 AS stalled_s, max(unmet_mb) AS unmet_mb,
                sum(unmet_ms) / 1000.0 AS unmet_s
            FROM minutes WHERE {_WITHIN} AND guest = :guest GROUP BY minute / :step""",
            guest=self._id(who),
            step=minutes,
        )
        names = [column[0] for column in rows.description]
        return [dict(zip(names, row, strict=True)) for row in rows]

    def events(self, who: Identity) -> list[Event]:
        """With the host's."""
        rows = self._ask(
            f"""SELECT at, kind, text, inputs FROM events
            WHERE guest IN (:guest, {HOST}) AND at BETWEEN :since AND :until ORDER BY at""",
            guest=self._id(who),
        )
        return [Event(at, kind, text, json.loads(inputs)) for at, kind, text, inputs in rows]

    def usages(self) -> dict[Identity, Usage]:
        """Guesses count only for a guest that mostly gave no figures. All do, as they boot."""
        counts: defaultdict[int, tuple[dict[int, int], ...]] = defaultdict(lambda: ({}, {}))
        latest: dict[int, tuple[int, int, int | None]] = {}
        for guest, is_guess, used_mb, count, minute, ram_mb, min_mb in self._ask(
            f"""SELECT guest, is_guess, used_mb, count(*), max(minute), ram_mb, min_mb
            FROM minutes WHERE {_WITHIN} GROUP BY 1, 2, 3"""
        ):
            counts[guest][is_guess][used_mb] = count
            if guest not in latest or minute > latest[guest][0]:
                latest[guest] = minute, ram_mb, min_mb
        usages = {}
        for guest, (told, guessed) in counts.items():
            is_guess = sum(guessed.values()) > sum(told.values())
            usage = Usage(*latest[guest][1:], is_guess, guessed if is_guess else told)
            usages[self._guests[guest]] = usage
        return usages

    def moments(self, floors: Mapping[Identity, int]) -> list[Moment]:
        self._connection.execute("CREATE TEMP TABLE floors (guest INTEGER PRIMARY KEY, floor_mb)")
        rows = [(key, floors[who]) for key, who in self._guests.items() if who in floors]
        self._connection.executemany("INSERT INTO floors VALUES (?, ?)", rows)
        sums = self._ask(
            f"""SELECT minute, count(*), sum(ram_mb), sum(min(used_mb, ram_mb)),
                sum(min(floor_mb, ram_mb)), sum(swap_mb + burst_mb)
            FROM minutes CROSS JOIN floors USING (guest) WHERE {_WITHIN} GROUP BY 1"""
        ).fetchall()
        self._connection.execute("DROP TABLE floors")
        return [Moment(*row) for row in sums]

    def peaks(self, minutes: int) -> dict[Identity, dict[int, int]]:
        """The most that each guest used, by the first minute of each step of that many."""
        found: defaultdict[Identity, dict[int, int]] = defaultdict(dict)
        for minute, guest, used_mb in self._ask(
            f"""SELECT minute / :step * :step, guest, max(used_mb)
            FROM minutes WHERE {_WITHIN} GROUP BY 1, 2""",
            step=minutes,
        ):
            found[self._guests[guest]][minute] = used_mb
        return found

    def _id(self, who: Identity) -> int:
        return next(key for key, known in self._guests.items() if known == who)

    def _ask(self, query: str, **values: int) -> sqlite3.Cursor:
        return self._connection.execute(query, self._period | values)


@contextmanager
def reading(path: Path, since: float, until: float) -> Iterator[Reader]:
    try:
        path.open("rb").close()
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
            # All questions see the same journal, whatever the agent adds meanwhile.
            connection.execute("BEGIN")
            if not schema.version_of(connection, path):
                raise NotFoundError(f"{path} is empty: {_NOTHING_YET}")
            yield Reader(connection, since, until)
    except FileNotFoundError:
        raise NotFoundError(f"there is no journal at {path}: {_NOTHING_YET}") from None
    except PermissionError:
        raise MemLegoError(f"no permission to read {path}: run as the agent's user") from None
    except sqlite3.Error as error:
        raise MemLegoError(f"cannot read {path}: {error}; see the agent's log") from None
