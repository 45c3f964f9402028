# SPDX-License-Identifier: Apache-2.0
"""What the devstack plugin does beside its configuring of the test cloud."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_hook_gets_its_apparmor_rule_once_and_loses_it_at_the_end(cloud, rig):
    compute = cloud.computes[0]
    compute.write("/etc/apparmor.d/usr.sbin.libvirtd", "")
    compute.write("/etc/apparmor.d/local/usr.sbin.libvirtd", "/the/operators r,\n")
    rules = compute.path("/etc/apparmor.d/local/usr.sbin.libvirtd")
    for _ in range(2):
        compute.devstack("call", "allow_memlego_in_apparmor")
    (hook,) = re.findall(
        "exec (/\\S+)", compute.path("/etc/libvirt/hooks/qemu.d/memlego").read_text()
    )
    assert rules.read_text() == f"/the/operators r,\n{Path(hook).resolve()} PUx, # MemLego\n"
    assert (
        "/run/memlego/doorbell"
        in rules.with_name("abstractions").joinpath("libvirt-qemu").read_text()
    )
    compute.devstack("call", "forget_memlego_in_apparmor")
    assert rules.read_text() == "/the/operators r,\n"


def test_its_debian_packages_are_among_those_that_the_tests_build_with():
    tested = {line.split()[0] for line in (ROOT / "bindep.txt").read_text().splitlines() if line}
    assert set((ROOT / "devstack/files/debs/memlego").read_text().split()) < tested
