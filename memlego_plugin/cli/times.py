# SPDX-License-Identifier: Apache-2.0
"""Times and spans of time, as people type and read them."""

import argparse
import re
import time
from contextlib import suppress
from datetime import datetime, timedelta

from memlego_plugin.errors import InvalidError
from memlego_plugin.spec.values import clean

_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86400, "weeks": 7 * 86400}
_AMOUNT = re.compile(r"([0-9]{1,6}(?:\.[0-9]{1,6})?) *([a-z]+) *")
_DAY = re.compile(r"(today|yesterday)? *(?:([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?)?")


def add_period_options(parser: argparse.ArgumentParser, since: str) -> None:
    forms = "such as 2h, 3d, 'yesterday 14:00' or '2025-06-30 14:00', in local time"
    parser.add_argument(
        "--since", default=since, metavar="TIME", help=f"{forms} (default: %(default)s)"
    )
    parser.add_argument("--until", default="now", metavar="TIME", help="(default: now)")


def period(args: argparse.Namespace) -> tuple[float, float]:
    now = time.time()
    since, until = parse("--since", args.since, now), parse("--until", args.until, now)
    if since >= until:
        raise InvalidError(
            f"--since {moment(since)} is not before --until {moment(until)}: give an earlier time"
        )
    return since, until


def parse(option: str, text: str, now: float) -> float:
    words = " ".join(clean(text).lower().split())
    if words == "now":
        return now
    if (seconds := _span_s(words.removesuffix(" ago"))) is not None:
        return max(0.0, now - seconds)
    with suppress(ValueError, OverflowError):
        if words and (found := _DAY.fullmatch(words)):
            day = datetime.fromtimestamp(now) - timedelta(days=found[1] == "yesterday")
            hour, minute, second = (int(part or 0) for part in found.groups()[1:])
            return datetime(day.year, day.month, day.day, hour, minute, second).timestamp()
        return datetime.fromisoformat(words.upper().replace("Z", "+00:00")).timestamp()
    raise InvalidError(
        f"{option} {text[:80]!r} is not a time: write one like 90m, 2h, 3d, 'yesterday 14:00' "
        "or '2025-06-30 14:00'"
    )


def _span_s(words: str) -> float | None:
    if not words or _AMOUNT.sub("", words):
        return None
    total = 0.0
    for amount, typed in _AMOUNT.findall(words):
        unit = {"mins": "min", "secs": "sec", "hr": "h", "hrs": "h"}.get(typed, typed)
        seconds = next((s for name, s in _SECONDS.items() if name.startswith(unit)), None)
        if not seconds:
            return None
        total += float(amount) * seconds
    return total


def moment(at: float, with_seconds: bool = False) -> str:
    return datetime.fromtimestamp(at).strftime("%Y-%m-%d %H:%M" + ":%S" * with_seconds)


def span(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
