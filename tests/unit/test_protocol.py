# SPDX-License-Identifier: Apache-2.0
import asyncio
import random
import struct
import subprocess
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memlego_plugin import chunks
from memlego_plugin.bricks.cache.messages import (
    CACHE,
    MAX_DISKS,
    Borrowing,
    CacheOffer,
    CacheStatus,
    Caching,
    OfferedDisk,
    RemoteOffer,
)
from memlego_plugin.bricks.demand.messages import TERMS, Pressure, PressureFlag, Terms, TermsFlag
from memlego_plugin.bricks.pipe import doorbell_server
from memlego_plugin.bricks.pipe.messages import MAX_LINKS, PeerLink, PeerTable, Pipes, PipeStatus
from memlego_plugin.bundle.sources import SOURCES
from memlego_plugin.host.channel import protocol
from memlego_plugin.host.channel.connection import MESSAGE_BURST, Channel
from memlego_plugin.host.channel.protocol import Offer, ProtocolError, Report, SwapStatus
from memlego_plugin.host.libvirt.disk_address import ADDRESS_BYTES
from memlego_plugin.host.libvirt.disk_xml import SERIAL_BYTES
from memlego_plugin.spec import group
from tests import fuzz, wire

OFFERS = st.builds(
    Offer,
    token=st.integers(1, 2**64 - 1),
    window_mb=st.integers(0, 2**32 - 1),
    swap_chunks=st.integers(0, 2**32 - 1),
    limit=st.integers(0, chunks.MAX_CHUNKS),
    grant=st.sets(st.integers(0, chunks.MAX_CHUNKS - 1)).map(lambda s: sum(1 << n for n in s)),
)


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    program = tmp_path_factory.mktemp("twin") / "twin"
    sources = [Path(__file__).with_name("frame_twin.c"), SOURCES / "daemon/core/frame.c"]
    sources.append(SOURCES / "daemon/cache/disk_address.c")
    flags = ["-Wall", "-Wextra", "-Werror", "-fsanitize=address,undefined,bounds-strict"]
    flags += ["-fno-sanitize-recover=all", f"-I{SOURCES}/daemon", f"-I{SOURCES}/include"]
    subprocess.run(["cc", *flags, "-o", program, *sources], check=True)
    return program


def through(twin, data):
    output = subprocess.run([twin], input=data, capture_output=True, check=True).stdout
    return list(wire.decoder().feed(output))


def echo(offer):
    status, stored = SwapStatus.NO_DISK, offer.grant & 1
    sizes = offer.window_mb, offer.swap_chunks
    return Report(offer.token, status, 16, offer.limit, stored, *sizes, offer.grant)


def test_c_and_python_agree_on_the_constants(twin):
    lines = subprocess.check_output([twin, "constants"], text=True).splitlines()
    assert dict(line.removeprefix("MEMLEGO_").split() for line in lines) == {
        "PORT_NAME": protocol.PORT_NAME,
        "MAX_PAYLOAD": str(protocol.MAX_PAYLOAD),
        "MAX_CHUNKS": str(chunks.MAX_CHUNKS),
        "CHUNK_SHIFT": str(chunks.CHUNK_BYTES.bit_length() - 1),
        **{f"SWAP_{status.name}": str(status.value) for status in SwapStatus},
        **{f"TERMS_{flag.name}": str(flag.value) for flag in TermsFlag},
        **{f"PRESSURE_{flag.name}": str(flag.value) for flag in PressureFlag},
        **{f"PIPE_{status.name}": str(status.value) for status in PipeStatus},
        **{f"CACHE_{status.name}": str(status.value) for status in CacheStatus},
        "MAX_DISKS": str(MAX_DISKS),
        "SERIAL_BYTES": str(SERIAL_BYTES),
        "ADDRESS_BYTES": str(ADDRESS_BYTES),
        "MAX_LINKS": str(MAX_LINKS),
        "SLOTS": str(group.MOST_MEMBERS),
        "FIRST_PEER": str(doorbell_server.FIRST_PEER),
        "VECTORS": str(group.VECTORS),
        "HEADER_BYTES": str(doorbell_server.HEADER_BYTES),
        "LAST_PAGE": str(doorbell_server.HEADER_BYTES - 4096),
        "MOST_REGION_MB": str(group.MOST_REGION_MB),
    }


@pytest.mark.parametrize("count", [1, MAX_LINKS])
def test_c_and_python_agree_on_peer_tables_and_pipes(twin, count):
    peers = PeerTable(True, 64, 7, (PeerLink(b"\1\0\0\0\0\2", b"\3\0\0\0\0\4", 31, 99),) * count)
    addresses = 2 << 40 | 1, 4 << 40 | 3
    expected = Pipes(PipeStatus.NO_MODULE, 65, peers.token, 64, 7, count, 31, 99, *addresses, 1, 2)
    assert through(twin, peers.encode()) == [expected]


