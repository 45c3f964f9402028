# SPDX-License-Identifier: Apache-2.0
"""Which disks a guest caches. None has a serial, so the tests tell them apart by their sizes."""

import json
import os

import pytest
from lxml import etree

from memlego_plugin import tools
from memlego_plugin.errors import MemLegoError
from memlego_plugin.sandbox import domain, layout
from tests.guest.rig import running

ROOT_MB = 2048
INSIDE = layout.GUESTS_INSIDE / "g"
# An expander and a bridge behind a bridge, where libvirt's bus numbers are not the guest's.
BUSES = {
    "pc": ("pci-root", "pci-expander-bus", "pci-bridge", "pci-bridge"),
    "q35": ("pcie-root", "pcie-expander-bus", "pcie-root-port", "pcie-to-pci-bridge"),
}
SPARE_PORTS = 9


def pci(bus, slot):
    return f"<address type='pci' bus='{bus}' slot='{slot}'/>"


def controller(kind, index, model, inside):
    return f"<controller type='{kind}' index='{index}' model='{model}'>{inside}</controller>"


def controllers(machine):
    # The default bus number leaves no room for bridges, and the firmware then hangs.
    details = "", "<target busNr='100'/>", pci(1, 1), pci(2, int(machine == "pc"))
    for index, (model, inside) in enumerate(zip(BUSES[machine], details, strict=True)):
        yield controller("pci", index, model, inside)
    yield controller("scsi", 0, "virtio-scsi", pci(3, 2))
    yield controller("scsi", 1, "virtio-scsi", pci(0, 20))
    for index in range(4, 4 + SPARE_PORTS) if machine == "q35" else ():
        yield controller("pci", index, "pcie-root-port", pci(0, index + 3))


@pytest.fixture(scope="module", params=["q35", pytest.param("pc", marks=pytest.mark.long)])
def rig(request):
    def build(*arguments, plain=domain.build):
        root = etree.fromstring(plain(*arguments))
        disk = root.find("devices/disk")
        disk.remove(disk.find("serial"))
        root.find("devices").extend(map(etree.fromstring, controllers(request.param)))
        return etree.tostring(root, encoding="unicode")

    guest = f"g:ram_mb=192,min_mb=192,cache_mb=16,cache_disks=vda,machine={request.param}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(domain, "build", build)
        with running(f"cache-disks-{request.param}", 768, 16, guest) as rig:
            rig.run("g", "modprobe -a virtio_scsi sd_mod")
            yield rig
            rig.check_logs("g")


def image(rig, size_mb):
    path = rig.paths.guests / f"g/{size_mb}.raw"
    tools.run("truncate", f"--size={size_mb}M", path)
    os.chown(path, *layout.qemu_ids())
    return INSIDE / path.name


def disk(target, source, more="", kind="file"):
    bus = "scsi" if target.startswith("sd") else "virtio"
    return (
        f"<disk type='{kind}' device='disk'><driver name='qemu' type='raw'/>{source}"
        f"<target dev='{target}' bus='{bus}'/>{more}</disk>"
    )


def attach(rig, xml):
    rig.virsh("attach-device", "g", "/dev/stdin", input=xml)


def plug(rig, target, size_mb, more=""):
    attach(rig, disk(target, f"<source file='{image(rig, size_mb)}'/>", more))


def sizes(rig):
    """Of each disk, by the guest's name for it."""
    lines = rig.run("g", "cd /sys/block; grep . [sv]d*/size || true").splitlines()
    return {line.split("/")[0]: int(line.split(":")[1]) >> 11 for line in lines}


def found(rig, size_mb, count=1):
    def names():
        names = [f"/dev/{name}" for name, size in sizes(rig).items() if size == size_mb]
        return len(names) == count and names

    return rig.until(names)


def cached(rig):
    names = json.loads(rig.run("g", "memlego-guest status --json"))["cached_disks"]
    known = sizes(rig)
    return {known.get(name) for name in names}


def until_cached(rig, *sizes_mb):
    rig.until(lambda: cached(rig) == set(sizes_mb), 30)


def name(rig, disks):
    rig.cli("domain", "set", "g", f"--cache-disks={disks}")


