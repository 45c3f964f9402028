# SPDX-License-Identifier: Apache-2.0
"""A host of many simulated guests: the real agent and libvirtd, and libvirt's test driver."""

import resource
import subprocess
import sys
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import libvirt

from memlego_plugin import tools
from memlego_plugin.conf.options import DEFAULT_OVERHEAD_MB
from memlego_plugin.errors import MemLegoError
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.sandbox import files
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.spec import Spec
from tests.crowd.agent import shared_use
from tests.guest.rig import Rig

RAM_MB, FLOOR_MB, IDLE_MB = 4096, 1024, 1200
_ROOT = Path(__file__).parents[2]
_DOMAIN = """<domain type='test'><name>g{index}</name><uuid>{uuid}</uuid>
<memory unit='M'>{ram_mb}</memory><currentMemory unit='M'>{size_mb}</currentMemory>
<os><type>hvm</type></os><devices><memballoon model='virtio'/>
<channel type='unix'><source mode='bind' path='{sockets}/g{index}'/>
<target type='virtio' name='org.memlego.agent.0'/></channel></devices></domain>"""


class Crowd(Rig):
    """Its guests are g0, g1 and so on. Every other one has the swap brick."""

    def __init__(self, directory, count, size_mb):
        super().__init__(directory)
        self.count, self._size_mb = count, size_mb
        self.pool_mb = 8 * count
        self.budget_mb = count * (size_mb + DEFAULT_OVERHEAD_MB) + self.pool_mb
        self.uri = self.paths.uri.replace("qemu+unix:///system", "test+unix:///default")
        self._sockets = directory / "daemons"

    @property
    def agent_pid(self):
        return int(self.paths.agent_pid.read_text())

    def mend(self):
        command = "tests.crowd.agent", self._sockets / "use", f"--config-file={self.paths.config}"
        self._spawn("agent", self.paths.agent_pid, *command)

        def is_up():
            with suppress(MemLegoError):
                return self.agent.call("capacity")

        self.until(is_up)

    def _spawn(self, name, pid_file, *words):
        command = ["env", f"PYTHONPATH={_ROOT}", sys.executable, "-m", *map(str, words)]
        self.namespace.spawn(command, self.paths.logs / f"{name}.log", pid_file)

    def _connect(self):
        with suppress(libvirt.libvirtError):
            return libvirt.open(self.uri)

    def _start_host(self):
        paths = self.paths
        self._sockets.mkdir(parents=True)
        paths.marker.touch()
        files.write_host(paths, Plan(self.budget_mb, self.pool_mb, ()))
        paths.config.write_text(paths.config.read_text().replace(paths.uri, self.uri))
        (self._sockets / "use").write_bytes(IDLE_MB.to_bytes(4, "little") * self.count)
        self.use_mb = shared_use(self._sockets / "use")
        self.namespace.create("tcg")
        (paths.root / "meminfo").write_text(f"MemTotal: {1 << 36} kB\nSwapTotal: 0 kB\n")
        tools.run(
            *self.namespace.enter(), "mount", "--bind", paths.root / "meminfo", "/proc/meminfo"
        )
        self.namespace.spawn(
            [tools.find("libvirtd")], paths.logs / "libvirtd.log", paths.libvirtd_pid
        )

    def _start_guests(self, connection, with_daemons):
        stock = connection.lookupByName("test")
        stock.destroy()
        stock.undefine()
        program, domains, script = self.paths.root / "stand_in", [], ""
        tools.run("cc", "-static", "-o", program, Path(__file__).with_name("stand_in.c"))
        for index in range(self.count):
            key, spec = str(uuid.uuid4()), Spec(FLOOR_MB, swap_mb=64 * (index % 2))
            sizes = {"ram_mb": RAM_MB, "size_mb": self._size_mb}
            xml = _DOMAIN.format(index=index, uuid=key, sockets=self._sockets, **sizes)
            domains.append(connection.defineXML(domain_xml.with_spec(xml, spec)))
            script += f"$0 -uuid {key} {domain_xml.window_link(key) if spec.swap_mb else ''} &\n"
        self.mend()
        self.until(
            lambda: sum(bool(g["window"]) for g in self.status()["guests"]) == self.count // 2,
            300,
            1,
        )
        self.kill(self.paths.agent_pid)
        (self.paths.root / "stand_ins").write_text(script)
        starting = [*self.namespace.enter(), "sh", "-c", '. "$0"s', program]
        subprocess.run(starting, stdout=subprocess.DEVNULL, check=True)
        for domain in domains:
            domain.create()
        if with_daemons:
            pid_file = self.paths.root / "daemons.pid"
            self._spawn("daemons", pid_file, "tests.crowd.daemons", self.uri, self._sockets)
        self.mend()

        def has_bricks(guest):
            return not guest["missing_bricks"] if with_daemons else guest["bricks"]

        def is_ready():
            with suppress(MemLegoError):
                return all(map(has_bricks, self.status()["guests"]))

        self.until(is_ready, 600, self.count / 200)


@contextmanager
def running(directory, count, size_mb, with_daemons=True):
    """The budget has `size_mb` for each guest."""
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    crowd = Crowd(directory, count, size_mb)
    try:
        crowd._start_host()
        # The test driver forgets its domains with its last connection.
        with closing(crowd.until(crowd._connect)) as connection:
            crowd._start_guests(connection, with_daemons)
            yield crowd
    finally:
        crowd.down()
