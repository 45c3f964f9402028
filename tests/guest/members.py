# SPDX-License-Identifier: Apache-2.0
"""A trust group in a sandbox, with the handles that its tests need."""

import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from memlego_plugin.bundle import sources
from memlego_plugin.sandbox import kernels, layout
from tests.guest.rig import run, running

REGION_MB = 32
GUESTS = {"a": "trust_group=g", "b": "trust_group=G,machine=q35,vcpus=2", "c": "trust_group=h"}
BUDGET_MB = 1200
_HERE = Path(__file__).parent


def address(name, version=4):
    index = list(GUESTS).index(name)
    return str(layout.guest_address(index)) if version == 4 else f"fd77::{index + 1}"


def build_programs(scratch):
    """Returns an archive of those that use libmemlego, for `install_programs`."""
    sources.install_library(scratch, "1")
    environment = {**os.environ, "PKG_CONFIG_PATH": str(scratch / "usr/share/pkgconfig")}
    query = f"--define-variable=prefix={scratch}/usr", "--cflags", "--libs", "memlego"
    flags = run("pkg-config", *query, env=environment).stdout.split()
    flags += ["-O2", "-Wall", "-Wextra", "-Werror", f"-I{sources.SOURCES}/include"]
    programs = [_HERE / "scribbler.c", _HERE / "shm_tool.c"]
    programs += (scratch / f"usr/share/memlego/examples/{name}.c" for name in ("board", "relay"))
    for source in programs:
        run("cc", source, *flags, "-o", scratch / source.stem)
    run("tar", "-C", scratch, "-cf", scratch / "programs", *(each.stem for each in programs))
    return scratch / "programs"


def install_programs(rig, name, archive):
    rig.push(name, archive, "/run")
    rig.run(name, "tar -C /usr/bin -xf /run/programs; rm /run/programs; sync")


@contextmanager
def three_guests(scratch, kernel):
    """a and b are in one group, and c in another. The `kernel` is b's."""
    programs = build_programs(scratch)
    guests = []
    for name, keys in GUESTS.items():
        ram_mb = 288 if (name, kernel) == ("b", kernels.DEBUG) else 192
        own = f",kernel={kernel}" * (name == "b")
        guests.append(f"{name}:ram_mb={ram_mb},min_mb={ram_mb},pipe=true,{keys}{own}")
    with running(f"pipe-{kernel}", BUDGET_MB, 2 * REGION_MB, *guests) as rig:

        def prepare(name):
            install_programs(rig, name, programs)
            furnish(rig, name)

        with ThreadPoolExecutor() as threads:
            list(threads.map(prepare, GUESTS))
        yield rig


def furnish(rig, name):
    rig.run(name, f"ip address add {address(name, 6)}/64 dev eth0 nodad; memlego-net serve")


def member(rig, name):
    found = (m for group in rig.status()["groups"] for m in group["members"] if m["name"] == name)
    return next(found, {})


def until_piped(rig, *names):
    for name in names:
        others = sorted(set(names) - {name})
        rig.until(lambda n=name, o=others: sorted(member(rig, n).get("peers") or ()) == o)
        rig.until_bricks(name, "balloon", "demand", "pipe")


def join(rig, name, group):
    rig.cli("domain", "set", name, f"--trust-group={group}")


def nic_bytes(rig, name, script):
    """What a script sends to other guests by the NIC, give or take its own login."""
    counter = "cat /sys/class/net/eth0/statistics/tx_bytes"
    before, after = rig.run(name, f"{counter}; ({script}) >/dev/null; {counter}").split()
    return int(after) - int(before)


def regions_mapped(rig, name):
    lines = Path(f"/proc/{rig.qemu(name)}/maps").read_text().splitlines()
    return {line.split("memlego.")[1].split()[0] for line in lines if "memfd:memlego." in line}


def read_region(rig, name):
    """As any member could."""
    process = Path(f"/proc/{rig.qemu(name)}")
    maps = (process / "maps").read_text().splitlines()
    (span,) = (line.split()[0] for line in maps if "memfd:memlego." in line)
    return (process / "map_files" / span).read_bytes()


class Stream:
    """One TCP connection whose every byte is checked."""

    def __init__(self, rig, source, target):
        self._rig = rig
        self._lines = []
        command = rig.command(source, ["memlego-net", "check", address(target), "262144", "1e9"])
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        self._process = subprocess.Popen(command, text=True, **pipes)
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self):
        for line in self._process.stdout:
            self._lines.append(line)

    def __enter__(self):
        self.flows()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def flows(self):
        def has_gone_on():
            assert self._process.poll() is None, self._lines[-3:]
            return len(self._lines) >= wanted

        wanted = len(self._lines) + 2
        self._rig.until(has_gone_on)


class Shm:
    """One process of shm_tool."""

    def __init__(self, rig, name, errors=None):
        """`errors` is a file in the guest."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = rig.command(name, ["shm_tool", *filter(None, [errors])])
        self._process = subprocess.Popen(command, text=True, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def __call__(self, command, number=0, name="-"):
        print(command, name, number, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline().strip()
        return int(answer) if answer.isdigit() else answer
