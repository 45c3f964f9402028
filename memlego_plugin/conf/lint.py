# SPDX-License-Identifier: Apache-2.0
"""Mistakes in a configuration file that oslo.config would pass over, or not explain."""

import codecs
import difflib
import re
from pathlib import Path

from oslo_config import cfg, iniparser, types

from memlego_plugin.conf.options import GROUPS
from memlego_plugin.errors import InvalidError, suggest
from memlego_plugin.spec.values import parse_number, parse_switch

_SECTION_OF = {opt.name: group for group, opts in reversed(GROUPS.items()) for opt in opts}
_OTHER_NAMES = {
    "pool_mb": ("pool", "size_mb"),
    "host": ("host", "name"),
    "transport_url": ("DEFAULT", "transport_url"),
}
# oslo.messaging reads these itself, and is too slow to import for every command.
_MESSAGING_SECTIONS = ("oslo_messaging_rabbit", "oslo_messaging_notifications", "oslo_concurrency")
_MESSAGING_KEYS = ("control_exchange", "executor_thread_pool_size", "rpc_conn_pool_size")


def lint(path: Path, default_keys: set[str]) -> None:
    """`default_keys` are the options that libraries take from [DEFAULT]."""
    try:
        for section, keys in read_sections(path).items():
            for key, values in keys.items():
                _lint_key(section, key, values, default_keys)
    except InvalidError as error:
        raise InvalidError(f"{path}: {error}") from None


def read_sections(path: Path) -> dict[str, dict[str, list[str]]]:
    sections: dict[str, dict[str, list[str]]] = {}
    try:
        data = path.read_bytes()
        if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InvalidError("starts with a byte-order mark: save it as UTF-8 without one")
        data.decode()
        cfg.ConfigParser(str(path), sections).parse()
    except OSError as error:
        raise InvalidError(f"{error.strerror}: check --config-file") from None
    except UnicodeDecodeError as error:
        raise InvalidError(f"byte {error.start} is not UTF-8: save it as UTF-8") from None
    except iniparser.ParseError as error:
        raise InvalidError(
            f"line {error.lineno}, {error.line!r}: {error.msg}; "
            "write [section] and key = value at the start of a line"
        ) from None
    return sections


def _lint_key(section: str, key: str, values: list[str], default_keys: set[str]) -> None:
    for value in values:
        # Only the comment is shown, as the value may have a password.
        if comment := re.search(r"\s([#;].*)", value):
            raise InvalidError(
                f"[{section}] {key} ends in {comment[1]!r}, which would count as part of its "
                "value: put the comment on a line of its own"
            )
    group = section.lower()
    options = {opt.name: opt for opt in GROUPS.get(group, [])}
    if key in options:
        if len(set(values)) > 1:
            raise InvalidError(f"[{section}] {key} is given as each of {values}: keep one")
        _lint_value(f"[{section}] {key}", options[key], values[0])
        return
    if section == "DEFAULT" and (key in default_keys or key in _MESSAGING_KEYS):
        return
    if group in _MESSAGING_SECTIONS:
        return
    if group not in GROUPS and section != "DEFAULT":
        close = difflib.get_close_matches(group.strip(), [*GROUPS, "default"], n=1)
        fix = suggest(group.strip(), [*GROUPS, *_MESSAGING_SECTIONS, "DEFAULT"])
        fix = "did you mean 'DEFAULT'?" if close == ["default"] else fix
        raise InvalidError(f"unknown section {section!r}: {fix}")
    home, name = _OTHER_NAMES.get(key, (_SECTION_OF.get(key), key))
    if home:
        raise InvalidError(f"unknown key {key!r} in [{section}]: write {name} under [{home}]")
    raise InvalidError(
        f"unknown key {key!r} in [{section}]: {suggest(key, options or default_keys)}"
    )


def _lint_value(label: str, option: cfg.Opt, value: str) -> None:
    if "\n" in value:
        raise InvalidError(f"{label}={value!r} runs on into an indented line: remove the indent")
    if isinstance(option.type, types.Integer) and (value or option.default is not None):
        parse_number(label, value, int(option.type.min or 0), int(option.type.max or 0))
    elif isinstance(option.type, types.Boolean):
        parse_switch(label, value)
    elif choices := getattr(option.type, "choices", None):
        if value.lower().strip("'\"") not in choices:
            raise InvalidError(f"{label}={value[:80]!r} is not known: {suggest(value, choices)}")
    elif str(option.default).startswith("/") and not value.startswith(("/", "$")):
        raise InvalidError(f"{label}={value!r} is not an absolute path: start it with /")
