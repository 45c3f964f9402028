# SPDX-License-Identifier: Apache-2.0
import re
from xml.sax.saxutils import quoteattr

import pytest

from memlego_plugin.errors import InvalidError
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.elements import QEMU_NAMESPACE
from memlego_plugin.spec import GuestAgent, Spec

UUID = "0b1f0a52-7c5e-4d0e-9c53-2f8f6f1d7a11"
SPEC = Spec(min_mb=256, shares=2000, swap_mb=96)
BALLOON = '<memballoon model="virtio"/>'


def domain(top="", devices=BALLOON):
    return (
        f'<domain type="kvm"><name>a &amp; &lt;b&gt;</name><uuid>{UUID}</uuid>'
        f'<memory unit="KiB">1048576</memory>{top}<devices>{devices}</devices></domain>'
    )


def metadata(attributes):
    return f'<metadata><m:spec xmlns:m="urn:memlego:spec" {attributes}/></metadata>'


def test_a_spec_goes_in_with_its_devices_and_comes_out_leaving_all_else():
    before = domain('<metadata><nova:instance xmlns:nova="urn:nova"/></metadata>')
    managed = domain_xml.with_spec(before, SPEC)
    parsed = domain_xml.parse(managed)
    assert (parsed.name, parsed.ram_mb, parsed.spec, parsed.window_mb) == (
        "a & <b>",
        1024,
        SPEC,
        128,
    )
    assert 'role="master"' in managed
    assert domain_xml.with_spec(managed, None) == before


def test_setting_again_replaces_the_spec_and_resizes_the_window():
    again = domain_xml.with_spec(domain_xml.with_spec(domain(), SPEC), Spec(512, swap_mb=200))
    assert [again.count(tag) for tag in ("<memlego:spec", "<channel", "<shmem")] == [1, 1, 1]
    assert domain_xml.parse(again).window_mb == 256


@pytest.mark.parametrize("agent", list(GuestAgent))
def test_the_tenants_choice_of_agent_is_stored_and_none_has_no_channel(agent):
    xml = domain_xml.with_spec(domain(), Spec(256, agent=agent))
    assert domain_xml.parse(xml).spec.agent is agent
    assert ("<channel" in xml) == (agent is not GuestAgent.NONE)


def test_metadata_format_1():
    xml = domain(metadata('version="1" min_mb="256" shares="2000" swap_mb="96"'))
    assert domain_xml.parse(xml).spec == SPEC


@pytest.mark.parametrize(
    ("attributes", "problem"),
    [
        ('version="2" min_mb="256"', "version '2'"),
        ('version="1" min_mb="2048"', "above the guest's RAM"),
        ('version="1" min_mb="256" colour="red"', "unknown key 'colour'"),
    ],
)
def test_a_spec_that_cannot_work_leaves_the_domain_unmanaged_and_says_why(attributes, problem):
    parsed = domain_xml.parse(domain(metadata(attributes)))
    assert parsed.spec is None
    assert problem in parsed.problem


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (domain("<memoryBacking><hugepages/></memoryBacking>"), "huge pages"),
        (domain("<memoryBacking><locked/></memoryBacking>"), "locked memory"),
        (domain(devices=BALLOON + '<hostdev type="pci"/>'), "PCI passthrough"),
        (domain(devices='<memballoon model="none"/>'), "no balloon"),
        (
            domain(
                devices=BALLOON + '<shmem name="x"><model type="ivshmem-plain"/>'
                '<size unit="M">128</size></shmem>'
            ),
            "could not tell its window from shmem 'x'",
        ),
    ],
    ids=lambda value: "" if "<" in value else value,
)
def test_a_domain_that_cannot_be_managed_is_refused(xml, message):
    with pytest.raises(InvalidError, match=re.escape(message)):
        domain_xml.with_spec(xml, SPEC)


def qemu(*words):
    arguments = "".join(f"<q:arg value={quoteattr(word)}/>" for word in words)
    return domain(f'<q:commandline xmlns:q="{QEMU_NAMESPACE}">{arguments}</q:commandline>')


def memory(model, source="", plugged=""):
    target = f'<target><size unit="M">256</size>{plugged}</target>'
    return domain(devices=f'{BALLOON}<memory model="{model}">{source}{target}</memory>')


def backing(text):
    return domain(f"<memoryBacking>{text}</memoryBacking>")


def machine(attributes):
    return domain(f"<os><type {attributes}>hvm</type></os>")


