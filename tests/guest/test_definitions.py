# SPDX-License-Identifier: Apache-2.0
"""What 'domain set' and 'unset' do to definitions, on a real libvirtd. No guest boots."""

import random
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import libvirt
import pytest
from lxml import etree

from memlego_plugin.errors import InvalidError, MemLegoError, NoRoomError
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.elements import QEMU_NAMESPACE
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.up import up
from tests.guest.rig import KEPT_LOGS, Rig, run

CONFIG, MAXIMUM = libvirt.VIR_DOMAIN_AFFECT_CONFIG, libvirt.VIR_DOMAIN_MEM_MAXIMUM
INACTIVE = libvirt.VIR_DOMAIN_XML_INACTIVE | libvirt.VIR_DOMAIN_XML_SECURE
EVERYTHING = {"min_mb": 64, "burst_mb": 128, "cache_mb": 16, "pipe": True}
OWN_CHANNEL = "<channel type='pty'><target type='virtio' name='org.example.{}'/></channel>"
RNG = "<rng model='virtio'><backend model='random'>/dev/urandom</backend></rng>"
NIC = "<interface type='user'><model type='{}'/></interface>"
BALLOON = "<memballoon model='virtio'/>"


def xml_of(machine="pc", top="", devices=BALLOON, arch="x86_64"):
    return (
        f"<domain type='qemu' xmlns:qemu='{QEMU_NAMESPACE}'><name>d</name>"
        f"<memory unit='MiB'>256</memory><vcpu>2</vcpu>{top}"
        f"<os><type arch='{arch}' machine='{machine}'>hvm</type></os>"
        f"<devices>{devices}</devices></domain>"
    )


def any_xml(dice):
    def one(*choices):
        return dice.choice(choices)

    machine = one("pc", "q35", "q35")
    cell = "<cell id='{0}' cpus='{0}' memory='128' unit='MiB'/>"
    override = (
        "<qemu:override><qemu:device alias='ua-x'><qemu:frontend>"
        "<qemu:property name='a' type='bool' value='true'/>"
        "</qemu:frontend></qemu:device></qemu:override>"
    )
    top = (
        one("", "<metadata/>", "<metadata><x:a xmlns:x='urn:x'>é <x:b/></x:a></metadata>")
        + one("", "<currentMemory unit='KiB'>200001</currentMemory>")
        + one("", "<description> &lt;two\nlines&gt; </description>")
        + one("", "<features><acpi/></features>")
        + one("", "<memtune><hard_limit unit='G'>2</hard_limit></memtune>")
        + one("", "<memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>")
        + one("", "", override)
        + one(
            "",
            "<cpu mode='maximum'><topology sockets='1' cores='2' threads='1'/></cpu>",
            f"<cpu><numa>{cell.format(0)}{cell.format(1)}</numa></cpu>",
        )
    )
    autodeflate = one("", "autodeflate='on'", "autodeflate='off'")
    devices = (
        f"<memballoon model='virtio' {autodeflate}/>"
        + one("", "<controller type='usb' model='none'/>")
        + one("", "", "<controller type='virtio-serial'/>", OWN_CHANNEL.format(0))
        + one("", "", "<controller type='virtio-serial' ports='2'/>" + OWN_CHANNEL.format(1))
        + one("", "", "<console type='pty'><target type='virtio'/></console>")
        + one("", "<controller type='pci' index='2' model='pci-bridge'/>") * (machine == "pc")
        + one("", "<graphics type='vnc' passwd='secret'/>")
        + one("", "<shmem name='own'><model type='ivshmem-plain'/><size unit='M'>1</size></shmem>")
        + NIC.format("virtio") * one(0, 1, 2, 3, 4, 5, 6, 27)
        + NIC.format("e1000") * one(0, 0, 1)
    )
    return xml_of(machine, top, devices)


def any_keys(dice):
    sizes = {"burst_mb": (0, 128, 256), "cache_mb": (0, 16, 64), "pipe": (False, True)}
    named = {key: dice.choice(values) for key, values in sizes.items() if dice.random() < 0.7}
    return {"min_mb": dice.choice((64, 128)), **named}


