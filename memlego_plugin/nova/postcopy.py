# SPDX-License-Identifier: Apache-2.0
"""Turning post-copy off for one migration.

It punches holes in the window on the destination, and is untested with burst.
nova keeps its migration flags on the driver, where every migration reads them.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import libvirt

_thread = threading.local()


class Flags:
    """Stands in for one of those attributes."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, driver: object, flags: int) -> None:
        vars(driver)[self._name] = flags

    def __get__(self, driver: object, owner: type) -> int:
        flags: int = vars(driver)[self._name] if driver else 0
        return flags & ~libvirt.VIR_MIGRATE_POSTCOPY if getattr(_thread, "off", False) else flags


@contextmanager
def off(if_so: bool) -> Iterator[None]:
    """For this thread."""
    _thread.off = if_so
    try:
        yield
    finally:
        _thread.off = False
