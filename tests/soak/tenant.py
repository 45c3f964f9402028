# SPDX-License-Identifier: Apache-2.0
"""One guest's work during a soak, and a watch on what must never happen to it."""

import random
import threading
from contextlib import closing, contextmanager, suppress

import libvirt

from memlego_plugin.errors import MemLegoError
from memlego_plugin.sandbox.load import Load

SIZES_MB = 20, 230
GREEDY_MB = 330
FILE_MB = 2


class Tenant:
    """Holds checksummed data of changing size, and sends checksummed streams to its `peer`."""

    def __init__(self, rig, name, peer, seed):
        self.name, self.peer = name, peer
        self.greedy = False
        self.pages_checked = self.streams_checked = 0
        self.least_mb = float("inf")
        self._rig, self._dice = rig, random.Random(f"{seed} {name}")
        self._failure = None
        self._watching = threading.Lock()

    def start(self):
        self._qemu, self._ending = self._rig.qemu(self.name), threading.Event()
        self._uuid = self._rig.uuid(self.name)
        self._rig.run(self.name, "pidof memlego-net || memlego-net serve")
        self._load = Load(self._rig, self.name)
        self._threads = [
            threading.Thread(target=self._guard, args=[job], daemon=True)
            for job in (self._work, self._watch)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self):
        """When its data has been checked once more."""
        self._ending.set()
        for thread in self._threads:
            thread.join()
        self._load.__exit__()
        self.check()
        self._rig.check_logs(self.name)

    @contextmanager
    def away(self):
        """Its guest is paused or has another QEMU meanwhile, and its work goes on afterwards."""
        self.check()
        with self._watching:
            yield
            self._qemu = self._rig.qemu(self.name)

    @contextmanager
    def interrupted(self, reboots=True):
        """Its work ends at whatever point it is, as when its guest loses its power."""
        self.check()
        self._rig.check_logs(self.name)
        self._ending.set()
        self._load.kill()
        for thread in self._threads:
            thread.join()
        self._load.__exit__()
        if isinstance(self._failure, BrokenPipeError) or "ended with" in str(self._failure):
            self._failure = None
        yield
        if reboots:
            self._rig.until(self._answers, 180)
        self.start()

    def check(self):
        if self._failure:
            raise self._failure
        assert self._rig.namespace.has(self._qemu), f"the QEMU of {self.name} has gone"

    def stream(self):
        self._rig.run(self.name, f"memlego-net check {self.peer} 200000 0.1")
        self.streams_checked += 1

    def serves(self):
        with suppress(MemLegoError):
            return self._rig.run(self.name, "pidof memlego-net")

    def _answers(self):
        with suppress(MemLegoError):
            return self._rig.run(self.name, "pidof memlego-net || true") == ""

    def _guard(self, job):
        try:
            job()
        except Exception as error:
            self._failure = self._failure or error

    def _work(self):
        self._load.do(f"file-resize {FILE_MB}")
        while not self._ending.is_set():
            size_mb = GREEDY_MB if self.greedy else self._dice.randrange(*SIZES_MB)
            self._load.do(f"resize {size_mb}")
            self._load.do("touch 1")
            self._load.do("file-direct 600")
            if self._dice.random() < 0.3:
                self._load.do(f"file-resize {FILE_MB}")
            assert self._load.do("verify").count == size_mb * 256
            self.pages_checked += size_mb * 256
            self._ending.wait(self._dice.uniform(0, 2))

    def _watch(self):
        """By libvirt's word, whenever there is one, and not the agent's."""
        while not self._ending.wait(0.25):
            with (
                self._watching,
                suppress(libvirt.libvirtError),
                closing(libvirt.open(self._rig.paths.uri)) as host,
            ):
                domain = host.lookupByUUIDString(self._uuid)
                assert domain.state()[0] == libvirt.VIR_DOMAIN_RUNNING, f"{self.name} is stopped"
                self.least_mb = min(self.least_mb, domain.memoryStats()["actual"] >> 10)
