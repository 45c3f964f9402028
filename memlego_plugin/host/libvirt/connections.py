# SPDX-License-Identifier: Apache-2.0
"""Connections to libvirt, each lent to one call at a time.

Domains cannot share one, as libvirtd serves only five calls at once on each, and a call lasts for
as long as its QEMU hangs. Nor should each have its own: every call wakes libvirt's event loop, at
both ends, and that polls every connection.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import libvirt

CALLS_AT_ONCE = 8
# A call that takes longer no longer counts among those.
PATIENCE_S = 0.1
IDLE_S = 60.0


def is_out_of_reach(error: libvirt.libvirtError) -> bool:
    return error.get_error_domain() in (libvirt.VIR_FROM_RPC, libvirt.VIR_FROM_REMOTE)


class Line:
    """A connection, and the domains that were looked up on it."""

    def __init__(self, uri: str) -> None:
        self.connection = libvirt.open(uri)
        self._domains: dict[str, libvirt.virDomain] = {}
        self.returned_at = 0.0

    def domain(self, uuid: str, afresh: bool) -> libvirt.virDomain:
        """Only one that is looked up `afresh` has the right ID."""
        if afresh or uuid not in self._domains:
            self._domains[uuid] = self.connection.lookupByUUIDString(uuid)
        return self._domains[uuid]

    def close(self) -> None:
        self._domains.clear()
        with suppress(libvirt.libvirtError):
            self.connection.close()


class Connections:
    """Safe to use from many threads."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._queue = threading.Lock()
        self._changed = threading.Condition()
        self._began_at: dict[object, float] = {}
        """Of the calls that count, the oldest first."""
        self._idle: deque[Line] = deque()
        """The last to be returned is the first to be lent, so that a surplus grows old."""

    @contextmanager
    def line(self) -> Iterator[Line]:
        with self._turn(), self._line() as line:
            yield line

    @contextmanager
    def domain(self, uuid: str, afresh: bool) -> Iterator[libvirt.virDomain]:
        with self.line() as line:
            yield line.domain(uuid, afresh)

    def close_idle(self) -> None:
        """That also forgets the domains that are gone."""
        with self._changed:
            lines, self._idle = self._idle, deque()
        for line in lines:
            line.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Without turns, a host's watchers would all open a connection when they woke together."""
        call = object()
        with self._queue, self._changed:
            if len(self._began_at) == CALLS_AT_ONCE:
                oldest, began_at = next(iter(self._began_at.items()))
                if not self._changed.wait(began_at + PATIENCE_S - time.monotonic()):
                    self._began_at.pop(oldest, None)
            self._began_at[call] = time.monotonic()
        try:
            yield
        finally:
            with self._changed:
                if self._began_at.pop(call, None) is not None:
                    self._changed.notify()

    @contextmanager
    def _line(self) -> Iterator[Line]:
        line, is_sound = self._take(), True
        try:
            yield line
        except libvirt.libvirtError as error:
            is_sound = not is_out_of_reach(error)
            raise
        finally:
            if is_sound:
                self._put_back(line)
            else:
                line.close()

    def _take(self) -> Line:
        while True:
            with self._changed:
                line = self._idle.pop() if self._idle else None
            if not line:
                return Line(self._uri)
            if line.connection.isAlive():
                return line
            line.close()

    def _put_back(self, line: Line) -> None:
        line.returned_at = now = time.monotonic()
        with self._changed:
            is_old = self._idle and now - self._idle[0].returned_at > IDLE_S
            old = self._idle.popleft() if is_old else None
            self._idle.append(line)
        if old:
            old.close()
