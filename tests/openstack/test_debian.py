# SPDX-License-Identifier: Apache-2.0
"""A stock cloud image gets the guest's side from its host, through cloud-init."""

import json

import pytest

from tests.openstack import images

# An emulated guest on a busy machine can take over 15 minutes to compile the module.
SLOW_S = 1800
# memlego-load's part, for an image that has only Python.
LOAD = """#!/usr/bin/python3 -u
import os, sys, zlib
noise, blocks = os.urandom(1 << 20), []
for line in sys.stdin:
    if line.startswith("resize"):
        mb = int(line.split()[1])
        blocks = [(b, zlib.crc32(b)) for b in (os.urandom(16) + noise for _ in range(mb))]
    print("done" if all(zlib.crc32(b) == crc for b, crc in blocks) else "a block has changed")
"""
FAILED_UNITS = "systemctl start memlego-guestd; systemctl --failed --plain --no-legend"
SWAPS = "awk 'NR > 1 { print $1 }' /proc/swaps"


class Debian:
    """Booted with a tenant's own cloud-config. It runs the next of `steps` at each nudge."""

    def __init__(self, rig, image, steps):
        self._steps = list(steps)
        cases = "".join(f"{n}) {{ {step}; }} >/run/out ;;\n" for n, step in enumerate(steps))
        script = (images.HERE / "guest.sh").read_text() + (
            "say up\nwhile wait_for_nudge; do\n"
            "step=$(cat /var/step || echo 0); echo $((step + 1)) >/var/step; sync\n"
            f"case $step in\n{cases}esac 2>/dev/ttyS0\nsay step $step: $? $(cat /run/out)\ndone\n"
        )
        files = {
            "/usr/local/bin/memlego-load": LOAD,
            "/usr/local/bin/steps": script,
            "/var/lib/cloud/scripts/per-boot/steps": "#!/bin/sh\nsystemd-run steps\n",
        }
        config = {
            "packages": ["hello"],
            "runcmd": ["touch /run/the-tenant-was-here"],
            "write_files": [
                {"path": path, "content": text, "permissions": "0755"}
                for path, text in files.items()
            ],
        }
        flavor = rig.flavor(384, 512, disk_gb=3, min_mb=384, swap_mb=128)
        user_data = f"#cloud-config\n{json.dumps(config)}\n"
        self.server = rig.boot(flavor, image=image, user_data=user_data)
        self.server.hear("up", timeout_s=SLOW_S)
        self._done = 0

    def run(self, step, status=0):
        assert step == self._steps[self._done]
        self.server.nudge()
        exit_status, _, output = self.server.hear(
            f"step {self._done}:", timeout_s=SLOW_S
        ).partition(" ")
        self._done += 1
        assert int(exit_status) == status, f"{step}: {output}\n{self.server.console()[-3000:]}"
        return output

    def reboot(self):
        self.server.do("reboot", type="SOFT")
        self.server.hear("up", new_boot=True, timeout_s=SLOW_S)

    def until_swapping(self):
        self.server.until_bricks("balloon", "demand", "swap", timeout_s=SLOW_S)


def test_a_tenant_boots_a_stock_image_which_installs_swaps_to_the_pool_and_can_leave(rig):
    steps = (
        theirs := "cloud-init status --wait >/dev/null; hello; ls /run/the-tenant-was-here",
        SWAPS,
        FAILED_UNITS,
        fill := "load resize 340; load verify",
        upgrade := "rm /usr/lib/memlego/version; memlego-guest upgrade",
        check := "load verify; load resize 0",
        remove := "memlego-guest remove",
        SWAPS,
        traces := "find /usr /etc /var/lib /sys/module -name '*memlego*' ! -name "
        "memlego-load ! -path '/var/lib/cloud/*'",
    )
    debian = Debian(rig, rig.image("debian"), steps)
    server = debian.server
    debian.until_swapping()
    assert debian.run(theirs) == "Hello, world! /run/the-tenant-was-here"
    assert debian.run(SWAPS) == "/dev/memlego-swap"
    assert debian.run(FAILED_UNITS) == ""

    debian.run(fill)
    server.until_guest(lambda guest: guest["swap"]["stored_mb"] >= 40, "data in the pool")
    assert "version 0." in debian.run(upgrade)
    debian.run(check)
    debian.until_swapping()

    debian.run(remove)
    assert debian.run(SWAPS) == "/dev/vdb"
    assert debian.run(traces) == ""
    server.until_guest(lambda guest: guest["swap_mb"] == 0, "its chunks to come back")


@pytest.mark.long
@pytest.mark.timeout(7200)
def test_with_compiler_it_survives_reboots_and_a_kernel_upgrade_and_says_what_is_missing(
    cloud, rig
):
    newer = images.newer_kernel()
    steps = (
        operators := "cloud-init status --wait >/dev/null; ls /run/the-operator-was-here",
        FAILED_UNITS,
        vault := "memlego-guest vault add >&2; ls /dev/memlego-vault",
        secure_boot := "memlego-guest stop; echo 1 >/sys/module/module/parameters/sig_enforce; "
        "memlego-guest start",
        SWAPS,
        upgrade := f"apt-get install -y linux-image-{newer} >&2; mv /srv/mirror /srv/away",
        SWAPS,
        mend := "mv /srv/away /srv/mirror; memlego-guest start",
        built := "uname -r; dkms status | grep ^memlego/",
        vault_again := "until ls /dev/memlego-vault 2>/dev/null; do sleep 1; done",
        fill := "load resize 340; load verify; load resize 0",
        remove := "memlego-guest remove >&2; dkms status; find /lib/modules -name 'memlego*'",
    )
    debian = Debian(rig, rig.image("debian-compiler"), steps)
    server = debian.server
    debian.until_swapping()
    debian.run(operators)
    debian.reboot()
    debian.until_swapping()
    assert debian.run(FAILED_UNITS) == ""
    assert debian.run(vault) == "/dev/memlego-vault"

    debian.run(secure_boot)
    server.until_missing("swap", "takes only signed modules")
    assert debian.run(SWAPS) == "/dev/vdb"

    debian.run(upgrade)
    debian.reboot()
    server.until_missing("swap", "could not get DKMS and headers", SLOW_S)
    assert debian.run(SWAPS) == "/dev/vdb"
    debian.run(mend)
    server.until_missing("swap", "it is being built")
    debian.until_swapping()
    assert debian.run(built).startswith(f"{newer} memlego/")
    debian.run(vault_again)
    debian.run(fill)
    assert debian.run(remove) == ""


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_with_compiler_a_preinstalled_image_is_left_to_its_deb_or_rpm(rig):
    steps = (
        deb := "cloud-init status --wait >/dev/null; apt-get install -y memlego-guest >&2",
        refused := "memlego-guest remove 2>&1",
        purge := f"apt-get purge -y memlego-guest >&2; {SWAPS}",
        rpm := "rpm --install --nodeps /srv/mirror/*.rpm >&2",
        erase := f"rpm --erase memlego-guest >&2; {SWAPS}; find /usr/lib -name 'memlego*'",
    )
    debian = Debian(rig, rig.image("debian-compiler", memlego_agent="preinstalled"), steps)
    debian.server.until_missing(
        "swap", "got no bundle, as its image has memlego_agent=preinstalled"
    )
    debian.run(deb)
    debian.until_swapping()
    debian.reboot()
    debian.until_swapping()
    assert "a package installed this" in debian.run(refused, status=1)
    assert debian.run(purge) == "/dev/vdb"
    debian.server.until_missing("swap", "not running")
    debian.run(rpm)
    debian.until_swapping()
    assert debian.run(erase) == "/dev/vdb"