@pytest.mark.parametrize("count", [1, MAX_DISKS])
def test_c_and_python_agree_on_the_cache(twin, count):
    disk = OfferedDisk("s" * 19 + "z", True, "l" * 19 + "y", "a" * 46 + "x", True)
    figures = 64, 512, ord("z"), count, 1, ord("y"), ord("x"), 3, 4
    expected = Caching(CacheStatus.NO_DISK, 19, 200, 7, *figures, remote=Borrowing(has_ended=0))
    assert through(twin, CacheOffer(512, 200, 64, (disk,) * count, 7).encode()) == [expected]


def test_c_and_python_agree_on_the_remote_cache(twin):
    (said,) = through(twin, RemoteOffer(1 << 62, 4096).encode())
    assert said.remote == Borrowing(1 << 62, 1, 5, 4096, 6, 7, 8, 9, 10)


def test_each_end_serves_one_that_knows_disks_only_by_serial(twin):
    def by_serial(disk_seq):
        fields = struct.pack("<IIII20sI", 512, 200, 64, disk_seq, b"s" * 19 + b"z", 1)
        return protocol.frame(CACHE, fields)

    (said,) = through(twin, by_serial(0))
    assert (said.disks, said.stored_blocks, said.hits, said.misses) == (1, ord("z"), ord("z"), 0)
    disks = (
        OfferedDisk("", True, "memlego-vda", "00/03.0", False),
        OfferedDisk("s" * 19 + "z", True, "s" * 19 + "z", "00/04.0", True),
    )
    assert CacheOffer(512, 200, 64, disks, 7).encode().endswith(by_serial(7))


@pytest.mark.parametrize(
    ("path", "address"),
    [
        ("pci0000:00/0000:00:1f.0/virtio1/block/vda", "00/1f.0"),
        ("pci0000:fe/0000:fe:00.0/0000:ff:01.2/virtio12/block/vdb", "fe/00.0/01.2"),
        (
            "pci0000:00/0000:00:05.0/virtio2/host3/target3:0:2/3:0:2:16684/block/sda",
            "00/05.0/0:2:300",
        ),
        ("pci0000:00/0000:00:05.0/host0/target0:0:1/0:0:1:0/block/sda", "00/05.0/0:1:0"),
        ("pci0000:00/0000:00:1f.2/ata1/host0/target0:0:0/0:0:0:0/block/sda", ""),
        ("pci0000:00/0000:00:05.0/host0/port-0:0/end_device-0:0/target0:0:0/0:0:0:0/block/sda", ""),
        ("pci0000:00/0000:00:04.0/nvme/nvme0/nvme0n1", ""),
        ("pci0001:00/0001:00:04.0/virtio1/block/vda", ""),
        ("pci0000:00" + "/0000:00:04.0" * 10 + "/virtio1/block/vda", ""),
        ("platform/host2/session1/target2:0:0/2:0:0:1/block/sdb", ""),
        ("virtual/block/loop0", ""),
    ],
)
def test_the_daemon_has_an_address_only_for_a_virtio_or_scsi_disk_on_pci(twin, path, address):
    output = subprocess.check_output([twin, "address", f"../devices/{path}"], text=True)
    assert output == f"{address}\n"


@settings(max_examples=50)
@given(st.lists(OFFERS, max_size=4))
def test_c_and_python_agree_on_every_field(twin, offers):
    assert through(twin, b"".join(o.encode() for o in offers)) == [echo(o) for o in offers]


@settings(max_examples=50)
@given(OFFERS, st.integers(1, 35), st.binary(max_size=100))
def test_the_daemon_finds_its_place_after_a_torn_frame(twin, offer, cut, noise):
    later = protocol.frame(99, b"from a later release")
    padding = bytes(protocol.MAX_PAYLOAD)
    stream = offer.encode()[cut:] + noise + offer.encode()[:11] + later + offer.encode() + padding
    assert through(twin, stream) == [echo(offer)]


def test_c_and_python_agree_on_terms_and_pressure_and_allow_for_more_fields(twin):
    terms = Terms(TermsFlag(9), 70_000, 3000, 15, 20, 1, 2, 3).encode()
    earlier = protocol.frame(TERMS, terms[wire.HEADER_BYTES : -12])
    later = protocol.frame(TERMS, terms[wire.HEADER_BYTES :] + b"more")
    expected = Pressure(PressureFlag(9), 70_000, 3000, 15, 20, *range(1, 11))
    assert through(twin, terms + later + earlier) == [
        expected,
        expected,
        replace(expected, swap_free_mb=0, hot_anon_mb=0, hot_file_mb=0),
    ]
    longer = protocol.frame(Pressure.KIND, b"\x01\x00\x00\x80" + bytes(60))
    assert list(wire.decoder().feed(longer)) == [Pressure(PressureFlag.HAS_TERMS)]


