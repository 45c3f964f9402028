# SPDX-License-Identifier: Apache-2.0
"""One machine of the test cloud: its own processes, name, /etc, /var and /run.

The controller has the network namespace of the process that made it, and a compute its own.
"""

import os
import select
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from memlego_plugin import linux, tools
from memlego_plugin.sandbox import inside
from tests import debian
from tests.openstack.waiting import until

VENV = Path(sys.prefix)
"""It has nova, MemLego and the tests."""
SERVICES = VENV.with_name(
    max(Path(__file__).parent.glob("constraints-*")).stem.replace("constraints", "openstack")
)
"""The newest release's, which has every other service."""
DEVSTACK = Path(__file__).with_name("devstack")
ADDRESSES = {"controller": "10.78.0.1", "compute1": "10.78.0.11", "compute2": "10.78.0.12"}
OWN_PROGRAMS = "/var/cache/bin"
"""What a test installs on one machine."""
_SYSTEM_PATH = f"{OWN_PROGRAMS}:/usr/sbin:/usr/bin:/sbin:/bin"
PATH = f"{DEVSTACK.with_name('bin')}:{VENV}/bin:{SERVICES}/bin:{_SYSTEM_PATH}"
_PRIVATE = {"etc": "/etc", "lib": "/var/lib", "log": "/var/log", "cache": "/var/cache"}


class Machine:
    namespaces = ("--mount", "--uts", "--pid")

    def __init__(self, cloud_dir, name, services):
        self.name = name
        self.address = ADDRESSES[name]
        self.dir = cloud_dir / name
        self.environment = {
            "PATH": PATH,
            "HOME": "/var/lib/root",
            "LANG": "C.UTF-8",
            "VENV": str(VENV),
            "SERVICES": str(SERVICES),
            "ENABLED_SERVICES": services,
        }
        if checkout := os.environ.get("DEVSTACK"):
            self.environment["DEVSTACK"] = checkout
        self._pid_file = self.dir / "init.pid"

    @property
    def is_full(self):
        """Whether its cloud has Open vSwitch and cinder."""
        return self.dir.with_name("volumes").exists()

    @property
    def is_in_second_cell(self):
        """That cell's broker and conductor run on its only compute."""
        return self.name == "compute2" and self.dir.with_name("cells").exists()

    def power_on(self):
        """It lasts until `power_off`, or until this process ends in any way."""
        if not self.dir.exists():
            for name in ("lib/root", "log", "cache"):
                (self.dir / name).mkdir(parents=True)
            tools.run("cp", "--archive", "/etc", self.dir / "etc")
            hosts = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
            self.write("/etc/hosts", f"127.0.0.1 localhost\n{hosts}")
            self.write("/etc/resolv.conf", "")
            self.write("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n")
        unshare = [tools.find("unshare"), *self.namespaces, "--fork", "--mount-proc"]
        self._holder = subprocess.Popen(
            [*unshare, sys.executable, "-m", __name__, self.dir],
            cwd=Path(__file__).parents[3],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        said = self._holder.stdout.readline()
        assert said == b"ready\n", said + self._holder.stdout.read()
        pid = self._holder.pid
        self._pid_file.write_text(Path(f"/proc/{pid}/task/{pid}/children").read_text())

    def power_off(self):
        """The kernel ends a PID namespace's processes with its first one."""
        if self.is_on:
            init = os.pidfd_open(self.pid)
            signal.pidfd_send_signal(init, signal.SIGKILL)
            select.select([init], [], [])
            os.close(init)
        self._pid_file.unlink(missing_ok=True)

    @property
    def pid(self):
        return int(self._pid_file.read_text())

    @property
    def is_on(self):
        try:
            return self.path("/var/log").samefile(self.dir / "log")
        except OSError:
            return False

    def path(self, name):
        return Path(f"/proc/{self.pid}/root{name}")

    def write(self, name, text):
        """Works on a machine that is off too, for /etc."""
        path = self.dir / name[1:] if name.startswith("/etc/") else self.path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(text)

    def command(self, *words):
        return [tools.find("nsenter"), f"--target={self.pid}", *self.namespaces, *words]

    def run(self, *command, check=True, feed=""):
        result = subprocess.run(
            self.command(*command),
            input=feed,
            capture_output=True,
            text=True,
            env=self.environment,
            umask=0o022,
            check=False,
        )
        assert not (check and result.returncode), f"{command}: {result.stdout}{result.stderr}"
        return result

    def devstack(self, *words):
        self.run(DEVSTACK, *words)

    def start(self, service, command):
        self.stop(service)
        self.devstack("run_process", service, command)

    def start_rabbitmq(self):
        self.write("/etc/rabbitmq/rabbitmq.conf", "loopback_users = none\nlog.console = true\n")
        self.write("/etc/rabbitmq/rabbitmq-env.conf", "")
        words = [f"{key}={value}" for key, value in debian.RABBITMQ_ENVIRONMENT.items()]
        self.start("rabbit", shlex.join(["env", *words, str(debian.rabbitmq_server())]))

    def stop(self, service):
        self.devstack("stop_process", service)

    def restart(self, service):
        self.devstack("restart_service", service)

    @contextmanager
    def without(self, service):
        self.stop(service)
        try:
            yield
        finally:
            self.restart(service)

    @contextmanager
    def paused(self, service):
        pid = self.path(f"/run/{service}.process").read_text().strip()
        self.run("kill", "-STOP", pid)
        try:
            yield
        finally:
            self.run("kill", "-CONT", pid)

    def wait_for(self, service, is_ready):
        process = self.path(f"/proc/{self.path(f'/run/{service}.process').read_text().strip()}")

        def ready():
            assert process.exists(), f"{service} has ended:\n{self.log(service)[-3000:]}"
            return is_ready()

        until(ready, service, 300, lambda: self.log(service)[-3000:])

    def log(self, service):
        path = self.dir / f"log/{service}.log"
        return path.read_text(errors="replace") if path.exists() else ""


def _init(directory):
    os.umask(0o022)
    tools.run("hostname", directory.name)
    inside.mount_run_sys_and_dev(kvm=False)
    for name, target in _PRIVATE.items():
        linux.mount(directory / name, target, "", linux.MS_BIND)
    inside.add_qemu_user()
    # Orphans are reaped at once, as libvirt takes a zombie for a QEMU that lives.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _init(Path(sys.argv[1]))
