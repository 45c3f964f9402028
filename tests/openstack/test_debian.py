# SPDX-License-Identifier: Apache-2.0
"""A stock cloud image gets the guest's side from its host, through cloud-init."""

import json
import sys
from contextlib import ExitStack, contextmanager

import pytest

from memlego_plugin import tools
from memlego_plugin.bundle import archive
from tests import release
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
TOOLS = "find /usr /etc -path '*memlego*' | grep -E 'vault|guard|dirty|seal' || true"
# Through libmemlego, as a linked program's call goes.
GUARD_CHECK = (
    "python3 -c \"import ctypes; print(ctypes.CDLL('libmemlego.so.0').memlego_guard_check())\" 2>&1"
)
# It prints the first byte of a secret, as an untrusted function sees it and afterwards.
KEEPER = """
#include <memlego.h>
#include <stdio.h>
static char secret[8] = { 7 };
static void look(void *seen) { *(char *)seen = secret[0]; }
int main(void)
{
	char seen = 1;

	if (memlego_vault_register(secret, 8) || memlego_vault_call(look, &seen, 1, NULL))
		return perror("keeper"), 1;
	printf("%d %d\\n", seen, secret[0]);
}
"""
BUILD_KEEPER = "cc /usr/local/src/keeper.c -lmemlego -o /usr/local/bin/keeper"


class Debian:
    """Booted with a tenant's own cloud-config. It runs the next of `steps` at each nudge."""

    def __init__(self, rig, image, steps, runcmd=()):
        self._steps = list(steps)
        cases = "".join(f"{n}) {{ {step}; }} >/run/out ;;\n" for n, step in enumerate(steps))
        script = (images.HERE / "guest.sh").read_text() + (
            "say up\nwhile wait_for_nudge; do\n"
            "step=$(cat /var/step || echo 0); echo $((step + 1)) >/var/step; sync\n"
            f"case $step in\n{cases}esac 2>/dev/ttyS0\nsay step $step: $? $(cat /run/out)\ndone\n"
        )
        files = {
            "/usr/local/bin/memlego-load": LOAD,
            "/usr/local/src/keeper.c": KEEPER,
            "/usr/local/bin/steps": script,
            "/var/lib/cloud/scripts/per-boot/steps": "#!/bin/sh\nsystemd-run steps\n",
        }
        config = {
            "packages": ["hello"],
            "runcmd": ["touch /run/the-tenant-was-here", *runcmd],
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
        TOOLS,
        GUARD_CHECK,
        install := "memlego-guest vault install",
        use := "memlego-guest dirty 1 && MEMLEGO_GUARD=1 LD_PRELOAD=libmemlego-guard.so "
        "grep -q libmemlego-guard /proc/self/maps",
        GUARD_CHECK,
        uninstall := "memlego-guest vault uninstall",
        TOOLS,
        refused := "memlego-guest dirty 1 2>&1",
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

    assert debian.run(TOOLS) == ""
    assert "run 'sudo memlego-guest vault install'" in debian.run(GUARD_CHECK, status=70)
    assert "memlego-vault is installed" in debian.run(install)
    assert "pages written" in debian.run(use)
    assert debian.run(GUARD_CHECK) == "0"
    debian.run(uninstall)
    assert debian.run(TOOLS) == ""
    assert "run 'sudo memlego-guest vault install'" in debian.run(refused, status=1)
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
        TOOLS,
        not_fetched := "memlego-guest vault install 2>&1",
        vault := f"apt-get install -y memlego-vault >&2; {GUARD_CHECK}",
        purge := f"apt-get purge -y memlego-guest >&2; {SWAPS}; {TOOLS}",
        rpm := "rpm --install --nodeps /srv/mirror/*.rpm >&2",
        erase := f"rpm --erase memlego-vault memlego-guest >&2; {SWAPS}; "
        "find /usr/lib -name 'memlego*'",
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
    assert debian.run(TOOLS) == ""
    assert "install memlego-vault with apt or dnf" in debian.run(not_fetched, status=1)
    assert debian.run(vault) == "0"
    assert debian.run(purge) == "/dev/vdb"
    debian.server.until_missing("swap", "not running")
    debian.run(rpm)
    debian.until_swapping()
    assert debian.run(erase) == "/dev/vdb"


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_with_compiler_a_tenant_has_the_vault_from_the_first_boot(rig):
    steps = (keeper := f"cloud-init status --wait >&2; {BUILD_KEEPER}; keeper",)
    debian = Debian(rig, rig.image("debian-compiler"), steps, runcmd=["memlego-guest vault add"])
    assert debian.run(keeper) == "0 7"
    debian.until_swapping()


@contextmanager
def serving_the_releases_bundle(cloud, scratch):
    source = release.unpack(scratch / "source")
    main = "import sys, memlego_plugin.cli.main as m; sys.exit(m.main())"
    options = f"--kernel={images.kernel().headers.directory}", f"--dir={scratch}"
    tools.run(sys.executable, "-c", main, "bundle", "build", *options, cwd=source)
    with ExitStack() as stack:
        for compute in cloud.computes:
            bundle = compute.path(f"/var/lib/memlego/bundle/{archive.NAME}")
            stack.callback(bundle.write_bytes, bundle.read_bytes())
            bundle.write_bytes((scratch / archive.NAME).read_bytes())
        yield


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_with_compiler_a_guest_of_the_last_release_keeps_its_vault(cloud, rig, tmp_path):
    steps = (
        before := "cloud-init status --wait >&2; cat /usr/lib/memlego/version; "
        f"memlego-guest vault add >&2; {BUILD_KEEPER}; keeper",
        upgrade := "memlego-guest upgrade >&2; keeper; "
        f"until dkms status | grep -q 'vault/{archive.VERSION}.*installed'; do sleep 1; done; sync",
        after := "until [ -e /dev/memlego-vault ]; do sleep 1; done; keeper",
        remove := "memlego-guest remove >&2; dkms status; find /lib/modules -name 'memlego*'",
    )
    with serving_the_releases_bundle(cloud, tmp_path):
        debian = Debian(rig, rig.image("debian-compiler"), steps)
        assert debian.run(before) == f"{release.VERSION} 0 7"
    assert debian.run(upgrade) == "0 7"
    debian.reboot()
    assert debian.run(after) == "0 7"
    debian.until_swapping()
    assert debian.run(remove) == ""
