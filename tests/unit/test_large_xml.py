# SPDX-License-Identifier: Apache-2.0
import re

import pytest

from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.elements import QEMU_NAMESPACE
from memlego_plugin.spec import Spec
from tests.unit.test_domain_xml import domain

UEFI = '<os firmware="efi"/>'
BOTH = Spec(256, swap_mb=32 << 10, burst_mb=128)
APERTURE = ["-fw_cfg", "string=131072,name=opt/ovmf/X-PciMmio64Mb"]
LOW_RAM = ["-machine", "max-ram-below-4g=1966080k"]


def guest(ram_mb, top=""):
    return domain(top).replace("1048576", str(ram_mb << 10))


def options(xml):
    return re.findall('arg value="([^"]*)"', xml)


@pytest.mark.parametrize(
    ("ram_mb", "firmware", "spec", "expected"),
    [
        (128 << 10, UEFI, BOTH, APERTURE + LOW_RAM),
        (128 << 10, "", BOTH, LOW_RAM),
        (32 << 10, UEFI, BOTH, APERTURE),
        ((128 << 10) + 128, "", BOTH, []),
        (128 << 10, UEFI, Spec(256, swap_mb=8 << 10), []),
    ],
)
def test_only_a_guest_that_needs_them_gets_options_and_only_once(ram_mb, firmware, spec, expected):
    managed = domain_xml.with_spec(domain_xml.with_spec(guest(ram_mb, firmware), spec), spec)
    assert options(managed) == expected
    assert "commandline" not in domain_xml.with_spec(managed, None)


def test_a_domains_own_options_stay_and_win():
    own = ["-fw_cfg", "name=opt/ovmf/X-PciMmio64Mb,string=65536"]
    arguments = "".join(f'<q:arg value="{word}"/>' for word in own)
    line = f'<q:commandline xmlns:q="{QEMU_NAMESPACE}">{arguments}</q:commandline>'
    managed = domain_xml.with_spec(guest(128 << 10, UEFI + line), BOTH)
    assert options(managed) == own + LOW_RAM
    assert options(domain_xml.with_spec(managed, None)) == own
