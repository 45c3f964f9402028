# SPDX-License-Identifier: Apache-2.0
"""A guest's trust group, and the limits of one."""

import re
from dataclasses import dataclass

from memlego_plugin.errors import InvalidError
from memlego_plugin.spec.values import clean

MOST_MEMBERS = 32
"""On one host."""
LEAST_REGION_MB = 8
MOST_REGION_MB = 1024
VECTORS = 2
"""Doorbells for each member."""

_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")


@dataclass(frozen=True)
class Group:
    name: str
    project: str = ""
    """Empty on a plain libvirt host."""

    def __str__(self) -> str:
        return f"{self.name!r} of project {self.project!r}" if self.project else repr(self.name)


def parse_name(key: str, text: str) -> str | None:
    """None for an empty one, which is how a guest leaves its group."""
    name = clean(text).lower()
    if name and not _NAME.fullmatch(name):
        raise InvalidError(
            f"{key}={text[:80]!r} is not a trust group's name: use up to 64 letters, digits, "
            "dots, dashes and underscores, beginning with a letter or a digit"
        )
    return name or None
