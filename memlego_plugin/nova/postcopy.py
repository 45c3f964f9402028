# SPDX-License-Identifier: Apache-2.0
"""Using auto-converge in place of post-copy, for one migration.

Post-copy punches holes in the window on the destination, and is untested with burst. Where it is
permitted, nova leaves auto-converge off, and with neither a busy instance would never arrive.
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
        if getattr(_thread, "off", False) and flags & libvirt.VIR_MIGRATE_POSTCOPY:
            return int(flags ^ libvirt.VIR_MIGRATE_POSTCOPY | libvirt.VIR_MIGRATE_AUTO_CONVERGE)
        return flags


@contextmanager
def off(if_so: bool) -> Iterator[None]:
    """For this thread."""
    _thread.off = if_so
    try:
        yield
    finally:
        _thread.off = False
