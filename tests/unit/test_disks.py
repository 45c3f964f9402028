# SPDX-License-Identifier: Apache-2.0
"""Which disks are offered to a guest's cache, under what address, and which one is for swap."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from memlego_plugin.bricks.cache.guest import GuestCache
from memlego_plugin.bricks.cache.messages import (
    MAX_DISKS,
    NO_DISK_SEQ,
    CacheStatus,
    Caching,
)
from memlego_plugin.host.channel.protocol import Offer
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.spec import Spec, flavor

UUID = "0a1b2c3d-0000-4000-8000-000000000001"
VOLUME, OTHER = (f"ffffffff-0000-4000-8000-00000000000{n}" for n in "12")
NOVA = "<metadata><n:instance xmlns:n='http://openstack.org/xmlns/libvirt/nova/1.1'/></metadata>"
UNLOCKED = (
    "<q:commandline xmlns:q='http://libvirt.org/schemas/domain/qemu/1.0'>"
    "<q:arg value='-global'/><q:arg value='virtio-blk-device.share-rw=on'/></q:commandline>"
)


def file(path):
    return "file", f"<source file='{path}'/>"


def block(path):
    return "block", f"<source dev='{path}'/>"


def network(protocol, name, host="a"):
    return "network", f"<source protocol='{protocol}' name='{name}'><host name='{host}'/></source>"


def backed_by(source):
    return f"<backingStore type='{source[0]}'>{source[1]}</backingStore>"


def pci(bus, slot, function=0):
    return f"<address type='pci' bus='{bus:#04x}' slot='{slot:#04x}' function='{function:#x}'/>"


def disk(target, source, more="", device="disk", bus="virtio", address=None):
    address = pci(0, ord(target[-1]) - 94) if address is None else address
    return (
        f"<disk type='{source[0]}' device='{device}'>{source[1]}"
        f"<target dev='{target}' bus='{bus}'/>{more}{address}</disk>"
    )


def domain(*devices, more="", name="g"):
    return (
        f"<domain><name>{name}</name><uuid>{UUID}</uuid><memory unit='M'>512</memory>{more}"
        f"<devices>{''.join(devices)}<memballoon model='virtio'/></devices></domain>"
    )


def cache_of(xml, typed, *neighbours):
    spec = flavor.resolve(Spec(128, cache_mb=64), {"memlego_cache_disks": typed})
    entry = SimpleNamespace(window_mb=64, window_chunks=32, cache_chunks=0)
    account, domain = SimpleNamespace(entry=entry), domain_xml.parse(xml)
    guest = SimpleNamespace(spec=spec, domain=domain, account=account, run=None, totals={})
    guests = [guest, *(SimpleNamespace(domain=domain_xml.parse(each)) for each in neighbours)]
    return GuestCache(SimpleNamespace(guests=dict(enumerate(guests))), guest), guest


def offer(cache):
    (own,) = cache.amend(Offer(0, 64, 0, 0)).preamble
    return own


def chosen(xml, typed, *neighbours):
    cache, _ = cache_of(xml, typed, *neighbours)
    return [each.label.removeprefix("memlego-") for each in offer(cache).disks if each.is_chosen]


def reasons(xml, typed, *neighbours):
    return cache_of(xml, typed, *neighbours)[0].disks.uncached(0)


@pytest.mark.parametrize(
    ("typed", "labels"),
    [
        ("", []),
        (" Ephemeral ", ["vdb"]),
        ("volumes", [VOLUME[:20]]),
        (f"/dev/vda, {VOLUME.upper()}, vde, {OTHER}", ["vda", VOLUME[:20]]),
        ("ALL", ["vda", "vdb", VOLUME[:20]]),
    ],
)
@pytest.mark.parametrize(
    "local",
    [
        file,
        lambda name: network("rbd", f"vms/{UUID}_{name}"),
        lambda n: block(f"/dev/v/{UUID}_{n}"),
    ],
)
def test_under_nova_an_image_names_any_disk_but_a_multi_attach_volume(local, typed, labels):
    xml = domain(
        disk("vdc", local("disk.swap")),
        disk("vda", local("disk")),
        disk("vdb", local("disk.eph0")),
        disk("vdd", network("rbd", "volumes/one"), f"<serial>{VOLUME}</serial>"),
        disk("vde", network("rbd", "volumes/two"), f"<serial>{OTHER}</serial><shareable/>"),
        more=NOVA,
    )
    assert chosen(xml, typed) == labels
    # virtio shows only 20 characters, and those are the shared volume's too.
    assert not any(each.is_known_by_serial for each in offer(cache_of(xml, typed)[0]).disks)


def test_files_are_known_to_have_one_writer_even_on_one_base_image():
    base = backed_by(file("/base"))
    xml = domain(disk("vda", file("/a"), base), disk("vdb", file("/b"), base))
    assert (chosen(xml, "all", xml), reasons(xml, "all")) == (["vda", "vdb"], {})


@pytest.mark.parametrize(
    ("xml", "why"),
    [
        (domain(disk("vda", block("/dev/vg/lv"))), "a block device"),
        (domain(disk("vda", network("rbd", "pool/image"))), "network storage"),
        (domain(disk("vda", ("volume", "<source pool='p' volume='v'/>"))), "a pool's volume"),
        (domain(disk("vda", ("vhostuser", "<source path='/s'/>"))), "'vhostuser'"),
        (domain(disk("vda", file("/a"), backed_by(network("nbd", "base")))), "network storage"),
        (domain(disk("vda", file("/a"), "<readonly/>")), "read-only"),
        (domain(disk("vda", file("/a")), more=UNLOCKED), "turn off the lock"),
        (domain(disk("vda", block("/b")), more=NOVA.replace("openstack", "x")), "a block device"),
    ],
)
def test_a_disk_that_may_have_another_writer_is_cached_only_by_its_own_name(xml, why):
    assert offer(cache_of(xml, "all")[0]).disks == ()
    assert why in reasons(xml, "all")["vda"]
    assert "add vda to --cache-disks" in reasons(xml, "all")["vda"]
    assert (chosen(xml, "vda"), reasons(xml, "vda")) == (["vda"], {})


@pytest.mark.parametrize("more", ["", NOVA])
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ((block("/dev/sdb"),), (block("/dev//sdb"),)),
        ((network("iscsi", "iqn.x:t", "a"),), (network("iscsi", "iqn.x:t/0", "b"),)),
        ((network("nbd", "x"), "<readonly/>"), (network("nbd", "x"),)),
        ((block("/dev/sdb"), "<serial>s</serial>"), (block("/dev/sdc"), "<serial>s</serial>")),
        ((block("/dev/sdb"), "<wwn>0x5A</wwn>"), (block("/dev/sdc"), "<wwn>5a</wwn>")),
        ((file("/top"), backed_by(block("/dev/sdb"))), (block("/dev/sdb"),)),
        ((block("/dev/sdb"),), (block("/dev/sdb"), "", "lun")),
    ],
)
def test_a_disk_that_the_guest_can_write_by_a_second_path_is_never_cached(one, other, more):
    xml = domain(disk("vda", *one), disk("vdb", *other), more=more)
    assert chosen(xml, "vda") == []
    assert "also reach it as vdb" in reasons(xml, "vda")["vda"]


def test_a_name_does_not_count_against_another_domain_that_can_write_to_the_disk():
    xml = domain(disk("vda", network("rbd", "p/i")), disk("vdb", network("nbd", "x")))
    writer = domain(disk("vdc", network("rbd", "p/i", "b")), name="other")
    harmless = domain(
        disk("vda", network("rbd", "p/i"), "<readonly/>"), disk("vdb", network("nbd", "x", "b"))
    )
    assert chosen(xml, "vda,vdb", harmless) == ["vda", "vdb"]
    assert chosen(xml, "vda,vdb", harmless, writer) == ["vdb"]
    assert reasons(xml, "vda", writer) == {"vda": "domain 'other' can write to it too"}


@pytest.mark.parametrize(
    ("device", "why"),
    [
        (disk("vda", file("/a"), "<shareable/>"), "shareable"),
        (disk("vda", block("/a"), device="lun"), "LUN"),
        (disk("vda", file("/a"), bus="sata"), "neither a virtio nor a SCSI"),
        (disk("vda", file("/a"), address="<address type='virtio-mmio'/>"), "give it a <serial>"),
        (disk("vdb", file("/a")), "no such disk"),
    ],
)
def test_status_says_why_a_named_disk_is_not_cached(device, why):
    assert chosen(domain(device), "vda") == []
    assert why in reasons(domain(device), "vda")["vda"]


def test_named_disks_come_first_when_there_are_too_many():
    targets = [f"vd{a}{b}" for a in "ab" for b in "abcdefghijklmnopq"]
    xml = domain(*(disk(target, file(target)) for target in targets))
    assert chosen(xml, "vdbq") == ["vdbq"]
    assert (len(chosen(xml, "all")), list(reasons(xml, "all"))) == (MAX_DISKS, ["vdbp", "vdbq"])


def test_status_says_which_disks_a_daemon_without_addresses_misses():
    xml = domain(disk("vda", file("/a")), disk("vdb", file("/b"), "<serial>b</serial>"))
    cache, _ = cache_of(xml, "all")
    cache.on_message(Caching(CacheStatus.READY), 0)
    assert list(cache.disks.uncached(0)) == ["vda"]
    assert "memlego-guest upgrade" in cache.disks.uncached(0)["vda"]


def test_a_new_disk_is_vouched_for_only_by_xml_that_was_read_after_the_guest_found_it():
    live = domain(disk("vda", file("/shared"), "<shareable/>"))
    cache, guest = cache_of(domain(disk("vda", file("/own"))), "all")

    async def ask(read):
        return read()

    def invalidate():
        assert (offer(cache).disk_seq, len(offer(cache).disks)) == (NO_DISK_SEQ, 1)
        guest.domain = domain_xml.parse(live)

    async def hear():
        woken = asyncio.Event()
        guest.run, guest.wake_link = object(), woken.set
        guest.call_libvirt, guest.invalidate, guest.handle = (
            ask,
            invalidate,
            SimpleNamespace(xml=lambda: live),
        )
        cache.on_message(Caching(CacheStatus.READY, disk_seq=5), time.monotonic())
        await asyncio.wait_for(woken.wait(), 10)

    asyncio.run(hear())
    assert (offer(cache).disk_seq, offer(cache).disks) == (5, ())


def controller(kind, index, model, inside):
    return f"<controller type='{kind}' index='{index}' model='{model}'>{inside}</controller>"


def drive(index, unit):
    return f"<address type='drive' controller='{index}' bus='0' target='0' unit='{unit}'/>"


@pytest.mark.parametrize(
    ("bus", "written", "address"),
    [
        ("virtio", pci(0, 31, 2), "00/1f.2"),
        ("virtio", pci(2, 1), "00/02.1/00.0/01.0"),
        ("virtio", pci(3, 1), "fe/00.0/01.0"),
        ("scsi", drive(0, 300), "00/02.1/00.0/07.0/0:0:300"),
        ("scsi", drive(1, 2), "00/08.0/0:2:0"),
        ("scsi", drive(2, 0), ""),
        ("scsi", drive(9, 0), ""),
        ("virtio", pci(4, 1), ""),
        ("virtio", "<address type='pci' bus='x'/>", ""),
    ],
)
def test_an_address_follows_the_bridges_and_is_empty_when_in_doubt(bus, written, address):
    xml = domain(
        controller("pci", 1, "pcie-root-port", pci(0, 2, 1)),
        controller("pci", 2, "pcie-to-pci-bridge", pci(1, 0)),
        controller("pci", 3, "pci-expander-bus", "<target busNr='254'/>" + pci(0, 9)),
        controller("pci", 4, "pci-bridge", pci(4, 1)),
        controller("scsi", 0, "virtio-scsi", pci(2, 7)),
        controller("scsi", 1, "lsilogic", pci(0, 8)),
        controller("scsi", 2, "lsisas1078", pci(0, 10)),
        disk("vda", file("/a"), "<serial>s</serial>", bus=bus, address=written),
    )
    assert [each.address for each in offer(cache_of(xml, "all")[0]).disks] == [address]


def test_no_serial_is_added_and_those_of_an_earlier_release_last_until_unset():
    plain = domain(disk("vda", file("/a")), disk("vdb", file("/b"), "<serial>mine</serial>"))
    assert domain_xml.with_spec(plain, Spec(128, cache_mb=64)).count("<serial>") == 1
    earlier = plain.replace("<address", "<serial>memlego-vda</serial><address", 1)
    for spec in (Spec(128, cache_mb=64), Spec(128)):
        assert "<serial>memlego-vda" in domain_xml.with_spec(earlier, spec)
    assert domain_xml.with_spec(earlier, None) == domain_xml.with_spec(plain, None)
    # A tenant's saved choice means the same disk with that serial and without.
    for xml in (plain, earlier):
        assert offer(cache_of(xml, "")[0]).disks[0].label == "memlego-vda"


@pytest.mark.parametrize(
    ("source", "more", "is_swap"),
    [
        (file("/i/web-swap.qcow2"), "", True),
        (file("/i/swap-shop_SWAP1.img"), "", True),
        (file("/i/swapfile"), "", True),
        (file("/i/data"), "<serial>Swap0</serial>", True),
        (block("/dev/mapper/vg-web--swap"), "", True),
        (block(f"/dev/vg/{UUID}_disk.swap"), "", True),
        (network("rbd", f"vms/{UUID}_disk.swap"), "", True),
        (file("/i/bookswap-web.qcow2"), "", False),
        (file("/i/swapped.qcow2"), "<serial>noswap</serial>", False),
        (file("/i/swap-shop-1.qcow2"), "", False),
        (file("/swap/data"), "", False),
        (block("/dev/mapper/swap--vg-data"), "", False),
        (("volume", "<source pool='swap' volume='data'/>"), "", False),
        (file("/i/swap.img"), "<readonly/>", False),
        (file("/i/swap.img"), "<boot order='1'/>", False),
    ],
)
def test_the_swap_disk_is_known_by_a_whole_word_and_is_never_the_boot_disk(source, more, is_swap):
    xml = domain(disk("vda", file("/i/root")), disk("vdb", source, more), name="swap-shop")
    assert domain_xml.disks(xml) == {"vda": False, "vdb": is_swap}
    assert domain_xml.disks(domain(disk("vda", source, more))) == {"vda": False}
