# SPDX-License-Identifier: Apache-2.0
"""Runs a command on the QEMU and libvirt that MEMLEGO_STACK names: python -m tests.stack COMMAND

"system" is what the machine has installed. "backports" is that of Debian's backports, unpacked
into the cache and laid over /usr in a mount namespace of the command's own. Sandboxes, the test
cloud and the emulated host all start from that namespace, and the machine sees none of it.
"""

import ctypes
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

from memlego_plugin import linux, tools
from memlego_plugin.sandbox import cache

NAME = os.environ.get("MEMLEGO_STACK", "system")

# The libraries that these need are those of the system's QEMU and libvirt, and libjson-c5.
_PACKAGES = (
    "libvirt0",
    "libvirt-clients",
    "libvirt-common",
    "libvirt-daemon",
    "libvirt-daemon-common",
    *(f"libvirt-daemon-driver-{name}" for name in ("nodedev", "qemu", "secret", "storage")),
    "qemu-system-common",
    "qemu-system-data",
    "qemu-system-x86",
    "qemu-utils",
    "seabios",
)
# These are replaced whole, as neither program can load a module of another version.
_MODULES = ("usr/lib/x86_64-linux-gnu/libvirt", "usr/lib/x86_64-linux-gnu/qemu")
_CLONE_NEWNS = 0x20000
_MS_PRIVATE = 0x40000


def backports():
    """The directory that has the packages' files."""

    def unpack(root):
        suite = platform.freedesktop_os_release()["VERSION_CODENAME"]
        line = f"deb $(REPO_URI) {suite}-backports main"
        ours = "Origin: Debian", f"Codename: {suite}"
        mirrors = tools.run("apt-get", "indextargets", "--format", line, *ours).splitlines()
        assert mirrors, f"apt knows no mirror of Debian {suite}: run 'apt-get update'"
        with tempfile.TemporaryDirectory() as state:
            Path(state, "lists/partial").mkdir(parents=True)
            Path(state, "sources.list").write_text(mirrors[0])
            apt = (
                "apt-get",
                f"-oDir::Etc::SourceList={state}/sources.list",
                "-oDir::Etc::SourceParts=-",
                f"-oDir::State::Lists={state}/lists",
                "-oDir::State::Status=/dev/null",
                f"-oDir::Cache={state}",
            )
            tools.run(*apt, "update", "--error-on=any")
            tools.run(*apt, "download", *_PACKAGES, cwd=Path(state))
            for package in Path(state).glob("*.deb"):
                tools.run("dpkg-deb", "--extract", package, root)

    return cache.built("backports", cache.fingerprint(_PACKAGES), unpack)


def build_tcg_migration(library):
    """What a QEMU must preload to migrate an emulated guest."""
    source = Path(__file__).with_name("tcg_migration.c")
    tools.run("cc", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o", library, source)


def check_running(virsh, qemu_pid, agent_pid, proc=Path("/proc")):
    """That a host's libvirtd, a guest's QEMU and the agent's library are of the stack asked for."""
    said = virsh("version", "--daemon").stdout
    maps = (proc / f"{agent_pid}/maps").read_text()
    running = {
        "QEMU": tools.run(f"{proc}/{qemu_pid}/exe", "--version").split()[3],
        "libvirtd": re.search(r"daemon: (\S+)", said)[1],
        "virsh": re.search(r"Using library: libvirt (\S+)", said)[1],
        "agent": re.search(r"libvirt\.so\.0\.(\d+)\d{3}\.", maps)[1],
    }
    majors = {name: int(version.split(".")[0]) for name, version in running.items()}
    qemu, libvirt = (10, 11) if NAME == "backports" else map(_installed, ("qemu-utils", "libvirt0"))
    assert majors == {"QEMU": qemu} | dict.fromkeys(("libvirtd", "virsh", "agent"), libvirt), (
        running
    )


def check_huge_pages(qemu_pid, proc=Path("/proc")):
    """That a guest has them, as on a real host, unless the machine gives them to no one."""
    offered = "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    memory = (proc / f"{qemu_pid}/smaps_rollup").read_text()
    assert bool(re.search(r"AnonHugePages: +[1-9]", memory)) == offered, memory


def _installed(package):
    version = tools.run("dpkg-query", "--show", "--showformat=${source:Upstream-Version}", package)
    return int(version.split(".")[0])


def _lay_over_usr(root):
    # By relative names, as the cache's path may have a comma or a colon, which are syntax here.
    here = Path.cwd()
    os.chdir(root)
    # One by one, so that /usr/local and /usr/src, where a checkout may be, stay as they are.
    for each in Path("usr").iterdir():
        linux.mount("backports", f"/{each}", "overlay", 0, f"lowerdir={each}:/{each}")
    for each in _MODULES:
        linux.mount(each, f"/{each}", "", linux.MS_BIND)
    os.chdir(here)


def _main(command):
    if NAME not in ("backports", "system"):
        sys.exit(f"{NAME!r} is not a stack: use backports or system")
    if NAME == "backports":
        root = backports()
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS):
            sys.exit(f"unshare: {os.strerror(ctypes.get_errno())}: run the tests as root")
        linux.mount("", "/", "", _MS_PRIVATE | linux.MS_REC)
        _lay_over_usr(root)
    os.execvp(command[0], command)


if __name__ == "__main__":
    _main(sys.argv[1:])