def limit(size_mb):
    return domain(f'<memtune><hard_limit unit="KiB">{size_mb << 10}</hard_limit></memtune>')


BURST = Spec(256, burst_mb=256)
NEWLY_REFUSED = [
    (memory("virtio-mem"), SPEC, "a virtio-mem device of its own"),
    (memory("nvdimm"), SPEC, "an NVDIMM"),
    (memory("virtio-pmem"), SPEC, "virtio-pmem"),
    (memory("sgx-epc"), SPEC, "SGX"),
    (memory("dimm", "<source><pagesize>2048</pagesize></source>"), SPEC, "a DIMM of huge pages"),
    (domain(devices=BALLOON + '<disk type="nvme"/>'), SPEC, "an NVMe disk"),
    (domain(devices=BALLOON + '<disk><backingStore type="nvme"/></disk>'), SPEC, "an NVMe disk"),
    (domain(devices=BALLOON + '<disk type="vhostvdpa"/>'), SPEC, "a vDPA disk"),
    (backing('<source type="memfd"/><access mode="private"/>'), SPEC, "each page twice"),
    (backing('<access mode="shared"/>'), SPEC, "put <source type='memfd'/> in"),
    (backing('<source type="file"/>'), SPEC, "keeps its RAM in a file"),
    (qemu("-device", "vfio-pci,host=01:00.0"), SPEC, "'-device vfio-pci,host=01:00.0' in <qemu:"),
    (qemu("--device", '{"id":"a","driver":"vfio-pci"}'), SPEC, "would free nothing"),
    (qemu("-overcommit", "cpu-pm=on,mem-lock=on"), SPEC, "would free nothing"),
    (qemu("-drive", "file=nvme://0000:01:00.0/1"), SPEC, "would free nothing"),
    (qemu("-blockdev", "node-name=a,driver=nvme"), SPEC, "would free nothing"),
    (qemu("-netdev", "vhost-vdpa,id=a"), SPEC, "would free nothing"),
    (qemu("-m", "8G"), SPEC, "its RAM is not what libvirt says"),
    (qemu("-device", "pc-dimm,memdev=a"), SPEC, "its RAM is not what libvirt says"),
    (machine('arch="aarch64"'), SPEC, "the domain is aarch64: use swap_mb=0"),
    (machine('arch="i686"'), BURST, "the domain is i686: use burst_mb=0"),
    (machine('arch="s390x"'), Spec(256, pipe=True), "use pipe=false"),
    (machine('arch="x86_64" machine="microvm"'), Spec(256, cache_mb=8), "is microvm"),
    (limit(1300), BURST, "use 128 or less, or raise the limit to 1344 MiB"),
]


@pytest.mark.parametrize(
    ("xml", "spec", "message"), NEWLY_REFUSED, ids=[case[2] for case in NEWLY_REFUSED]
)
def test_some_domains_get_no_new_spec_but_keep_one_that_they_have(xml, spec, message):
    with pytest.raises(InvalidError, match=re.escape(message)):
        domain_xml.with_spec(xml, spec)
    parsed = domain_xml.parse(domain_xml.with_spec(xml, spec, is_new=False))
    assert (parsed.problem, parsed.terms) == (None, (1024, 256))


@pytest.mark.parametrize(
    ("xml", "spec"),
    [
        (backing('<source type="memfd"/><access mode="shared"/>'), BURST),
        (memory("dimm", "<source><pagesize>4</pagesize></source>"), SPEC),
        (qemu("-device", "nvme,drive=a", "-drive", "file=/vfio-pci/nvme.img"), SPEC),
        (qemu("-overcommit", "mem-lock=off", "-append", "vfio-pci.ids=1:2"), SPEC),
        (machine('arch="aarch64"'), Spec(256)),
        (limit(1344), BURST),
    ],
    ids=range(6),
)
def test_what_only_looks_like_those_is_accepted(xml, spec):
    assert domain_xml.parse(domain_xml.with_spec(xml, spec)).spec == spec


@pytest.mark.parametrize(("limit_mb", "burst_mb"), [(1024, 0), (1300, 128), (4096, 256)])
def test_a_guest_is_offered_no_burst_beyond_a_hard_limit_that_it_has(limit_mb, burst_mb):
    parsed = domain_xml.parse(domain_xml.with_any_spec(limit(limit_mb), BURST))
    assert parsed.virtio_mem.size_mb == burst_mb


