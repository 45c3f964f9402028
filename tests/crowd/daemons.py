# SPDX-License-Identifier: Apache-2.0
"""Simulated guests' daemons on real sockets, at the pace of agent/daemon/core/channel.c."""

import asyncio
import random
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path

import libvirt

from memlego_plugin.bricks.demand.messages import TERMS, PressureFlag
from memlego_plugin.bricks.pipe.messages import Pipes
from memlego_plugin.host.channel import protocol
from memlego_plugin.host.channel.protocol import SwapStatus
from tests import wire
from tests.crowd.agent import shared_use

_HEARTBEAT_S = 2, 8
_NEWS_MB = 16
_LOOK_S = 0.1
_ASK_GAP_S = 0.25
_CREDIT_CHUNKS = 1


class Daemon:
    def __init__(self, domain, use_mb):
        self._domain, self._index, self._use_mb = domain, int(domain.name()[1:]), use_mb
        self._ram_mb = domain.maxMemory() >> 10
        self._writer = None
        self._token = self._held = 0
        self._has_terms = self._swaps = False
        self._told, self._told_at = (0, 0), 0.0
        self._beat_at = self._gap_s = 0.0

    async def converse(self, reader, writer):
        self._writer = writer
        self._beat_at = time.monotonic() + random.uniform(0, _HEARTBEAT_S[0])
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                header = await reader.readexactly(wire.HEADER_BYTES)
                self._hear(header[9], await reader.readexactly(header[10] | header[11] << 8))
        self._writer = None

    def look(self, now):
        if not self._writer:
            return
        size_mb, use_mb = self._told[0], self._use_mb[self._index]
        asks = use_mb > 0.85 * size_mb and size_mb < self._ram_mb
        if now >= self._beat_at:
            self._gap_s = min(max(2 * self._gap_s, _HEARTBEAT_S[0]), _HEARTBEAT_S[1])
            self._beat_at = now + self._gap_s
            self._tell_pressure()
            self._tell_swap()
            self._writer.write(protocol.frame(Pipes.KIND, bytes(64)))
        elif abs(use_mb - self._told[1]) >= _NEWS_MB or (asks and now > self._told_at + _ASK_GAP_S):
            self._tell_pressure()

    def notice_balloon(self):
        if self._writer and abs((self._domain.info()[2] >> 10) - self._told[0]) >= _NEWS_MB:
            self._tell_pressure()

    def _hear(self, kind, payload):
        if kind == protocol.OFFER:
            self._token, _, chunks, limit = struct.unpack_from("<QIII", payload)
            self._held = (self._held | int.from_bytes(payload[24:], "little")) * bool(limit)
            self._swaps = bool(chunks)
            self._tell_swap()
        elif kind == TERMS and not self._has_terms:
            self._has_terms = True
            self._tell_pressure()

    def _tell_swap(self):
        status = SwapStatus.ON if self._swaps else SwapStatus.OFF
        self._writer.write(
            wire.report(self._token, status, _CREDIT_CHUNKS * self._swaps, 0, self._held)
        )

    def _tell_pressure(self):
        size_mb, use_mb = self._told = self._domain.info()[2] >> 10, self._use_mb[self._index]
        self._told_at, free_mb = time.monotonic(), max(0, size_mb - use_mb)
        flags = PressureFlag.HAS_PSI | PressureFlag.SCANNED
        flags |= PressureFlag.HAS_TERMS * self._has_terms
        flags |= PressureFlag.ASKS * (free_mb < 0.15 * size_mb and size_mb < self._ram_mb)
        figures = {"free_mb": free_mb, "available_mb": free_mb, "hot_anon_mb": size_mb - free_mb}
        figures["refault_kb_s"] = 1024 * max(0, use_mb - size_mb)
        figures["stall_percent"] = 50 * (use_mb > size_mb)
        self._writer.write(wire.pressure(flags, ballooned_mb=self._ram_mb - size_mb, **figures))


async def _serve(uri, directory):
    use_mb, daemons = shared_use(directory / "use"), []
    for domain in libvirt.open(uri).listAllDomains():
        daemons.append(Daemon(domain, use_mb))
        await asyncio.start_unix_server(daemons[-1].converse, directory / domain.name())
    turn = 0
    while True:
        await asyncio.sleep(_LOOK_S)
        now, turn = time.monotonic(), (turn + 1) % max(10, len(daemons) // 40)
        for daemon in daemons:
            daemon.look(now)
        for daemon in daemons[turn :: max(10, len(daemons) // 40)]:
            daemon.notice_balloon()


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], Path(sys.argv[2])))
