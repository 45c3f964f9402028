# SPDX-License-Identifier: Apache-2.0
"""What a check has found."""

from dataclasses import dataclass

from memlego_plugin.enums import StrEnum


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    """MemLego works, with less than it could."""
    FAULT = "fault"


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    text: str
    fix: str | None = None


def ok(check: str, text: str) -> Finding:
    return Finding(check, Level.OK, text)


def warning(check: str, text: str, fix: str) -> Finding:
    return Finding(check, Level.WARNING, text, fix)


def fault(check: str, text: str, fix: str) -> Finding:
    return Finding(check, Level.FAULT, text, fix)


def from_error(check: str, error: object, level: Level = Level.FAULT) -> Finding:
    """Our errors end in their fix."""
    text, _, fix = str(error).rpartition(": ")
    return Finding(check, level, text or fix, fix if text else "see the agent's log")