class Host:
    def __init__(self, rig, connection):
        self.rig, self.connection = rig, connection

    @contextmanager
    def defined(self, xml):
        domain = self.settle(self.connection.defineXML(xml))
        try:
            yield domain
        finally:
            with suppress(libvirt.libvirtError):
                domain.destroy()
            with suppress(libvirt.libvirtError):
                domain.undefine()
            self.rig.until(lambda: not self.rig.status()["guests"], pause_s=0.01)

    def settle(self, domain):
        """libvirt sorts the controllers that it has added only when it next reads them."""
        return self.connection.defineXML(domain.XMLDesc(INACTIVE))

    def set(self, **keys):
        texts = {key: str(value) for key, value in keys.items()}
        return self.rig.agent.call("set_spec", name="d", keys=texts)

    def unset(self):
        return self.rig.agent.call("unset_spec", name="d")

    def everything(self, domain):
        ledger = {file.name: file.read_text() for file in self.rig.paths.state.glob("*/*.json")}
        window = self.rig.window(domain.UUIDString())
        sizes = [file.stat().st_size for file in window.parent.glob(window.name)]
        return domain.XMLDesc(INACTIVE), domain.XMLDesc(), ledger, sizes


@pytest.fixture(scope="module")
def host():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        rig = Rig(Path(directory))
        try:
            up(rig, Plan(budget_mb=1024, pool_mb=128, guest_texts=()))
            with closing(libvirt.open(rig.paths.uri)) as connection:
                yield Host(rig, connection)
            rig.check_logs()
        finally:
            rig.down()
            shutil.copytree(rig.paths.logs, KEPT_LOGS / "definitions", dirs_exist_ok=True)


def spec_of(domain, flags=INACTIVE):
    return domain_xml.parse(domain.XMLDesc(flags)).spec


def find(domain, path):
    return etree.fromstring(domain.XMLDesc(INACTIVE)).findall(path)


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 400), marks=pytest.mark.long)], ids=["few", "many"]
)
def test_any_sets_and_then_unset_give_back_the_definition(host, seeds):
    for seed in seeds:
        dice = random.Random(seed)
        with host.defined(any_xml(dice)) as domain:
            before = domain.XMLDesc(INACTIVE)
            for _ in range(dice.randint(1, 4)):
                host.set(**any_keys(dice))
                balloon = "devices/memballoon[@autodeflate='on'][@freePageReporting='on']"
                assert find(domain, balloon), seed
            host.unset()
            assert domain.XMLDesc(INACTIVE) == before, seed


@pytest.mark.parametrize("machine", ["pc", "q35"])
def test_what_the_owner_has_added_meanwhile_stays(host, machine):
    with host.defined(xml_of(machine)) as domain:
        host.set(**EVERYTHING)
        for device in (
            OWN_CHANNEL.format(0),
            "<controller type='virtio-serial' index='3'/>",
            NIC.format("e1000"),
            RNG,
        ):
            domain.attachDeviceFlags(device, CONFIG)
        domain.setMetadata(libvirt.VIR_DOMAIN_METADATA_ELEMENT, "<a/>", "x", "urn:x", CONFIG)

        def theirs():
            paths = (
                "devices/channel/target[@name='org.example.0']/..",
                "devices/controller[@type='virtio-serial']",
                "devices/interface",
                "devices/rng",
                "metadata/{urn:x}a",
            )
            found = (element for path in paths for element in find(domain, path))
            return [etree.tostring(e, method="c14n", exclusive=True) for e in found]

        before = theirs()
        host.unset()
        assert (theirs(), len(before)) == (before, 6)
        assert "urn:memlego" not in domain.XMLDesc(INACTIVE)


def test_autodeflate_that_is_turned_off_again_stays_off(host):
    with host.defined(xml_of()) as domain:
        host.set(min_mb=64)
        host.connection.defineXML(domain.XMLDesc().replace("autodeflate='on'", "autodeflate='off'"))
        host.set(**EVERYTHING)
        host.unset()
        assert find(domain, "devices/memballoon[@autodeflate='off']")


