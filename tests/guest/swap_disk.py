# SPDX-License-Identifier: Apache-2.0
"""Faults in a running guest's swap disk, by QEMU's blkdebug under the disk's format node."""

import json
from contextlib import contextmanager
from unittest import mock

from lxml import etree
from lxml.builder import E

from memlego_plugin.sandbox import domain

# So that little data is enough to swap.
CONFINE = """
mkdir -p /run/cgroup
[ -e /run/cgroup/cgroup.procs ] || mount -t cgroup2 none /run/cgroup
echo +memory >/run/cgroup/cgroup.subtree_control
mkdir -p /run/cgroup/load
echo 16M >/run/cgroup/load/memory.max
echo $$ >/run/cgroup/load/cgroup.procs
"""
_DEVICE = "/machine/peripheral/virtio-disk1/virtio-backend"


def with_format_node():
    """Start the guests under this. libvirt 11 gives a raw disk that node only if it has a slice."""

    def sliced(guest, *arguments, build=domain.build):
        root = etree.fromstring(build(guest, *arguments))
        whole = E.slice(type="storage", offset="0", size=str(guest.swap_disk_mb << 20))
        root.find("devices/disk[serial='swap']/source").append(E.slices(whole))
        return etree.tostring(root, encoding="unicode")

    return mock.patch.object(domain, "build", sliced)


@contextmanager
def _blkdebug(rig, name, options):
    def qmp(command, arguments):
        request = json.dumps({"execute": command, "arguments": arguments})
        return json.loads(rig.virsh("qemu-monitor-command", name, request).stdout)["return"]

    def put_on(child):
        raw = {"driver": "raw", "node-name": nodes["raw"], "file": child, "cache": cache}
        qmp("blockdev-reopen", {"options": [raw]})

    listed = qmp("query-named-block-nodes", {"flat": True})
    nodes = {n["drv"]: n["node-name"] for n in listed if "/swap.raw" in n["file"]}
    cache = {"direct": True}
    faults = {"driver": "blkdebug", "node-name": "faults", "image": nodes["file"], "cache": cache}
    qmp("blockdev-add", faults | options)
    put_on("faults")
    try:
        yield
    finally:
        put_on(nodes["file"])
        qmp("blockdev-del", {"node-name": "faults"})


def failing_writes(rig, name):
    return _blkdebug(rig, name, {"inject-error": [{"event": "write_aio", "iotype": "write"}]})


@contextmanager
def holding_next_write(rig, name):
    """Later writes overtake it."""

    def qemu_io(command):
        rig.virsh("qemu-monitor-command", name, "--hmp", f'qemu-io -d {_DEVICE} "{command}"')

    with _blkdebug(rig, name, {}):
        qemu_io("break write_aio held")
        try:
            yield
        finally:
            qemu_io("remove_break held")
