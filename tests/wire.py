# SPDX-License-Identifier: Apache-2.0
"""The guest's half of the protocol, for tests that play a daemon."""

import struct

from memlego_plugin.bricks.demand.messages import Pressure
from memlego_plugin.host.channel import protocol
from memlego_plugin.host.channel.protocol import Decoder, Offer, Report, SwapStatus
from memlego_plugin.service.bricks import BRICKS

HEADER_BYTES = 12


def decoder():
    """As the agent has it."""
    return Decoder(brick.receives for brick in BRICKS if brick.receives)


def report(token=0, status=SwapStatus.ON, want=0, stored=0, held=0, error=0):
    fields = struct.pack("<QIIIIQQ", token, status, error, want, stored, 0, 0)
    return protocol.frame(Report.KIND, fields + held.to_bytes(-(-held.bit_length() // 8), "little"))


def pressure(flags, **figures):
    fields = vars(Pressure(flags, **figures)).values()
    return protocol.frame(Pressure.KIND, struct.pack("<15I", *fields))


def read_offer(stream):
    """None at the end of the stream."""
    header = stream.read(HEADER_BYTES)
    if not header:
        return None
    assert header.startswith(protocol.MAGIC), header
    payload = stream.read(int.from_bytes(header[-2:], "little"))
    return Offer(*struct.unpack_from("<QIII", payload), int.from_bytes(payload[24:], "little"))
