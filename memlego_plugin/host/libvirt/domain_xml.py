# SPDX-License-Identifier: Apache-2.0
"""Reading a domain's XML, and writing a spec and its devices into it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from uuid import UUID

from lxml import etree

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.errors import InvalidError
from memlego_plugin.host.channel.protocol import PORT_NAME, REMOTE_PORT_NAME
from memlego_plugin.host.libvirt import (
    burst_xml,
    changes_xml,
    compatibility,
    disk_xml,
    hugetlb_xml,
    large_xml,
    region_xml,
    soft_limit,
)
from memlego_plugin.host.libvirt.elements import (
    attribute,
    child,
    from_text,
    remove,
    size_kb,
    size_mb,
    to_text,
)
from memlego_plugin.host.libvirt.merge_xml import same
from memlego_plugin.spec.group import Group, parse_name
from memlego_plugin.spec.model import BURST_UNIT_MB, MAX_SWAP_MB, GuestAgent, Spec, parse_disks
from memlego_plugin.spec.values import parse_switch

NAMESPACE = "urn:memlego:spec"
PREFIX = "memlego"
VERSION = "1"
REMOTE_ALIAS = "ua-memlego-remote"
REMOTE_PORT = (
    f"<channel type='unix'><target type='virtio' name='{REMOTE_PORT_NAME}'/>"
    f"<alias name='{REMOTE_ALIAS}'/></channel>"
)

_SPEC = f"metadata/{{{NAMESPACE}}}spec"
_CHANNEL = f"devices/channel/target[@name='{PORT_NAME}']/.."
_REMOTE_PORT = f"devices/channel/target[@name='{REMOTE_PORT_NAME}']/.."
_AUTODEFLATE = "devices/memballoon[@autodeflate='on']"
_REPORTING = "devices/memballoon[@freePageReporting='on']"
# Its namespace has changed with its version.
_NOVA = "metadata/{*}instance"
_WINDOW_PREFIX = "memlego-"


@dataclass(frozen=True)
class Domain:
    uuid: str
    name: str
    ram_mb: int
    current_mb: int
    """Neither of these includes burst."""
    spec: Spec | None
    """None if it has none, or none that can work."""
    problem: str | None
    """Why its spec cannot work."""
    window_mb: int
    channel: Path | None
    """Known only while it runs."""
    owner: tuple[int, int] | None
    """QEMU's user and group, if the XML names them."""
    is_emulated: bool = False
    vcpus: int = 1
    virtio_mem: burst_xml.Device | None = None
    region: region_xml.Device | None = None
    region_bus: int | None = None
    networks: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Of a group's member, by MAC address."""
    confinement: soft_limit.Mark | None = None
    window_alias: str | None = None
    """Known only while it runs."""
    title: str | None = None
    """What its owner calls it."""
    project: str | None = None
    project_name: str | None = None
    is_instance: bool = False
    """It is nova's, which writes its definition anew at each hard reboot."""
    disks: tuple[disk_xml.Disk, ...] = ()
    hugetlb_mb: int = 0
    remote_port: Path | None = None
    """That of its remote cache. Known only while it runs."""

    @property
    def budgeted_mb(self) -> int:
        """Its RAM, less what comes from static huge pages, which the budget leaves out."""
        return self.ram_mb - self.hugetlb_mb

    @property
    def hotplug_mb(self) -> int:
        """The most that its guest may have plugged now."""
        device = self.virtio_mem
        return max(device.requested_mb, device.plugged_mb) if device else 0

    @property
    def most_hotplug_mb(self) -> int:
        """What both its spec and its QEMU allow."""
        device = self.virtio_mem
        return min(self.spec.burst_mb, device.size_mb) if self.spec and device else 0

    @property
    def uses_pool(self) -> bool:
        return bool(self.window_mb or self.virtio_mem)

    @property
    def terms(self) -> tuple[int, int] | None:
        """The RAM and floor that it asks to be admitted with."""
        return (self.ram_mb, self.spec.min_mb) if self.spec else None


def window_link(uuid: str) -> Path:
    """Where libvirt tells QEMU to look."""
    return Path("/dev/shm") / f"{_WINDOW_PREFIX}{uuid}"


