# SPDX-License-Identifier: Apache-2.0
"""A swap disk on which each request takes a millisecond more, however many there are at once."""

from lxml import etree
from lxml.builder import E

from memlego_plugin import tools
from memlego_plugin.sandbox import cache
from tests.bench import hands

NAME = "vdd"
_SOCKET = "/run/slow-disk.sock"


def plug(sandbox, guest):
    root, paths = cache.package("nbdkit"), sandbox.paths
    (plugin,), (delay,) = (root.rglob(f"nbdkit-{n}.so") for n in ("memory-plugin", "delay-filter"))
    command = [root / "usr/bin/nbdkit", "--foreground", "--threads=64", f"--unix={_SOCKET}"]
    command += [f"--filter={delay}", plugin, "1G", "delay-read=1ms", "delay-write=1ms"]
    sandbox.namespace.spawn(command, paths.logs / "nbdkit.log", paths.root / "nbdkit.pid")
    hands.until(lambda: sandbox.run(None, f"chmod 666 {_SOCKET} && echo yes || true"))
    disk = E.disk(
        E.driver(name="qemu", type="raw"),
        E.source(E.host(transport="unix", socket=_SOCKET), protocol="nbd"),
        E.target(dev=NAME, bus="virtio"),
        type="network",
    )
    attach = "--connect", paths.uri, "attach-device", guest, "/dev/stdin"
    tools.run("virsh", *attach, feed=etree.tostring(disk, encoding="unicode"))
    sandbox.run(guest, f"until mkswap /dev/{NAME} 2>/dev/null; do sleep 0.1; done")
