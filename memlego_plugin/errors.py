# SPDX-License-Identifier: Apache-2.0
"""Errors meant for people: each message names the value and the fix."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class MemLegoError(Exception):
    code = "failed"
    """Stable across releases, and carried over the local API."""


class InvalidError(MemLegoError):
    """A setting or request that could not work on any host."""

    code = "invalid"


class NoRoomError(MemLegoError):
    """This host does not have the memory."""

    code = "no-room"


class NotFoundError(MemLegoError):
    code = "not-found"


class UnavailableError(MemLegoError):
    """The agent or libvirt cannot be reached just now."""

    code = "unavailable"


class MissingExtraError(MemLegoError):
    """MemLego was installed without the dependencies of this part."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Goes round the import of a module whose dependencies come with that extra."""
    try:
        yield
    except ModuleNotFoundError as missing:
        raise MissingExtraError(
            f"{missing.name} is missing, and comes with MemLego's {extra!r} extra: "
            f"run pip install '.[{extra}]' in MemLego's source, or give its wheel in place of '.'"
        ) from None


def suggest(word: str, known: Iterable[str]) -> str:
    """The fix for a word that is not one of `known`."""
    choices = sorted(known)
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"use one of: {', '.join(choices)}"
