# SPDX-License-Identifier: Apache-2.0
"""From our errors to the exceptions that make nova do the right thing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nova import exception

from memlego_plugin.errors import MemLegoError


class Refused(exception.NovaException):
    msg_fmt = "%(reason)s"
    code = 409


def rolled_back(reason: str) -> Any:
    """nova records the reason, and leaves the instance in the state that it had."""
    return exception.InstanceFaultRollback(Refused(reason=reason))


@contextmanager
def refusing(to_nova: Callable[..., Exception] = Refused, **fields: object) -> Iterator[None]:
    try:
        yield
    except MemLegoError as error:
        raise to_nova(reason=f"MemLego: {error}", **fields) from error