@pytest.mark.parametrize("seed", range(4))
def test_the_daemons_parser_survives_fuzzing_under_sanitizers(twin, seed):
    offer = Offer(1, 2, 3, 4, 5).encode()
    # A torn frame takes up to that much of what follows for its own.
    data = fuzz.stream(random.Random(seed), 1500) + bytes(protocol.MAX_PAYLOAD) + offer
    output, alone = (
        subprocess.run([twin], input=each, capture_output=True, check=True).stdout
        for each in (data, offer)
    )
    assert output.count(protocol.MAGIC) > 100
    assert output.endswith(alone)


def test_the_agents_parser_gives_only_messages_or_protocol_errors_under_fuzzing():
    dice, kinds = random.Random(0), set()
    for _ in range(10_000):
        decoder, data = wire.decoder(), fuzz.stream(dice, 3)
        size = 1 + len(data) // dice.randint(1, 12)
        try:
            for at in range(0, len(data), size):
                kinds |= {type(message) for message in decoder.feed(data[at : at + size])}
        except ProtocolError:
            kinds.add(ProtocolError)
    assert kinds == {Report, Pressure, Pipes, Caching, protocol.Fetch, type(None), ProtocolError}


def test_wire_format_1():
    checked = bytes.fromhex("01 01 1a00 0807060504030201 00010000 80000000 09000000 00000000 0105")
    expected = b"MLGO" + zlib.crc32(checked).to_bytes(4, "little") + checked
    assert Offer(0x0102030405060708, 256, 128, 9, 0b101_0000_0001).encode() == expected


@given(st.integers(1, 60), st.integers(0, 44))
def test_reports_survive_any_chopping_and_a_torn_start(size, torn):
    frames = [wire.report(token, want=3, held=1 << 40) for token in (1, 2, 3)]
    stream = frames[0][torn + 1 :] + frames[1] + protocol.frame(99, b"new") + frames[2]
    decoder = wire.decoder()
    got = [r for at in range(0, len(stream), size) for r in decoder.feed(stream[at : at + size])]
    assert [report and report.token for report in got] == [2, None, 3]


@given(st.lists(st.binary(max_size=80) | st.sampled_from([b"MLGO", wire.report()]), max_size=20))
def test_any_bytes_give_sound_reports_or_a_protocol_error(pieces):
    decoder = wire.decoder()
    with suppress(ProtocolError):
        for piece in pieces:
            assert all(report.held == 0 for report in decoder.feed(piece))


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (bytes(9000), "bytes of garbage"),
        (b"MLGO\0\0\0\0\1\2\4\0" * 1000, "bytes of garbage"),
        (protocol.frame(Report.KIND, bytes(9000)), "9000 bytes, over the 8192"),
        (protocol.frame(Report.KIND, bytes(5000)), "a report of 5000 bytes"),
        (protocol.frame(Report.KIND, b"short"), "a report of 5 bytes"),
        (protocol.frame(Report.KIND, bytes(40), version=2), "version 2"),
        (protocol.frame(Pipes.KIND, b"short"), "pipe figures of 5 bytes"),
        (protocol.frame(Pipes.KIND, b"\x09" + bytes(63)), "pipe figures with status 9"),
        (protocol.frame(Pressure.KIND, b"short"), "figures of 5 bytes"),
        (wire.report(status=77), "status 77"),
        (wire.report(error=2**31), "error 2147483648"),
        (wire.report(want=2**32 - 1), "absurd"),
        (wire.report(stored=513, held=1), "absurd"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_no_daemon_sends_is_refused(data, complaint):
    with pytest.raises(ProtocolError, match=complaint):
        list(wire.decoder().feed(data))


def test_a_flood_ends_the_channel(tmp_path):
    async def flood():
        async def guest(_, writer):
            writer.write(wire.report() * 5 * MESSAGE_BURST)

        news = asyncio.Event()
        channel = Channel(news.set)
        async with await asyncio.start_unix_server(guest, tmp_path / "s"), asyncio.timeout(30):
            await channel.connect(tmp_path / "s")
            while True:
                await news.wait()
                news.clear()
                channel.check()

    with pytest.raises(ProtocolError, match="messages a second"):
        asyncio.run(flood())