def test_disks_are_found_by_address_and_get_no_serial(rig):
    until_cached(rig, ROOT_MB)
    name(rig, "vda,vdz,sdb,sdc")
    plug(rig, "vdz", 11)
    places = {"sda": (0, 1), "sdb": (1, 1), "sdc": (0, 300), "sdd": (1, 300)}
    for size_mb, (target, (index, unit)) in enumerate(places.items(), 12):
        plug(rig, target, size_mb, f"<address type='drive' controller='{index}' unit='{unit}'/>")
    (other,), _ = found(rig, 12), found(rig, 15)
    until_cached(rig, ROOT_MB, 11, 13, 14)
    assert "<serial>memlego" not in rig.virsh("dumpxml", "--inactive", "g").stdout

    assert "is cached" in rig.run("g", f"memlego-guest cache add {other}")
    assert cached(rig) == {ROOT_MB, 11, 12, 13, 14}
    assert rig.run("g", "cat /etc/memlego-cache").split() == ["+memlego-sda"]
    assert "is not cached" in rig.run("g", f"memlego-guest cache remove {other}")


def test_a_shared_disk_that_takes_a_cached_ones_place_behind_the_agents_back_is_not_cached(rig):
    place = "<address type='drive' controller='1' unit='5'/>"
    name(rig, "vda,sde")
    plug(rig, "sde", 21, place)
    until_cached(rig, ROOT_MB, 21)

    def all_dropped():
        now = cached(rig)
        assert 22 not in now
        return not now

    with rig.stopped(int(rig.paths.agent_pid.read_text())):
        rig.virsh("detach-disk", "g", "sde")
        rig.until(lambda: 21 not in sizes(rig).values())
        plug(rig, "sde", 22, f"<shareable/>{place}")
        (shared,) = found(rig, 22)
        rig.run("g", "touch /etc/memlego-cache")
        rig.until(all_dropped)
        assert "has yet to check a new disk" in rig.run("g", "memlego-guest status")
    until_cached(rig, ROOT_MB)
    assert "g does not cache sde: it is shareable" in rig.cli("status").stdout
    with pytest.raises(MemLegoError, match="a shared disk is never cached"):
        rig.run("g", f"memlego-guest cache add {shared}")


def test_a_network_disk_is_cached_only_by_name_and_only_while_nothing_else_can_write_to_it(rig):
    def until_reason(words):
        rig.until_guest("g", lambda guest: words in guest["uncached_disks"].get("sdf", ""))

    home = rig.paths.guests / "g"
    server = ["qemu-nbd", "--persistent", "--shared=2", "--format=raw", f"--socket={INSIDE}/nbd"]
    rig.namespace.spawn(
        [*server, str(image(rig, 31))], rig.paths.logs / "nbd.log", home / "nbd.pid"
    )
    rig.until((home / "nbd").exists)
    os.chown(home / "nbd", *layout.qemu_ids())
    source = f"<source protocol='nbd'><host transport='unix' socket='{INSIDE}/nbd'/></source>"
    first, second = (
        disk(target, source, f"<address type='drive' controller='1' unit='{unit}'/>", "network")
        for unit, target in enumerate(("sdf", "sdg"), 6)
    )
    name(rig, "all")
    attach(rig, first)
    (reader,) = found(rig, 31)
    until_reason("add sdf to --cache-disks")
    name(rig, "sdf")
    until_cached(rig, 31)

    neighbour = (
        "<domain type='qemu'><name>other</name><memory unit='M'>64</memory><os><type>hvm</type>"
        f"</os><devices>{disk('vda', source, kind='network')}</devices></domain>"
    )
    rig.virsh("define", "/dev/stdin", input=neighbour)
    until_cached(rig)
    until_reason("domain 'other' can write to it too")
    rig.virsh("undefine", "other")
    until_cached(rig, 31)

    write = "yes {} | dd of={} bs=4k count=1 iflag=fullblock oflag=direct"
    read = f"for pass in 1 2 3; do dd if={reader} bs=4k count=1 iflag=direct | head -1; done"
    rig.run("g", write.format("old", reader))
    hits = rig.guest("g")["cache"]["hits"]
    rig.until(lambda: rig.run("g", read) and rig.guest("g")["cache"]["hits"] > hits)
    attach(rig, second)
    (writer,) = set(found(rig, 31, count=2)) - {reader}
    until_cached(rig)
    until_reason("also reach it as sdg")
    assert rig.run("g", f"{write.format('new', writer)}; {read}").split() == ["new"] * 3