def test_a_spec_with_no_record_of_its_changes_comes_off_too(host):
    with host.defined(xml_of("q35")) as domain:
        host.set(**EVERYTHING)
        kind = libvirt.VIR_DOMAIN_METADATA_ELEMENT
        domain.setMetadata(kind, None, None, "urn:memlego:changes", CONFIG)
        host.unset()
        xml = domain.XMLDesc(INACTIVE)
        assert not any(word in xml for word in ("memlego:", "shmem", "numa", "<metadata", "qemu:"))


def test_a_domain_with_burst_can_be_resized(host):
    with host.defined(xml_of()) as domain:
        most_vcpus = CONFIG | libvirt.VIR_DOMAIN_VCPU_MAXIMUM
        said = host.rig.cli("domain", "set", "d", "--min-mb=64", "--burst-mb=128").stdout
        domain.setVcpusFlags(4, most_vcpus)
        assert find(domain, "cpu/numa/cell[@cpus='0-3']")
        assert "set --burst-mb 0 first" in said
        host.set(burst_mb=0)
        domain.setVcpusFlags(1, most_vcpus)
        domain.setMemoryFlags(512 << 10, CONFIG | MAXIMUM)
        host.set(burst_mb=128)
        assert (host.rig.guest("d")["ram_mb"], spec_of(domain).burst_mb) == (512, 128)


def test_a_refusal_for_room_changes_nothing(host):
    with host.defined(xml_of().replace(">256<", ">4096<")) as domain:
        before = host.everything(domain)
        with pytest.raises(NoRoomError):
            host.set(**EVERYTHING)
        assert host.everything(domain) == before


@contextmanager
def full(rig, directory):
    """The directory is on a disk of its own, with no room left."""
    inside = [*rig.namespace.enter(), "sh", "-ec"]
    script = (
        'mkdir -p "$0" /run/full; mount -t tmpfs -o size=256k full /run/full; '
        'cp -a "$0/." /run/full; mount --move /run/full "$0"; ! cat /dev/zero >"$0/.filler"'
    )
    run(*inside, script, directory)
    try:
        yield
    finally:
        run(*inside, 'umount -l "$0"', directory)


@pytest.mark.parametrize("disk", ["state", "libvirt"])
@pytest.mark.parametrize("runs", [False, True], ids=["stopped", "running"])
def test_on_a_full_disk_nothing_changes(host, disk, runs):
    rig = host.rig
    directory = rig.paths.state / "ledger" if disk == "state" else "/etc/libvirt/qemu"

    def refused(command, **keys):
        before = host.everything(domain), rig.guest("d")["min_mb"]
        with full(rig, directory):
            with pytest.raises(MemLegoError, match="No space left"):
                command(**keys)
            assert domain.XMLDesc(INACTIVE) == before[0][0]
        assert (host.everything(domain), rig.guest("d")["min_mb"]) == before

    with host.defined(xml_of("q35")) as domain:
        if runs:
            domain.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED)
        rig.until(lambda: rig.status()["guests"])
        refused(host.set, **EVERYTHING)
        host.set(min_mb=128, cache_mb=16)
        host.settle(domain)
        refused(host.set, min_mb=64)
        refused(host.set, cache_mb=64, burst_mb=128, pipe=True)
        refused(host.unset)


