# SPDX-License-Identifier: Apache-2.0
"""The libvirt domain of a sandbox guest."""

from pathlib import Path

from lxml import etree
from lxml.builder import E

from memlego_plugin.sandbox import layout
from memlego_plugin.sandbox.plan import GuestPlan

# x86-64-v2, and above all without erms and fsrm: with them the guest would copy
# memory by "rep movsb", which is emulated a byte at a time.
_EMULATED_FEATURES = ("ssse3", "sse4.1", "sse4.2", "popcnt", "aes", "rdrand")
# Translated code counts as QEMU's overhead, and by default may grow to a GiB.
_CODE_CACHE_MB = 24
# If a machine has a slot for only one CPU, QEMU emulates locked instructions as plain ones. They
# are virtio's barriers against QEMU's own threads, so the guest can then miss an interrupt, and
# wait for its disk for ever.
_LEAST_EMULATED_SLOTS = 2


def ram_disk(guest: GuestPlan) -> Path:
    return layout.RAM_DISKS_INSIDE / f"{guest.name}.swap"


def build(guest: GuestPlan, index: int, accel: str) -> str:
    home = layout.GUESTS_INSIDE / guest.name
    # With burst, Linux would set 64 MiB aside for bounce buffers that virtio does not use.
    command_line = "console=ttyS0 quiet panic=0 swiotlb=noforce" + " psi=0" * (not guest.psi)
    features = E.features(E.acpi(), E.apic())
    slots = guest.vcpus
    if accel == "kvm":
        cpu = E.cpu(mode="host-passthrough")
    else:
        extras = (E.feature(policy="require", name=name) for name in _EMULATED_FEATURES)
        cpu = E.cpu(E.model("qemu64"), *extras, mode="custom", check="none")
        features.append(E.tcg(E("tb-cache", str(_CODE_CACHE_MB), unit="MiB")))
        # An emulator does not speculate, and a busy host can make its timers look broken.
        command_line += " mitigations=off no_timer_check tsc=reliable"
        # Before 8.1, QEMU can keep code that one vCPU translates while another patches it, and a
        # booting kernel patches much. The guest's rcS starts the other vCPUs.
        command_line += f" maxcpus=1 nr_cpus={guest.vcpus}"
        slots = max(slots, _LEAST_EMULATED_SLOTS)

    disks = [("root", home / "root.qcow2", {"type": "qcow2"})]
    if guest.swap_disk_mb and guest.swap_disk_in_ram:
        disks.append(("swap", ram_disk(guest), {"type": "raw", "io": "io_uring"}))
    elif guest.swap_disk_mb:
        disks.append(("swap", home / "swap.raw", {"type": "raw", "cache": "none", "io": "native"}))
    disks.append(("config", home / "config.tar", {"type": "raw"}))

    domain = E.domain(
        E.name(guest.name),
        E.memory(str(guest.ram_mb), unit="MiB"),
        E.vcpu(str(slots), current=str(guest.vcpus)),
        E.os(
            E.type("hvm", arch="x86_64", machine=guest.machine),
            E.kernel(str(home / "vmlinuz")),
            E.initrd(str(home / "initramfs")),
            E.cmdline(command_line),
        ),
        features,
        cpu,
        # As under nova. Linux leaves an HPET ticking, which keeps an idle guest's QEMU busy.
        E.clock(*[E.timer(name="hpet", present="no")] * (accel == "kvm"), offset="utc"),
        E.devices(
            *(_disk(f"vd{letter}", *disk) for letter, disk in zip("abc", disks, strict=False)),
            E.controller(type="usb", model="none"),
            E.interface(
                E.source(bridge=layout.BRIDGE),
                E.mac(address=f"52:54:00:4d:01:{index:02x}"),
                E.model(type="virtio"),
                # Under KVM, libvirt takes vhost-net if the host has it.
                *[E.driver(name="qemu")] * (accel != "kvm"),
                E.rom(enabled="no"),
                type="bridge",
            ),
            E.serial(E.source(path=str(home / "console.log"), append="on"), type="file"),
            E.memballoon(model="virtio", autodeflate="on" if guest.autodeflate else "off"),
        ),
        type="kvm" if accel == "kvm" else "qemu",
    )
    return etree.tostring(domain, encoding="unicode")


def without_autodeflate(xml: str) -> str:
    """A domain's first spec turns that on, and no later one does."""
    root = etree.fromstring(xml)
    for balloon in root.iterfind("devices/memballoon"):
        balloon.set("autodeflate", "off")
    return etree.tostring(root, encoding="unicode")


def _disk(target: str, serial: str, path: Path, driver: dict[str, str]) -> etree._Element:
    return E.disk(
        E.driver(name="qemu", **driver),
        E.source(file=str(path)),
        E.target(dev=target, bus="virtio"),
        E.serial(serial),
        type="file",
        device="disk",
    )
