# SPDX-License-Identifier: Apache-2.0
"""Numbers, switches and keys as people type them."""

import re
from collections.abc import Collection, Iterable

from memlego_plugin.errors import InvalidError, suggest

MAX_MB = 1 << 26  # 64 TiB

_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) *([mgt])(?:i?b)?", re.IGNORECASE)
_MB_PER_UNIT = {"m": 1, "g": 1 << 10, "t": 1 << 20}
_SWITCHES = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


def clean(text: str) -> str:
    return text.replace("\ufeff", "").strip()


def parse_number(key: str, text: str, least: int = 0, most: int = MAX_MB) -> int:
    digits = clean(text)
    if re.fullmatch(r"[+-]?[0-9]{1,30}", digits):
        if least <= int(digits) <= most:
            return int(digits)
        raise InvalidError(f"{key}={digits} is out of range: use a number from {least} to {most}")
    if key.endswith("mb") and (size := _SIZE.fullmatch(digits)):
        mb = round(float(size[1]) * _MB_PER_UNIT[size[2].lower()])
        raise InvalidError(f"{key}={text!r} has a unit: give MiB as a plain number, {mb}")
    raise InvalidError(f"{key}={text[:80]!r} is not a whole number: use digits only")


def parse_switch(key: str, text: str) -> bool:
    try:
        return _SWITCHES[clean(text).lower()]
    except KeyError:
        raise InvalidError(f"{key}={text[:80]!r} is not a switch: use true or false") from None


def parse_keys(pairs: Iterable[tuple[str, str]], known: Collection[str]) -> dict[str, str]:
    """Bring keys to their one spelling, and refuse unknown and repeated ones."""
    found: dict[str, str] = {}
    for typed, value in pairs:
        key = clean(typed).lower().replace("-", "_")
        if key not in known:
            raise InvalidError(f"unknown key {typed[:80]!r}: {suggest(key, known)}")
        if key in found:
            raise InvalidError(f"{key} is given twice, as {found[key]!r} and {value!r}: keep one")
        found[key] = value
    return found