def test_sets_during_a_start_all_count(host):
    changes = [{"min_mb": 96}, {"shares": 7}, {"cache_mb": 64}, {"burst_mb": 128}]
    for delay_s in (0, 0.01, 0.05, 0.3):
        with host.defined(xml_of()) as domain, ThreadPoolExecutor() as threads:
            host.set(min_mb=64, cache_mb=16)
            sets = [threads.submit(host.set, **keys) for keys in changes[:2]]
            time.sleep(delay_s / 10)
            start = threads.submit(domain.createWithFlags, libvirt.VIR_DOMAIN_START_PAUSED)
            time.sleep(delay_s)
            sets += [threads.submit(host.set, **keys) for keys in changes[2:]]
            for each in (start, *sets):
                each.result()
            for spec in (spec_of(domain), spec_of(domain, 0)):
                assert (spec.min_mb, spec.shares, spec.cache_mb, spec.burst_mb) == (96, 7, 64, 128)
            assert host.rig.guest("d")["min_mb"] == 96
            window_mb = domain_xml.parse(domain.XMLDesc()).window_mb
            assert host.rig.window(domain.UUIDString()).stat().st_size == window_mb << 20


@pytest.mark.parametrize("runs", [False, True], ids=["stopped", "running"])
def test_no_edit_of_another_tool_is_undone(host, runs):
    dice, kind = random.Random(0), libvirt.VIR_DOMAIN_METADATA_ELEMENT
    with host.defined(xml_of("q35")) as domain, ThreadPoolExecutor() as threads:
        if runs:
            domain.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED)
        count, ram_kb = 0, 256 << 10
        for turn in range(30):
            keys = {"min_mb": 64, "cache_mb": 16 << turn % 3, "pipe": True}
            ours = threads.submit(host.unset) if turn % 3 == 2 else threads.submit(host.set, **keys)
            for _ in range(4):
                time.sleep(dice.uniform(0, 0.02))
                if dice.random() < 0.5:
                    domain.setMemoryFlags(ram_kb := ram_kb + 1024, CONFIG | MAXIMUM)
                else:
                    domain.setMetadata(kind, "<a/>", "x", f"urn:x{(count := count + 1)}", CONFIG)
            ours.result()
            parsed = domain_xml.parse(domain.XMLDesc(INACTIVE))
            assert (parsed.ram_mb << 10, len(find(domain, "metadata/{*}a"))) == (ram_kb, count)
            assert (parsed.window_mb, bool(parsed.spec)) == ((16, 32, 0)[turn % 3], turn % 3 < 2)


def test_a_domain_that_is_undefined_meanwhile_stays_so(host):
    dice = random.Random(0)
    for _ in range(30):
        with host.defined(xml_of("q35")) as domain, ThreadPoolExecutor() as threads:
            ours = threads.submit(host.set, **EVERYTHING)
            time.sleep(dice.uniform(0, 0.03))
            domain.undefine()
            with suppress(MemLegoError):
                ours.result()
            assert not host.connection.listAllDomains()


def test_what_a_balloon_cannot_free_is_refused_but_one_that_has_it_already_starts(host):
    locked = "<qemu:arg value='-overcommit'/><qemu:arg value='mem-lock=on'/>"
    with (
        host.defined(xml_of(top=f"<qemu:commandline>{locked}</qemu:commandline>")),
        pytest.raises(InvalidError, match="'-overcommit mem-lock=on' in <qemu:commandline>"),
    ):
        host.set(min_mb=64)
    hot_plug = (
        "<maxMemory slots='2' unit='G'>8</maxMemory><features><acpi/></features>"
        "<cpu><numa><cell id='0' cpus='0-1' memory='256' unit='MiB'/></numa></cpu>"
    )
    own = (
        "<memory model='virtio-mem'><target><size unit='M'>256</size><node>0</node>"
        "<block unit='M'>2</block><requested unit='M'>64</requested></target></memory>"
    )
    with host.defined(xml_of(top=hot_plug, devices=BALLOON + own)) as domain:
        with pytest.raises(InvalidError, match="a virtio-mem device of its own"):
            host.set(min_mb=64)
        host.rig.until(lambda: [g["ram_mb"] for g in host.rig.status()["guests"]] == [256 + 64])
        spec, kind = "<spec version='1' min_mb='64'/>", libvirt.VIR_DOMAIN_METADATA_ELEMENT
        domain.setMetadata(kind, spec, domain_xml.PREFIX, domain_xml.NAMESPACE, CONFIG)
        domain.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED)
        assert host.rig.guest("d")["min_mb"] == 64