@pytest.mark.parametrize(
    ("xml", "ram_mb"),
    [
        (memory("dimm"), 1024),
        (memory("nvdimm"), 768),
        (memory("virtio-mem", plugged='<requested unit="M">64</requested>'), 832),
        (memory("virtio-mem", plugged="<requested>0</requested><current>32768</current>"), 800),
    ],
    ids=range(4),
)
def test_an_unmanaged_domain_counts_as_the_ram_that_it_can_touch(xml, ram_mb):
    assert domain_xml.parse(xml).ram_mb == ram_mb


def test_a_clone_must_get_a_window_of_its_own():
    other = UUID.replace("0b1f", "ffff")
    clone = domain_xml.with_spec(domain(), SPEC).replace(f"<uuid>{UUID}", f"<uuid>{other}")
    assert "another guest's window" in domain_xml.parse(clone).problem
    assert UUID not in domain_xml.with_spec(clone, SPEC)


def test_a_uuid_cannot_name_a_path():
    with pytest.raises(InvalidError):
        domain_xml.parse(domain().replace(UUID, "../../etc"))


def test_swap_disks_are_known_by_serial_or_file_name():
    disks = (
        '<disk device="disk"><source file="/swap/root"/><target dev="vda"/></disk>'
        '<disk device="disk"><source file="/i/disk.swap"/><target dev="vdb"/></disk>'
        '<disk device="disk"><serial>Swap0</serial><target dev="vdc"/></disk>'
    )
    assert domain_xml.disks(domain(devices=disks)) == {"vda": False, "vdb": True, "vdc": True}


SIZES = '<currentMemory unit="KiB">1048576</currentMemory><vcpu>4</vcpu>'
OWN_NODE = '<cpu><numa><cell id="0" cpus="0-3" memory="1048576"/></numa></cpu>'


@pytest.mark.parametrize("cpu", ["", '<cpu mode="host-model"/>', OWN_NODE])
def test_burst_goes_in_changes_size_and_comes_out_and_is_no_part_of_the_ram(cpu):
    before = xml = domain(f"<metadata/>{SIZES}{cpu}")
    for burst_mb in (512, 128):
        xml = domain_xml.with_spec(xml, Spec(256, burst_mb=burst_mb, demand=False))
        parsed = domain_xml.parse(xml)
        assert (parsed.ram_mb, parsed.current_mb, parsed.virtio_mem.size_mb) == (
            1024,
            1024,
            burst_mb,
        )
        assert parsed.spec == Spec(256, burst_mb=burst_mb, demand=False)
        assert [xml.count(text) for text in ('cpus="0-3"', "virtio-mem", "<maxMemory")] == [1, 1, 1]
    assert domain_xml.with_spec(xml, None) == before


def test_what_is_plugged_is_told_from_the_balloons_figure():
    xml = domain_xml.with_spec(domain(SIZES), Spec(256, burst_mb=256))
    live = xml.replace("</target>", '<current unit="KiB">65536</current></target>')
    parsed = domain_xml.parse(live.replace(">1048576</currentMemory", ">589824</currentMemory"))
    assert (parsed.current_mb, parsed.hotplug_mb) == (512, 64)
    assert '<requested unit="KiB">98304<' in parsed.virtio_mem.requesting(96)


def test_burst_is_refused_beside_the_domains_own_hot_plug_which_is_otherwise_left_alone():
    xml = domain('<maxMemory slots="4">9999999</maxMemory>')
    with pytest.raises(InvalidError, match="burst_mb=128 needs the domain's memory hot-plug"):
        domain_xml.with_spec(xml, Spec(256, burst_mb=128))
    assert 'slots="4"' in domain_xml.with_spec(domain_xml.with_spec(xml, Spec(256)), None)


CELLS = (
    '<cpu><numa><cell id="0" memory="262144"/><cell id="1" memory="768" unit="MiB"/></numa></cpu>'
)


@pytest.mark.parametrize(
    ("pages", "cells", "budgeted_mb"),
    [
        ("", "", 0),
        ('<page size="2048"/>', CELLS, 0),
        ('<page size="2048" nodeset="0"/><page size="2048" nodeset="1"/>', CELLS, 0),
        ('<page size="2048" nodeset="0"/>', CELLS, 768),
        ('<page size="2048" nodeset="1-3,7"/>', CELLS, 256),
    ],
)
def test_huge_pages_are_not_in_the_budget(pages, cells, budgeted_mb):
    parsed = domain_xml.parse(
        domain(f"<memoryBacking><hugepages>{pages}</hugepages></memoryBacking>{cells}")
    )
    assert (parsed.ram_mb, parsed.budgeted_mb) == (1024, budgeted_mb)
