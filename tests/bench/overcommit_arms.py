# SPDX-License-Identifier: Apache-2.0
"""One step of one arm of the overcommit benchmark: ARM start|warm|peaks KERNEL.

It is for an emulated host only, as it changes swap, zswap and cgroups.
"""

import json
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from lxml import etree
from lxml.builder import E

from memlego_plugin import linux, tools
from memlego_plugin.conf.options import DEFAULT_OVERHEAD_MB
from memlego_plugin.errors import MemLegoError
from memlego_plugin.host import procfs
from memlego_plugin.sandbox import domain
from memlego_plugin.sandbox.meter import Meter
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import up
from tests.bench import overcommit_load as load
from tests.bench.overcommit_load import BUDGET_MB, GUESTS, RAM_MB
from tests.emulated_host import SCRATCH, SWAP_DISK, is_inside

FLOOR_MB = 88
POOL_MB = 16
SWAP_DISK_MB = 256
OVERHEAD_MB = 32
"""A QEMU under KVM holds no translated code. One that holds more is charged for it."""
ZSWAP_PERCENT = 20
"""Of the budget: the kernel's default for a host of that size."""

_CGROUPS = Path("/sys/fs/cgroup")
_ZSWAP = Path("/sys/module/zswap/parameters")
_SETTLE_S = 300
# Less often than usual, as metering shares one slow CPU with the guests.
_SAMPLE_S = 1.0


class Arm:
    def __init__(self):
        self.sandbox = Sandbox(SCRATCH / "box")

    def bring_up(self, pool_mb, keys):
        """With room for all at full RAM. The arm imposes the budget."""
        roomy_mb = len(GUESTS) * (RAM_MB + DEFAULT_OVERHEAD_MB) + 2 * pool_mb
        plan = Plan.checked(roomy_mb, pool_mb, [f"{g}:ram_mb={RAM_MB},{keys}" for g in GUESTS])
        plain = domain.build

        def build(*arguments):
            root = etree.fromstring(plain(*arguments))
            self.edit(root.find("devices"))
            return etree.tostring(root, encoding="unicode")

        with mock.patch.object(domain, "build", build):
            up(self.sandbox, plan, "kvm")
        load.prepare(self.sandbox)
        return plan

    def edit(self, devices):
        """Uncached, as nova's disks are, so that the host holds no second copy."""
        disk = E.disk(
            E.driver(name="qemu", type="raw", cache="none", io="native"),
            E.source(file=str(SCRATCH / load.FILE_DISK)),
            E.target(dev="vdd", bus="virtio"),
            E.serial("files"),
            E.readonly(),
            type="file",
        )
        devices.append(disk)

    def kill(self, pid_file):
        pid = int(pid_file.read_text())
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)

    def peaks(self):
        with self.watch() as details:
            operations, seconds = load.peaks(self.sandbox)
        return {
            "per_second": round(sum(operations.values()) / seconds, 1),
            "budget_mb": BUDGET_MB,
            **details,
            "operations": operations,
            "seconds": round(seconds, 1),
        }


class MemLego(Arm):
    def start(self, kernel):
        keys = f"min_mb={FLOOR_MB},swap_mb={POOL_MB},swap_disk_mb={SWAP_DISK_MB},kernel={kernel}"
        plan = self.bring_up(POOL_MB, keys)
        # Balloons are so slow here that booting within the budget would outlast the agent's wait.
        config = self.sandbox.paths.config
        limits = f"budget_mb = {BUDGET_MB}\noverhead_mb = {OVERHEAD_MB}"
        config.write_text(config.read_text().replace(f"budget_mb = {plan.budget_mb}", limits))
        load.warm(self.sandbox)
        self.kill(self.sandbox.paths.agent_pid)
        up(self.sandbox, plan, "kvm")
        deadline = time.monotonic() + _SETTLE_S
        while (status := self.sandbox.status())["host"]["used_mb"] > BUDGET_MB:
            if time.monotonic() > deadline:
                raise MemLegoError(f"the guests do not shrink to the budget: {status}")
            time.sleep(2)

    @contextmanager
    def watch(self):
        details = {}
        with Meter(self.sandbox, _SAMPLE_S) as meter:
            yield details
        details["held_mb"] = meter.peak_mb


class Today(Arm):
    cgroup = _CGROUPS / "guests"

    def start(self, kernel):
        tools.run("modprobe", "lz4")
        zswap = {
            "compressor": "lz4",
            "zpool": "zsmalloc",
            "max_pool_percent": round(ZSWAP_PERCENT * BUDGET_MB / procfs.ram_mb()),
            "enabled": "Y",
        }
        for key, value in zswap.items():
            (_ZSWAP / key).write_text(str(value))
        # Readahead only wastes work on reads as random as these.
        Path("/proc/sys/vm/page-cluster").write_text("0")
        Path("/proc/sys/vm/swappiness").write_text("100")
        tools.run("swapon", SWAP_DISK)

        # Read before joining the cgroup, as the other arm is not charged for QEMU's code either.
        Path(tools.find("qemu-system-x86_64")).read_bytes()
        (_CGROUPS / "cgroup.subtree_control").write_text("+memory")
        self.cgroup.mkdir()
        (self.cgroup / "memory.max").write_text(f"{BUDGET_MB}M")
        (self.cgroup / "cgroup.procs").write_text(str(os.getpid()))
        # A host without balloons keeps its huge pages.
        with mock.patch.object(linux, "disable_huge_pages", return_value=None):
            self.bring_up(0, f"daemon=off,kernel={kernel}")
        (_CGROUPS / "cgroup.procs").write_text(str(os.getpid()))
        # They were needed only to start the guests.
        self.kill(self.sandbox.paths.agent_pid)
        self.kill(self.sandbox.paths.libvirtd_pid)
        load.warm(self.sandbox)

    def edit(self, devices):
        super().edit(devices)
        devices.find("memballoon").set("freePageReporting", "on")

    @contextmanager
    def watch(self):
        details = {}
        samples, over = [self._counters()], threading.Event()

        def follow():
            while not over.wait(_SAMPLE_S):
                samples.append(self._counters())

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        yield details
        over.set()
        follower.join()
        before, after = samples[0], samples[-1]
        # What the meter counts, and zswap's compressed pages, which the limit covers too.
        details["held_mb"] = max(s["anon"] + s["shmem"] + s["zswap"] for s in samples) >> 20
        details["zswap_mb"] = after["zswap"] >> 20
        details["major_faults"] = after["pgmajfault"] - before["pgmajfault"]
        details["zswap_faults"] = after["zswpin"] - before["zswpin"]

    def _counters(self):
        lines = (self.cgroup / "memory.stat").read_text().splitlines()
        return {name: int(value) for name, value in map(str.split, lines)}


def main(name, step, kernel):
    if not is_inside():
        sys.exit("this is not an emulated host: call tests.bench.overcommit.measure")
    arm = {"MemLego": MemLego, "today": Today}[name]()
    if step == "start":
        arm.start(kernel)
    elif step == "warm":
        load.warm(arm.sandbox)
    else:
        print(json.dumps({"arm": name, **arm.peaks()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
