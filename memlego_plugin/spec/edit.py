# SPDX-License-Identifier: Apache-2.0
"""Changing some of a spec's keys, as 'memlego domain set' does."""

from collections.abc import Iterable
from dataclasses import replace

from memlego_plugin.errors import InvalidError
from memlego_plugin.spec.group import Group, parse_name
from memlego_plugin.spec.model import KEYS, Spec, parse_disks
from memlego_plugin.spec.values import parse_keys


def edited(old: Spec | None, pairs: Iterable[tuple[str, str]]) -> Spec:
    """Keys left out keep their values."""
    keys = parse_keys(pairs, (*KEYS, "trust_group", "cache_disks"))
    group, disks = keys.pop("trust_group", None), keys.pop("cache_disks", None)
    spec = Spec.parse({**(old.to_keys() if old else {}), **keys}.items())
    if old:
        spec = replace(spec, **{key: value for key, value in vars(old).items() if key not in KEYS})
    if group is not None:
        spec = _in_group(spec, parse_name("trust_group", group))
    return spec if disks is None else _caching(spec, parse_disks("cache_disks", disks))


def _in_group(spec: Spec, name: str | None) -> Spec:
    if name and not spec.pipe:
        raise InvalidError(f"trust_group={name!r} needs the pipe brick: add --pipe true")
    if name and spec.group and spec.group.project:
        raise InvalidError(
            f"trust_group={name!r} is for nova to set on this guest: "
            "change the server's memlego_trust_group"
        )
    return replace(spec, group=Group(name) if name else None, networks=())


def _caching(spec: Spec, disks: tuple[str, ...]) -> Spec:
    if disks and not spec.cache_mb:
        raise InvalidError(f"cache_disks={','.join(disks)} needs the cache brick: add --cache-mb N")
    return replace(spec, cache_disks=disks)
