# SPDX-License-Identifier: Apache-2.0
"""The guest's end of the channel: what memlego-guestd and memlego.ko do with their chunks."""

import asyncio
import itertools
import struct

from memlego_plugin import chunks
from memlego_plugin.bricks.cache.messages import CACHE, CacheStatus, Caching
from memlego_plugin.bricks.demand.messages import TERMS, PressureFlag
from memlego_plugin.host.channel import protocol
from tests import wire
from tests.unit.stateful.clock import Delayed

_serials = itertools.count(1)


def members(chunk_set):
    return [chunk for start, end in chunks.to_runs(chunk_set) for chunk in range(start, end)]


class GuestOs:
    """All of it is in the guest's RAM, and so in a saved image."""

    def __init__(self):
        self.use_mb = 100
        self.want = self.cache_want = 0
        self.data = {}
        """What it has written to each chunk that it holds as swap."""
        self.cache = self.limit = 0
        self.has_daemon = True
        self.forget()

    def forget(self):
        """What only the daemon knew."""
        self.token, self.has_terms, self.offered_cache = 0, False, 0

    @property
    def held(self):
        return sum(1 << chunk for chunk in self.data) | self.cache

    def take(self, message, qemu):
        kind, payload = message[9], message[wire.HEADER_BYTES :]
        if kind == TERMS:
            self.has_terms = True
        elif kind == CACHE:
            window_mb, _, count, _ = struct.unpack_from("<IIII", payload)
            self.offered_cache = chunks.last(count, window_mb // chunks.CHUNK_MB)
        elif kind == protocol.OFFER:
            self.token, _, _, self.limit = struct.unpack_from("<QIII", payload)
            granted = members(int.from_bytes(payload[24:], "little"))
            for chunk in granted if qemu.window else ():
                assert chunk not in self.data, f"chunk {chunk} is granted twice"
                assert not qemu.window.pages.get(chunk), f"chunk {chunk} is granted with old data"
                self.data[chunk] = qemu.window.pages[chunk] = next(_serials)
            self.cache, self.offered_cache = self.offered_cache * bool(qemu.window), 0
            assert not self.cache & sum(1 << c for c in self.data), "its cache is over its swap"

    def give_back(self, dice):
        """A few chunks at a time, as their pages have to go to the disk first."""
        for _ in range(min(3, len(self.data) - min(self.want, self.limit))):
            del self.data[dice.choice(sorted(self.data))]

    def report(self, qemu):
        flags = PressureFlag.CAN_BURST | PressureFlag.HAS_TERMS * self.has_terms
        free_mb = qemu.free_mb
        sizes = {"ballooned_mb": qemu.ram_mb - qemu.current_mb, "burst_mb": qemu.plugged_mb}
        caching = struct.pack("<III", CacheStatus.READY, 0, self.cache_want).ljust(64, b"\0")
        return (
            wire.report(self.token, want=self.want * bool(qemu.window), held=self.held)
            + wire.pressure(flags, free_mb=free_mb, available_mb=free_mb, swap_free_mb=999, **sizes)
            + protocol.frame(Caching.KIND, caching)
        )


class Port(asyncio.Protocol):
    """QEMU's virtio-serial port. Messages are late, and wait while the guest does not run."""

    def __init__(self, qemu, delay_s):
        self._qemu = qemu
        self._down, self._up = Delayed(delay_s), Delayed(delay_s)
        self._buffer = b""
        self.transport = None
        self.unread = []

    def connection_made(self, transport):
        self.transport, self._buffer = transport, b""

    def data_received(self, data):
        self._buffer += data
        while self._buffer:
            end = wire.HEADER_BYTES + int.from_bytes(self._buffer[10:12], "little")
            self._down.later(self._arrive, self._buffer[:end])
            self._buffer = self._buffer[end:]

    def _arrive(self, message):
        self.unread.append(message)
        self.read()

    def read(self):
        if self.unread and self._qemu.runs and self._qemu.os.has_daemon:
            while self.unread:
                self._qemu.os.take(self.unread.pop(0), self._qemu)
            self.report()

    def report(self):
        self._up.later(self._write, self._qemu.os.report(self._qemu))

    def _write(self, data):
        if self.transport and not self.transport.is_closing():
            self.transport.write(data)