def has_dirty_ring(xml: str) -> bool:
    return from_text(xml).find("features/kvm/dirty-ring[@state='on']") is not None


def parse(xml: str) -> Domain:
    root = from_text(xml)
    try:
        uuid = str(UUID(root.findtext("uuid", "")))
        ram_mb, vcpus = _ram_kb(root) >> 10, int(root.findtext("vcpu", "1"))
        burst, confinement = burst_xml.read(root), soft_limit.read(root)
        hugetlb_mb = hugetlb_xml.size_mb(root, ram_mb)
    except (ValueError, KeyError) as error:
        raise InvalidError(f"not a domain as libvirt writes it: {error}") from None
    window = f"devices/shmem[@name='{window_link(uuid).name}']"
    window_mb = size_mb(root.find(f"{window}/size"))
    try:
        spec, problem = _read_spec(root), None
    except InvalidError as error:
        spec, problem = None, str(error)
    current_mb = size_mb(root.find("currentMemory")) - (burst.plugged_mb if burst else 0)
    return Domain(
        uuid=uuid,
        name=root.findtext("name", ""),
        ram_mb=ram_mb,
        current_mb=current_mb if 0 < current_mb <= ram_mb else ram_mb,
        spec=spec,
        problem=problem,
        window_mb=window_mb if CHUNK_MB <= window_mb <= MAX_SWAP_MB else 0,
        channel=_socket_of(root, _CHANNEL),
        remote_port=_socket_of(root, _REMOTE_PORT),
        owner=_owner(root.findtext("seclabel[@model='dac']/label")),
        is_emulated=root.get("type") == "qemu",
        vcpus=vcpus,
        virtio_mem=burst,
        region=region_xml.read(root),
        region_bus=region_xml.bus(root),
        networks=_networks(root, spec),
        confinement=confinement,
        disks=disk_xml.read(root),
        hugetlb_mb=hugetlb_mb,
        window_alias=attribute(root, f"{window}/alias", "name") or None,
        title=root.findtext(f"{_NOVA}/{{*}}name") or root.findtext("title"),
        project=attribute(root, f"{_NOVA}/{{*}}owner/{{*}}project", "uuid") or None,
        project_name=root.findtext(f"{_NOVA}/{{*}}owner/{{*}}project"),
        is_instance=root.find(_NOVA) is not None,
    )


def _socket_of(root: etree._Element, channel: str) -> Path | None:
    path = attribute(root, f"{channel}/source", "path")
    return Path(path) if path else None


def default_owner(capabilities_xml: str) -> tuple[int, int]:
    """The user and group that the host runs QEMU as."""
    label = from_text(capabilities_xml).findtext("host/secmodel[model='dac']/baselabel")
    return _owner(label) or (0, 0)


def window_probe() -> str:
    """A domain that libvirt can turn into a command line only if QEMU has ivshmem."""
    return (
        "<domain type='qemu'><name>memlego-probe</name><memory unit='M'>64</memory>"
        "<os><type>hvm</type></os><devices><shmem name='memlego-probe' role='master'>"
        "<model type='ivshmem-plain'/><size unit='M'>2</size></shmem></devices></domain>"
    )


def burst_probe() -> str:
    """The same for virtio-mem."""
    root = from_text(window_probe())
    remove(root.find("devices/shmem"))
    etree.SubElement(child(root, "features"), "acpi")
    burst_xml.write(root, BURST_UNIT_MB)
    return to_text(root)


def without_region(xml: str) -> str:
    """A copy of a running domain's XML, fit to start another QEMU with."""
    root = from_text(xml)
    if not region_xml.read(root):
        return xml
    region_xml.strip(root)
    return to_text(root)


def with_disk_of(xml: str, other: str, target: str) -> str:
    """The first domain, with that disk as the other has it."""
    root = from_text(xml)
    for old, new in zip(_disks_at(root, target), _disks_at(from_text(other), target), strict=True):
        child(root, "devices").replace(old, new)
    return to_text(root)


