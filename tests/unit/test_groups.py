# SPDX-License-Identifier: Apache-2.0
"""Trust groups' names and XML, and the doorbell server with a stand-in for QEMU."""

import mmap
import os
import signal
import socket
import struct
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pytest

from memlego_plugin.bricks.pipe import doorbell_server
from memlego_plugin.bricks.pipe.doorbell_client import DoorbellClient
from memlego_plugin.errors import InvalidError, MemLegoError
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.region_xml import Device
from memlego_plugin.spec import Spec, flavor
from memlego_plugin.spec.group import MOST_MEMBERS, Group

KEY = "memlego_trust_group"
DB = Group("db", "project")
XML = """<domain><name>g</name><uuid>00000000-0000-0000-0000-000000000001</uuid>
<memory unit='M'>256</memory><os><type machine='pc-q35-7.2'>hvm</type></os><devices>
<interface><mac address='52:54:00:00:00:01'/><source bridge='br0'/></interface>
<interface><mac address='52:54:00:00:00:02'/><source bridge='br0'/><vlan><tag id='7'/></vlan>
</interface>
<interface><mac address='52:54:00:00:00:03'/><source bridge='br0'/><link state='down'/></interface>
<interface><mac address='52:54:00:00:00:04'/><source bridge='br0'/><port isolated='yes'/>
</interface><memballoon model='virtio'/></devices></domain>"""


@pytest.mark.parametrize(
    ("metadata", "image", "name"),
    [
        ({}, {"os_distro": "x"}, None),
        ({}, {KEY: "db"}, "db"),
        ({" MemLego-Trust-Group": "\ufeff Web.1\r\n"}, {KEY: "db"}, "web.1"),
        ({KEY: ""}, {KEY: "db"}, None),
    ],
)
def test_the_servers_word_counts_over_the_images(metadata, image, name):
    assert flavor.group_name(metadata, image) == name


@pytest.mark.parametrize("name", ["a b", "../x", "-x", "x" * 65, "é", "a\x1b[2J"])
def test_a_bad_name_is_refused_with_the_rule(name):
    with pytest.raises(InvalidError, match="is not a trust group's name: use up to 64"):
        flavor.group_name({KEY: name}, {})


def test_a_group_takes_the_flavors_consent_and_the_image_can_withhold_it():
    ceiling = Spec.parse([("min_mb", "64"), ("Pipe", " TRUE ")])
    assert flavor.extra_specs(ceiling)["trait:CUSTOM_MEMLEGO_PIPE"] == "required"
    assert flavor.resolve(ceiling, {}).pipe
    for properties in ({"memlego_disable": "pipe"}, {"memlego_agent": "none"}):
        assert not replace(flavor.resolve(ceiling, properties), group=DB).member_of


def test_a_q35_machine_gets_one_bridge_with_room_for_a_region_beside_its_window():
    xml = domain_xml.with_spec(XML, Spec(64, pipe=True))
    xml = domain_xml.with_spec(xml, Spec(64, swap_mb=1024, pipe=True))
    assert (xml.count('model="pci-bridge"'), xml.count("pref64-reserve")) == (1, 1)
    assert f'value="{12 << 30}"' in xml
    large = domain_xml.with_spec(xml, Spec(64, swap_mb=16 << 10, pipe=True))
    assert f'value="{18 << 30}"' in large
    assert "override" not in domain_xml.with_spec(xml, None)
    assert "pci" not in domain_xml.with_spec(XML.replace("q35", "i440fx"), Spec(64, pipe=True))


def test_networks_are_bridges_and_tags_unless_nova_names_them():
    plain = Spec(64, pipe=True, group=Group("db"))
    xml = domain_xml.with_spec(XML, plain)
    assert domain_xml.parse(xml).networks == {
        "52:54:00:00:00:01": "br0",
        "52:54:00:00:00:02": "br0 7",
    }
    named = (("52:54:00:00:00:02", "<red>"), ("52:54:00:00:00:09", "detached"))
    domain = domain_xml.parse(domain_xml.with_spec(XML, replace(plain, group=DB, networks=named)))
    assert (domain.spec.group, domain.networks) == (DB, dict(named[:1]))


def test_the_region_is_known_by_its_name_and_never_stays_in_a_definition():
    device = Device("0123456789abcdef", 32)
    live = XML.replace("</devices>", f"{device.xml(Path('/run/<x>'), 6)}</devices>")
    assert domain_xml.parse(live).region == device
    for xml in (domain_xml.without_region(live), domain_xml.with_spec(live, Spec(64))):
        assert "shmem" not in xml


class Qemu:
    def __init__(self, membership):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(membership.path))
        told = [socket.recv_fds(self.socket, 8, 1) for _ in range(3 + 2 * MOST_MEMBERS)]
        self.numbers = [struct.unpack("<q", data)[0] for data, *_ in told]
        fds = [fd for _, some, *_ in told for fd in some]
        self.memory = mmap.mmap(fds[0], 0)
        for fd in fds:
            os.close(fd)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def memberships():
    # pytest's own are too long for a socket's path.
    with tempfile.TemporaryDirectory() as directory:
        memberships = DoorbellClient(Path(directory))
        yield memberships
        memberships._server.kill()
        memberships._server.wait()


def offer(memberships, uuid, group=DB):
    return memberships.offer(uuid, group, 8, os.getpid(), (os.getuid(), os.getgid()))


def test_a_region_is_one_projects_and_is_erased_after_its_last_member(memberships):
    offered = [
        offer(memberships, "a"),
        offer(memberships, "b"),
        offer(memberships, "c", Group("db", "other")),
    ]
    a, b, c = map(Qemu, offered)
    assert b.numbers[:5] == [
        0,
        doorbell_server.FIRST_PEER + 1,
        -1,
        *[doorbell_server.FIRST_PEER] * 2,
    ]
    assert b.numbers[-2:] == [doorbell_server.FIRST_PEER + 1] * 2
    a.memory[:] = b"x" * (8 << 20)
    assert (b.memory[-1:], c.memory[:].count(0)) == (b"x", 8 << 20)

    a.socket.close()
    until(lambda: memberships.taken() == {"b", "c"})
    assert (
        b.memory[: doorbell_server.HEADER_BYTES + 1] == bytes(doorbell_server.HEADER_BYTES) + b"x"
    )
    b.socket.close()
    until(lambda: memberships.taken() == {"c"})
    assert b.memory[:].count(0) == 8 << 20
    assert offer(memberships, "a").device != offered[0].device


def test_a_membership_is_for_one_qemu_and_a_group_has_only_so_many(memberships):
    first, *_ = (offer(memberships, str(number)) for number in range(MOST_MEMBERS))
    with pytest.raises(MemLegoError, match="has 32 members on this host"):
        offer(memberships, "one more")
    with Qemu(first).socket, pytest.raises(FileNotFoundError):
        Qemu(first)
    memberships.withdraw("5")
    until(lambda: "0" not in memberships.taken())
    assert [offer(memberships, uuid).slot for uuid in "xy"] == [0, 5]


def test_the_server_outlives_an_agent_and_a_killed_one_is_replaced(memberships):
    membership = offer(memberships, "a")
    memberships._socket.close()
    memberships._socket = None
    assert memberships.find("a") == membership
    memberships._server.send_signal(signal.SIGKILL)
    memberships._server.wait()
    assert memberships.taken() == set()
    assert offer(memberships, "a").device != membership.device

    memberships.withdraw("a")
    memberships._socket.close()
    assert memberships._server.wait(30) == 0
