# SPDX-License-Identifier: Apache-2.0
"""Whether the nova underneath is one that the driver's overrides fit."""

import inspect
import logging
from collections.abc import Callable
from typing import TypeVar

from memlego_plugin.errors import InvalidError

LOG = logging.getLogger("nova.virt.memlego")

RELEASES = range(29, 35)

_Method = TypeVar("_Method", bound=Callable[..., object])


def check(driver: type, base: type, nova_version: str) -> None:
    """Each override names the leading parameters that it uses, and passes the rest on."""
    known = f"{RELEASES[0]} to {RELEASES[-1]}"
    for name, override in vars(driver).items():
        if inspect.isfunction(override) and getattr(override, "overrides", False):
            ours, theirs = _leading(override), getattr(base, name, None)
            if theirs is None or _leading(theirs)[: len(ours)] != ours:
                found = f"takes {_leading(theirs)}" if theirs else "is gone"
                raise InvalidError(
                    f"MemLego's driver does not fit nova {nova_version}, where {name} {found} "
                    f"and should begin with {ours}: upgrade MemLego, or use nova {known}"
                )
    if nova_version.partition(".")[0] not in map(str, RELEASES):
        LOG.warning("MemLego supports nova %s, and this is %s", known, nova_version)


def overrides(method: _Method) -> _Method:
    """Mark a method for `check`."""
    vars(method)["overrides"] = True
    return method


def _leading(function: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