def _disks_at(root: etree._Element, target: str) -> list[etree._Element]:
    return [d for d in root.iterfind("devices/disk") if attribute(d, "target", "dev") == target]


def disks(xml: str) -> dict[str, bool]:
    """Each disk's target, and whether its serial or file name says that it is for swap."""
    return {
        target.get("dev", ""): disk_xml.is_for_swap(disk)
        for disk in from_text(xml).iterfind("devices/disk[@device='disk']")
        for target in disk.iterfind("target")
    }


def check(xml: str, spec: Spec, is_new: bool) -> None:
    """More is asked of a spec that `is_new` than of one that the domain has had before."""
    root = from_text(xml)
    if is_new:
        compatibility.check_new_spec(root, spec)
    _check(root, spec)


def devices(xml: str) -> tuple[object, ...]:
    """All that a spec changes and that a running QEMU cannot take up."""
    root, domain = from_text(xml), parse(xml)
    present = (root.find(path) is not None for path in (_CHANNEL, _AUTODEFLATE, _REPORTING))
    burst_mb = domain.virtio_mem.size_mb if domain.virtio_mem else 0
    return (
        domain.window_mb,
        burst_mb,
        domain.region_bus is not None,
        *present,
        *large_xml.read(root),
    )


def spec_element(spec: Spec) -> str:
    """As virDomainSetMetadata takes it: libvirt adds the namespace."""
    return to_text(etree.Element("spec", attributes(spec)))


def written_spec(xml: str) -> str | None:
    """The same for the one that a domain has, whether or not it can work."""
    element = from_text(xml).find(_SPEC)
    return None if element is None else to_text(etree.Element("spec", dict(element.items())))


def differ_only_in_spec(first: str, second: str) -> bool:
    roots = from_text(first), from_text(second)
    for root in roots:
        remove(root.find(_SPEC))
    return same(*map(to_text, roots))


def with_spec(xml: str, spec: Spec | None, is_new: bool = True) -> str:
    """The domain with this spec and the devices that it needs, or with neither."""
    after = with_any_spec(xml, spec)
    if spec:
        check(after, spec, is_new)
    return after


def with_any_spec(xml: str, spec: Spec | None) -> str:
    """The same, even if the spec cannot work."""
    root = from_text(xml)
    name = window_link(root.findtext("uuid", "")).name
    burst_xml.check(root, spec.burst_mb if spec else 0)
    # Devices that stay are left in place, so that the guest finds them where they were.
    for shmem in root.findall("devices/shmem"):
        stays = spec and shmem.get("name") == name and size_mb(shmem.find("size")) == spec.window_mb
        if shmem.get("name", "").startswith(_WINDOW_PREFIX) and not stays:
            remove(shmem)
    if spec:
        changes_xml.begin(root)
    else:
        disk_xml.remove_old_serials(root)
        remove(root.find(_CHANNEL))
    remove(old := root.find(_SPEC))
    remove(root.find(_REMOTE_PORT))
    region_xml.strip(root)
    region_xml.drop_reserve(root)
    burst_xml.write(root, spec.burst_mb if spec else 0)
    large_xml.write(root, spec)
    changes_xml.drop_unused_controllers(root, keep_bridge=bool(spec and spec.pipe))
    if spec:
        _add(root, spec, name)
    else:
        changes_xml.end(root, had_spec=old is not None)
    return to_text(root)


def _add(root: etree._Element, spec: Spec, window_name: str) -> None:
    if spec.pipe:
        region_xml.provide_bus(root, spec.window_mb)
    tag = f"{{{NAMESPACE}}}spec"
    etree.SubElement(child(root, "metadata"), tag, attributes(spec), nsmap={PREFIX: NAMESPACE})
    parent = child(root, "devices")
    if root.find(_CHANNEL) is None and spec.agent is not GuestAgent.NONE:
        channel = etree.SubElement(parent, "channel", type="unix")
        etree.SubElement(channel, "source", mode="bind")
        etree.SubElement(channel, "target", type="virtio", name=PORT_NAME)
    if spec.window_mb and parent.find(f"shmem[@name='{window_name}']") is None:
        # Only a master's contents are saved and migrated with the guest.
        window = etree.SubElement(parent, "shmem", name=window_name, role="master")
        etree.SubElement(window, "model", type="ivshmem-plain")
        etree.SubElement(window, "size", unit="M").text = str(spec.window_mb)


