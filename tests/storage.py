# SPDX-License-Identifier: Apache-2.0
"""Disks to plug into a sandbox's guests, among them one with programs that the guests lack."""

import os

from lxml import etree
from lxml.builder import E

from memlego_plugin import tools
from memlego_plugin.sandbox import cache, image, layout

PROGRAMS = "/mnt/programs"
"""In the guest, to chroot into. It shares the guest's /mnt/data."""
# Reads, writes and discards, each block checked against what was last written to it.
FIO_JOB = """
[global]
directory=/mnt/data
filename_format=$jobname
verify=crc32c
verify_fatal=1
verify_state_save=0
verify_backlog=64
size=8M
time_based
runtime=${RUNTIME}
randrepeat=0
[direct]
rw=randrw
rwmixread=70
direct=1
bsrange=4k-32k
ioengine=libaio
iodepth=8
serialize_overlap=1
[buffered]
rw=randwrite
bs=4k
size=2M
fsync=32
[rereader]
filename=direct
rw=randread
direct=1
verify=0
ioengine=libaio
iodepth=4
"""
_DISCARDS = """
while [ ! -e /run/enough ]; do
    dd if=/dev/urandom of=/run/piece bs=64k count=8 2>/dev/null
    dd if=/run/piece of=/mnt/data/piece bs=16k oflag=direct 2>/dev/null
    for pass in 1 2; do
        dd if=/mnt/data/piece bs=16k count=12 iflag=direct 2>/dev/null | cmp -n 196608 - /run/piece
    done
    rm /mnt/data/piece
    sync -f /mnt/data
done
"""


def programs(*packages):
    """A directory with Debian's root/, and the same as disk.raw."""

    def build(directory):
        suite, mirrors = image.debian_archive()
        tools.run(
            *("unshare", "--mount", "mmdebstrap", "--variant=essential"),
            f"--include={','.join(packages)}",
            *(f"--dpkgopt=path-exclude=/usr/share/{each}/*" for each in ("doc", "locale", "man")),
            *(suite, directory / "root", *mirrors),
        )
        (directory / "root/mnt/data").mkdir()
        tools.run(
            "mke2fs", "-q", "-t", "ext4", "-d", directory / "root", directory / "disk.raw", "1G"
        )

    return cache.built(f"programs-{'-'.join(packages)}", "1", build)


def plug(rig, name, target, source, *children, cache_mode="none", serial=None):
    """A copy of the file `source`, or a blank disk of that many MiB. Returns its file."""
    path = rig.paths.guests / name / f"{target}.raw"
    if isinstance(source, int):
        tools.run("truncate", f"--size={source}M", path)
    else:
        tools.run("cp", "--sparse=always", source, path)
    os.chown(path, *layout.qemu_ids())
    io = "native" if cache_mode == "none" else "io_uring"
    disk = E.disk(
        E.driver(name="qemu", type="raw", cache=cache_mode, io=io, discard="unmap"),
        E.source(file=str(layout.GUESTS_INSIDE / name / path.name)),
        E.target(dev=target, bus="scsi" if target.startswith("sd") else "virtio"),
        E.serial(serial or target),
        *map(E, children),
        type="file",
        device="disk",
    )
    rig.virsh(
        "attach-device", name, "/dev/stdin", "--persistent", input=etree.tostring(disk).decode()
    )
    return path


def device(rig, name, serial):
    """What the guest calls the disk, once it has found it."""
    script = f"grep -las '{serial}$' /sys/block/*/serial /sys/block/*/device/vpd_pg80 || true"
    return "/dev/" + rig.until(lambda: rig.run(name, script)).split("/")[3]


def mount_programs(rig, name, serial):
    rig.run(
        name,
        f"""mkdir -p {PROGRAMS} /mnt/data; mount -o ro {device(rig, name, serial)} {PROGRAMS}
        for place in dev proc sys; do mount --rbind /$place {PROGRAMS}/$place; done
        for place in run tmp; do mount -t tmpfs none {PROGRAMS}/$place; done""",
    )


def verifying(seconds):
    """A script that fails on a wrong byte. /mnt/data is mounted with discard."""
    return f"""
        rm -f /run/enough
        sh -ec '{_DISCARDS}' & discarding=$!
        RUNTIME={seconds} chroot {PROGRAMS} fio - >/run/fio <<'END'\n{FIO_JOB}\nEND
        touch /run/enough
        wait $discarding
    """
