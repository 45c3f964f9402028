# SPDX-License-Identifier: Apache-2.0
"""A second host's agent in a sandbox, which has no guests and lends its memory."""

import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from pymemcache.client.base import Client

from memlego_plugin import linux, tools
from memlego_plugin.api.client import Client as Agent
from memlego_plugin.conf.options import DEFAULT_LEND_PORT
from memlego_plugin.host import procfs
from memlego_plugin.sandbox.up import AGENT
from tests import debian
from tests.soak import broker

NAME = "lender"
ADDRESS = "127.0.0.1", DEFAULT_LEND_PORT
_CONFIG = """
[DEFAULT]
transport_url = {url}
[host]
name = {name}
budget_mb = {budget_mb}
state_dir = /run/lender/state
[pool]
dir = /run/lender/pool
doorbell_dir = /run/lender/doorbell
[libvirt]
uri = test:///run/lender/node.xml
[api]
socket = {socket}
[metrics]
port = 0
[remote_cache]
lend_mb = {size_mb}
address = {address}
"""


def children(pid, pattern):
    return [*map(int, tools.run("pgrep", f"--parent={pid}", "--full", pattern).split())]


def memory_of(pid):
    """All that a process has written."""
    maps = re.findall(r"(?m)^(\w+)-(\w+) rw-p", Path(f"/proc/{pid}/maps").read_text())
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        spans = ((int(start, 16), int(end, 16)) for start, end in maps)
        return b"".join(os.pread(memory.fileno(), end - start, start) for start, end in spans)


class Lender:
    def __init__(self, rig, size_mb, borrow_ratio):
        """The sandbox's own agent is restarted, to borrow."""
        self._rig, paths = rig, rig.paths
        self.agent = Agent(paths.root / "lender.sock")
        self.config = paths.root / "lender.conf"
        self._pid_file = paths.root / "lender.pid"
        self._proxy = None
        broker.start(rig, paths.root / "rabbitmq.pid")
        (home := rig.namespace.path(Path("/run/lender"))).mkdir()
        (home / "node.xml").write_text("<node/>")
        # Where its user can reach it.
        tools.run("install", debian.memcached(), home)
        own = {"size_mb": size_mb, "budget_mb": 2 * size_mb, "socket": paths.root / "lender.sock"}
        url = broker.TRANSPORT_URL
        self.config.write_text(_CONFIG.format(url=url, name=NAME, address=ADDRESS[0], **own))
        with paths.config.open("a") as config:
            config.write(f"[DEFAULT]\ntransport_url = {url}\n")
            config.write(f"[remote_cache]\nborrow_ratio = {borrow_ratio}\n")
        self.restart()
        rig.restart_agent()

    def restart(self):
        if self._pid_file.exists():
            self._rig.kill(self._pid_file)
        path = f"PATH=/run/lender:{os.environ['PATH']}"
        command = ["env", path, *AGENT, f"--config-file={self.config}"]
        self._rig.namespace.spawn(command, self._rig.paths.logs / "lender.log", self._pid_file)

    @property
    def server(self):
        (pid,) = children(self._pid_file.read_text().strip(), "memcached")
        return pid

    @property
    def relay(self):
        (pid,) = children(self._rig.paths.agent_pid.read_text().strip(), "cache.relay")
        return pid

    def held_mb(self):
        return procfs.resident_mb(self.server, 0) + procfs.resident_mb(self.relay, 0)

    def kill_server(self):
        os.kill(self.server, signal.SIGKILL)

    def login(self):
        command = Path(f"/proc/{self.server}/cmdline").read_text()
        logins = Path(f"/proc/{self.server}/fd", re.search(r"self/fd/(\d+)", command)[1])
        return logins.read_text().strip().replace(":", " ")

    @contextmanager
    def client(self):
        """As the lender itself could use it."""

        def connect():
            linux.enter_network_namespace(Path(f"/proc/{self.server}/ns/net"))
            client = Client(ADDRESS, default_noreply=False)
            client.set("login", self.login())
            return client

        with ThreadPoolExecutor(1) as thread, closing(thread.submit(connect).result()) as client:
            yield client

    def items(self):
        keys = set(re.findall(rb"[0-9a-f]{12}0000[0-9a-f]{4}", memory_of(self.server)))
        with self.client() as client:
            return client.get_many([*keys])

    def delay(self, ms):
        """The first call puts a proxy in the way, to which the borrower comes with nothing."""
        paths = self._rig.paths
        (file := paths.root / "delay-ms").write_text(str(ms))
        if self._proxy:
            self._proxy.send_signal(signal.SIGHUP)
            return
        command = ["env", f"PYTHONPATH={Path(__file__).parents[1]}", sys.executable]
        command += ["-m", "tests.slow_network", self.config, file, self.login()]
        log, pid_file = paths.logs / "slow-network.log", paths.root / "slow-network.pid"
        self._proxy = self._rig.namespace.spawn(command, log, pid_file)
        self._rig.until(lambda: "connected" in log.read_text())
