# SPDX-License-Identifier: Apache-2.0
"""A sandbox with the handles that tests need."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from memlego_plugin import conf, linux
from memlego_plugin.host import procfs
from memlego_plugin.sandbox.namespace import Namespace
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import AGENT, up

BIN = Path(sys.executable).parent
KEPT_LOGS = Path(__file__).parents[2] / "build/test-logs"
IDLE_CREDIT_MB = 8
_COMPLAINTS = "BUG|WARNING|Oops|on swap-device|Killed process"
_ALLOW_HUGE_PAGES = """
import ctypes, os, sys
PR_SET_THP_DISABLE = 41
assert not ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *[ctypes.c_ulong(0)] * 4)
os.execv(sys.argv[1], sys.argv[1:])
"""


def run(*command, check=True, **options):
    options = {"stdin": subprocess.DEVNULL} | options if "input" not in options else options
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert not (check and result.returncode), f"{command}: {result.stderr}"
    return result


class _WithHugePages(Namespace):
    """Guests have transparent huge pages, as on a real host.

    The agent stays without, which keeps it from tuning this machine's khugepaged. So that goes on
    refilling balloons, and the tests have it harder than a real host does.
    """

    def spawn(self, command, log, pid_file):
        if log.stem == "libvirtd":
            command = [sys.executable, "-Sc", _ALLOW_HUGE_PAGES, *command]
        return super().spawn(command, log, pid_file)


class Rig(Sandbox):
    def __init__(self, directory):
        super().__init__(directory)
        self.namespace = _WithHugePages(self.paths)

    def mend(self):
        up(self, self.stored()[0])

    @contextmanager
    def configured(self, text):
        """With more in its file. The agent is neither told nor restarted."""
        before = self.paths.config.read_text()
        self.paths.config.write_text(f"{before}\n{text}\n")
        try:
            yield
        finally:
            self.paths.config.write_text(before)

    def write_pool_size(self, size_mb):
        config = self.paths.config
        config.write_text(re.sub("(?m)^size_mb .*", f"size_mb = {size_mb}", config.read_text()))

    def reload(self):
        os.kill(int(self.paths.agent_pid.read_text()), signal.SIGHUP)

    def resize_pool(self, size_mb):
        self.write_pool_size(size_mb)
        self.reload()

    def start_agent(self):
        """Unlike `mend`, this waits for nothing."""
        command = [*AGENT, f"--config-file={self.paths.config}"]
        self.namespace.spawn(command, self.paths.logs / "agent.log", self.paths.agent_pid)

    def restart_agent(self):
        self.kill(self.paths.agent_pid)
        self.mend()

    def guest(self, name):
        return next(guest for guest in self.status()["guests"] if guest["name"] == name)

    def until(self, condition, timeout_s=90, pause_s=0.1):
        deadline = time.monotonic() + timeout_s
        while not (result := condition()):
            assert time.monotonic() < deadline, f"gave up waiting; status: {self.status()}"[:6000]
            time.sleep(pause_s)
        return result

    def until_guest(self, name, condition, timeout_s=90):
        self.until(lambda: condition(self.guest(name)), timeout_s)

    def swap_until(self, name, load, stored_mb):
        """Pages that beat their credit to the disk reach the pool when they are next swapped."""

        def stored():
            load.do("touch 1")
            return (self.guest(name)["swap"] or {"stored_mb": 0})["stored_mb"] >= stored_mb

        self.until(stored)

    def meminfo_mb(self, name, key):
        return int(self.run(name, f"awk '/^{key}:/ {{ print $2 }}' /proc/meminfo")) >> 10

    def swapped_mb(self, name):
        script = "awk '/^SwapTotal/ { n += $2 } /^Swap(Free|Cached)/ { n -= $2 } END { print n }'"
        return int(self.run(name, f"{script} /proc/meminfo")) >> 10

    def until_missing(self, name, brick, reason):
        self.until_guest(name, lambda guest: reason in guest["missing_bricks"].get(brick, ""))

    def until_bricks(self, name, *bricks):
        self.until_guest(name, lambda guest: guest["bricks"] == list(bricks))

    def cli(self, *words, check=True, inside=False):
        command = BIN / "memlego", "--config-file", self.paths.config, *words
        return run(*self.namespace.enter() * inside, *command, check=check)

    def fetch(self, url):
        """From a server in the sandbox's network."""

        def fetch():
            linux.enter_network_namespace(Path(f"/proc/{self.namespace.members()[0]}/ns/net"))
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(url, timeout=60) as answer:
                return answer.read().decode()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(fetch).result()

    def virsh(self, *words, **options):
        return run("virsh", "--connect", self.paths.uri, *words, **options)

    def uuid(self, name):
        return self.virsh("domuuid", name).stdout.strip()

    def qemu(self, name):
        return procfs.find_qemu(self.uuid(name))

    def window(self, uuid):
        pool = self.namespace.path(conf.load([self.paths.config]).pool_dir)
        return next(pool.glob(f"*/{uuid}"), pool / uuid) / "window"

    def backed_mb(self, name):
        return self.window(self.uuid(name)).stat().st_blocks * 512 / (1 << 20)

    def kill(self, pid_file):
        assert self.host.runs(pid_file)
        run(*self.host.command(["sh", "-c", 'kill -KILL "$(cat "$0")"', str(pid_file)]))
        self.until(lambda: not self.host.runs(pid_file))

    @contextmanager
    def stopped(self, pid):
        assert self.namespace.has(pid)
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def check_logs(self, *names):
        assert "Traceback" not in (self.paths.logs / "agent.log").read_text()
        script = f"dmesg | grep -E -A 40 '{_COMPLAINTS}' || true"
        with ThreadPoolExecutor() as threads:
            for complaints in threads.map(lambda name: self.run(name, script), names):
                assert complaints == ""


@contextmanager
def running(label, budget_mb, pool_mb, *guests, kind=Rig, accel="auto", host_swap_mb=0):
    """The logs are kept under build/test-logs."""
    # Not /tmp, which may be in RAM. The name has what XML, URIs and shells must not trip on.
    with tempfile.TemporaryDirectory(prefix="memlego test &%d'-", dir="/var/tmp") as directory:
        rig = kind(Path(directory))
        try:
            up(
                rig,
                (Plan.checked if guests else Plan)(budget_mb, pool_mb, guests, host_swap_mb),
                accel,
            )
            yield rig
        finally:
            rig.down()
            if rig.paths.logs.exists():
                shutil.copytree(rig.paths.logs, KEPT_LOGS / label, dirs_exist_ok=True)