def _ram_kb(root: etree._Element) -> int:
    """libvirt's figure has all of each memory device, whether or not that is the host's RAM."""
    ram_kb = burst_xml.ram_kb(root)
    if root.find(_SPEC) is not None:
        # It was admitted with this figure, and any other would have it judged again.
        return ram_kb
    for device in burst_xml.others(root):
        if device.get("model") != "dimm":
            plugged = (size_kb(device.find(f"target/{tag}")) for tag in ("requested", "current"))
            ram_kb -= size_kb(device.find("target/size")) - max(plugged)
    return ram_kb


def _read_spec(root: etree._Element) -> Spec | None:
    element = root.find(_SPEC)
    if element is None:
        return None
    spec = spec_from(dict(element.items()))
    _check(root, spec)
    return spec


def spec_from(written: Mapping[str, str]) -> Spec:
    """The reverse of `attributes`."""
    keys = dict(written)
    version = keys.pop("version", None)
    if version != VERSION:
        raise InvalidError(
            f"its spec has version {version!r}, and this release reads {VERSION!r}: "
            "write it again with 'memlego domain set'"
        )
    agent = GuestAgent.parse("agent", keys.pop("agent", GuestAgent.INSTALL))
    demand = parse_switch("demand", keys.pop("demand", "on"))
    name, project = parse_name("trust_group", keys.pop("trust_group", "")), keys.pop("project", "")
    ports = (port.partition("=") for port in keys.pop("networks", "").split())
    cache_disks = parse_disks("cache_disks", keys.pop("cache_disks", ""))
    return replace(
        Spec.parse(keys.items()),
        cache_disks=cache_disks,
        agent=agent,
        demand=demand,
        group=Group(name, project) if name else None,
        networks=tuple((mac, network) for mac, _, network in ports),
    )


def _networks(root: etree._Element, spec: Spec | None) -> dict[str, str]:
    if not spec or not spec.group:
        return {}
    return region_xml.networks(root, dict(spec.networks) if spec.group.project else None)


def _check(root: etree._Element, spec: Spec) -> None:
    spec.check_ram(burst_xml.ram_kb(root) >> 10)
    burst_xml.check(root, spec.burst_mb)
    compatibility.check_movable(root)
    if not any(
        b.get("model", "").startswith("virtio") for b in root.iterfind("devices/memballoon")
    ):
        raise InvalidError("the domain has no balloon: add <memballoon model='virtio'/>")
    for shmem in root.iterfind("devices/shmem/model[@type='ivshmem-plain']/.."):
        name = shmem.get("name", "")
        if name.startswith(_WINDOW_PREFIX):
            if name != window_link(root.findtext("uuid", "")).name:
                raise InvalidError(
                    f"shmem {name!r} is another guest's window, as in a clone: "
                    "run 'memlego domain set' on this one"
                )
        elif spec.window_mb and size_mb(shmem.find("size")) == spec.window_mb:
            raise InvalidError(
                f"the guest could not tell its window from shmem {name!r}, as both would have "
                f"{spec.window_mb} MiB: change swap_mb or that device's size"
            )


def attributes(spec: Spec) -> dict[str, str]:
    agent = {} if spec.agent is GuestAgent.INSTALL else {"agent": spec.agent.value}
    demand = {} if spec.demand else {"demand": "off"}
    chosen = {
        "cache_disks": ",".join(spec.cache_disks),
        "trust_group": spec.group.name if spec.group else "",
        "project": spec.group.project if spec.group else "",
        "networks": " ".join(f"{mac}={network}" for mac, network in spec.networks),
    }
    chosen = {key: value for key, value in chosen.items() if value}
    return {"version": VERSION, **spec.to_keys(), **agent, **demand, **chosen}


def _owner(label: str | None) -> tuple[int, int] | None:
    ids = re.fullmatch(r"\+(\d+):\+(\d+)", label or "")
    return (int(ids[1]), int(ids[2])) if ids else None
