# SPDX-License-Identifier: Apache-2.0
"""The journal, and the commands that read it."""

import json
import sqlite3
import time
from contextlib import closing
from datetime import datetime

import pytest
from lxml import html

from memlego_plugin import conf
from memlego_plugin.cli import times
from memlego_plugin.cli.main import main
from memlego_plugin.core.event import Event
from memlego_plugin.errors import InvalidError, MemLegoError
from memlego_plugin.telemetry import advice
from memlego_plugin.telemetry.journal.reader import reading
from memlego_plugin.telemetry.journal.schema import Identity, Span
from memlego_plugin.telemetry.journal.writer import Writer

NOW = time.time()
MINUTE = int(NOW // 60)
DAY, NIGHT = Identity("u1", "day", "<b>$x^{\x1b</b>", "p"), Identity("u2", "night")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.sqlite"


@pytest.fixture
def memlego(tmp_path, capsys):
    (tmp_path / "conf").write_text(f"[host]\nstate_dir = {tmp_path}\nbudget_mb = 512\n")

    def run(*words, status=0):
        assert main(["--config-file", str(tmp_path / "conf"), *map(str, words)]) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return run


def write(path, spans=(), events=(), now=NOW, size_mb=256):
    with closing(Writer(path, 14, size_mb)) as writer:
        writer.write(now, spans, events)


def span(minute, used_mb=0, **more):
    return Span(minute, 8192, None, **{"least_mb": 8192, "used_mb": used_mb} | more)


def read(path, who):
    with reading(path, 0, NOW * 2) as journal:
        return journal.periods(who, 1), journal.events(who)


def test_parts_of_a_minute_add_up_across_restarts_and_figures_beat_guesses(path):
    write(path, [(DAY, span(MINUTE, 7000, is_guess=True, stalled_ms=500))])
    write(path, [(DAY, span(MINUTE, 900, least_mb=1000, stalled_ms=250))])
    write(path, [(DAY, span(MINUTE, 800)), (DAY, span(MINUTE, 6000, is_guess=True))])
    (row,), _ = read(path, DAY)
    assert (row["least_mb"], row["used_mb"], row["stalled_s"]) == (1000, 900, 0.75)


def test_fourteen_days_are_kept_and_no_more(path):
    for days in (15, 13.9, 0):
        at = NOW - days * 86400
        guests = (DAY, NIGHT) if days == 15 else (DAY,)
        write(
            path,
            [(who, span(int(at // 60))) for who in guests],
            [(DAY, Event(at, "k", "t", {}))],
            at,
        )
    assert [len(each) for each in read(path, DAY)] == [2, 2]
    with reading(path, 0, NOW) as journal, pytest.raises(MemLegoError, match="no guest 'night'"):
        journal.find("night")


def test_it_stays_within_its_size_and_a_noisy_guest_loses_only_its_own_past(path):
    write(path, [(NIGHT, span(MINUTE - 1000))], [(NIGHT, Event(NOW - 60000, "k", "early", {}))])
    for turn in range(5):
        noise = [(DAY, Event(NOW + turn + n / 1e4, "k", "x" * 100, {})) for n in range(5000)]
        write(path, [(DAY, span(MINUTE))], noise, size_mb=1)
    assert path.stat().st_size < 1.02 * (1 << 20)
    assert [len(each) for each in read(path, NIGHT)] == [1, 1]
    assert read(path, DAY)[1][-1].at > NOW + 4

    crowd = [Identity(f"c{n}", f"c{n}") for n in range(50)]
    write(path, [(who, span(MINUTE - n)) for who in crowd for n in range(2000)], size_mb=1)
    assert path.stat().st_size < 1.02 * (1 << 20)
    assert read(path, crowd[0])[0][-1]["at"] == MINUTE * 60


def test_a_damaged_journal_is_set_aside_and_a_later_one_left_alone(path):
    path.write_bytes(b"garbage" * 1000)
    with pytest.raises(MemLegoError, match="not a database"):
        write(path)
    write(path, [(DAY, span(MINUTE))])
    assert path.with_suffix(".damaged").read_bytes().startswith(b"garbage")
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    for use in (write, lambda path: read(path, DAY)):
        with pytest.raises(MemLegoError, match="has format 2"):
            use(path)


def test_guests_that_peak_at_different_times_share_a_budget(path, memlego, tmp_path):
    """Each uses 1000 MiB, and 6000 for an hour a day."""
    spans = [
        (who, span(MINUTE - n, 6000 if n // 60 % 24 == hour else 1000))
        for who, hour in ((DAY, 3), (NIGHT, 15))
        for n in range(8 * 1440)
    ]
    write(path, spans)
    report = json.loads(memlego("report", "--json", "--html", tmp_path / "r.html"))
    for guest in report["guests"]:
        sizes = [guest[key] for key in ("usual_mb", "peak_mb", "spare_mb", "floor_mb")]
        assert sizes == [1000, 6000, 8192 - 7500, 1280]
    # The floors, room to boot and QEMU; then a quarter of that as the pool.
    need_mb = 2 * 1280 + 8192 - 1280 + 2 * 64
    host = report["host"]
    assert (host["peak_mb"], host["pool_mb"], host["needed_mb"]) == (7000, 2368, need_mb + 2368)
    assert (host["ratio"], host["swap_mb"]) == (1.3, 2 * (8192 - 1280))
    # The peak, QEMU and a sixteenth as the headroom.
    assert (host["needed_with_cold_mb"], host["ratio_with_cold"]) == (7128 + 445, 2.1)
    page = html.parse(tmp_path / "r.html")
    assert (len(page.xpath("//img")), page.xpath("//b")) == (3, [])
    text = memlego("report")
    assert "Only" not in text
    assert "\x1b" not in text
    assert "Only 61 min" in memlego("report", "--since", times.moment(NOW - 3600))


def test_the_advised_pool_holds_what_guests_have_swapped_and_any_ones_ceiling(path, tmp_path):
    def pools(*present):
        host = advice.from_journal(settings, 0, NOW * 2, present).report["host"]
        return host["pool_mb"], host["pool_with_cold_mb"]

    (tmp_path / "conf").write_text(f"[host]\nstate_dir = {tmp_path}\nbudget_mb = 512\n")
    settings = conf.load([tmp_path / "conf"])
    write(path, [(DAY, span(MINUTE - 1, 8000))])
    assert pools({"ceilings": None}) == (0, 0)
    assert pools({"ceilings": {"swap_mb": 100, "burst_mb": 128}}) == (256, 256)
    write(path, [(who, span(MINUTE, 8000, swap_mb=300)) for who in (DAY, NIGHT)])
    assert pools() == (640, 640)


def test_explain_finds_a_guest_by_any_name_and_says_what_is_wrong_with_a_question(path, memlego):
    assert "start memlego-agent" in memlego("explain", "day", status=1)
    move = Event(NOW - 30, "balloon", "needs memory", {"from_mb": 1, "to_mb": 2, "uses_mb": 3})
    write(path, [(DAY, span(MINUTE - 2, unmet_mb=70, unmet_ms=12000))], [(DAY, move)])
    for name in ("day", " U1 ", DAY.title):
        story = memlego("explain", name)
        assert "short for 12 s, by up to 70 MiB" in story
        assert "balloon 1 -> 2 MiB: needs memory (uses_mb=3)" in story
        assert "\x1b" not in story
    assert "Nothing is on record" in memlego("explain", "day", "--since=3h", "--until=2h")
    assert "is not a time" in memlego("explain", "day", "--since=soon", status=2)
    assert "is not before" in memlego("explain", "day", "--since=1h", "--until=2h", status=2)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("90m", "2025-06-30 10:30"),
        (" 1H 30 mins ago\r\n", "2025-06-30 10:30"),
        ("\ufeff1.5 days", "2025-06-29 00:00"),
        ("Yesterday", "2025-06-29 00:00"),
        ("yesterday 9:05", "2025-06-29 09:05"),
        ("09:05", "2025-06-30 09:05"),
        ("2025-06-01t08:00", "2025-06-01 08:00"),
        ("2025-06-01", "2025-06-01 00:00"),
    ],
)
def test_times_as_people_type_them(text, meant):
    assert (
        times.moment(times.parse("--since", text, datetime(2025, 6, 30, 12).timestamp())) == meant
    )


@pytest.mark.parametrize("text", ["", "5", "3 months", "25:00", "-1h", "0001-01-01", "1h x"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(InvalidError, match="is not a time"):
        times.parse("--since", text, NOW)
