# SPDX-License-Identifier: Apache-2.0
"""A sandbox's host with swap and cgroups of its own: an emulated machine on the sandbox's bridge.

libvirtd, the agent and the guests run in it, the guests under its KVM. It shares the sandbox's
guests, logs and configuration, and its sockets are forwarded to their usual places.
"""

import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from memlego_plugin import tools
from memlego_plugin.errors import UnavailableError
from memlego_plugin.sandbox import cache, emulator, files, layout, ssh
from memlego_plugin.sandbox.layout import Layout
from memlego_plugin.sandbox.namespace import Namespace
from memlego_plugin.sandbox.plan import HOST_OWN_MB, Plan

# The first whose reclaim sees which pages KVM's guests have used, when it ages them.
_SERIES = "6.12"
_TAP = "host0"
# The kernel's default, but of the budget, which on a real host is nearly all of its RAM.
_ZSWAP_PERCENT = 20
# Polling would spend the only CPU on guests that have nothing to do.
_COMMAND_LINE = "kvm.halt_poll_ns=0"
# In the sandbox's mount namespace, where no character of its directory can be taken for syntax.
_SOCKETS = "/run/libvirt"
_CONTROL = f"ControlPath={_SOCKETS}/host.sock"
_FORWARDS = (
    f"LocalForward={_SOCKETS}/libvirt-sock {_SOCKETS}/libvirt-sock",
    f"LocalForward={_SOCKETS}/agent.sock /run/agent.sock",
    "StreamLocalBindUnlink=yes",
)
_SPAWN = 'log=$1 pid=$2; shift 2; setsid "$@" >>"$log" 2>&1 </dev/null & echo $! >"$pid"'


class SwapHost:
    def __init__(self, paths: Layout, namespace: Namespace) -> None:
        self._paths = paths
        self._namespace = namespace

    def boot(self, plan: Plan, progress: cache.Progress) -> None:
        """Unless it runs already. This does not wait for it."""
        paths = self._paths
        if self._namespace.runs(paths.host_pid):
            return
        own = emulator.kernel(_SERIES, progress)
        progress("Starting an emulated host")
        paths.host.mkdir(exist_ok=True)
        initramfs, swap = paths.host / "initramfs", paths.host / "swap.raw"
        emulator.pack_initramfs(initramfs, own, self._start_script(plan, own.modules), ["lz4"])
        files.write_swap_disk(swap, plan.host_swap_mb + 1)
        for link in (paths.agent_socket, paths.libvirt_run / "host.sock"):
            link.unlink(missing_ok=True)
        paths.agent_socket.symlink_to(paths.libvirt_run / "agent.sock")
        network = f"tuntap add {_TAP} mode tap\nlink set {_TAP} master {layout.BRIDGE} up\n"
        ip = *self._namespace.enter(), "ip"
        # An earlier host that has died has left it.
        if f"{_TAP}:" not in tools.run(*ip, "tuntap", "list"):
            tools.run(*ip, "-batch", "-", feed=network)
        share = "mount_tag=sandbox,security_model=passthrough,multidevs=remap"
        # With a second CPU or with -icount, QEMU's emulation of SVM soon fails.
        qemu = [
            *emulator.command(own, initramfs, plan.budget_mb + HOST_OWN_MB, _COMMAND_LINE),
            *("-virtfs", f"local,path={_escaped(paths.root)},{share}"),
            *("-drive", f"file={_escaped(swap)},{emulator.UNCACHED_DISK}"),
            *("-netdev", f"tap,id=net,ifname={_TAP},script=no,downscript=no"),
            *("-device", "virtio-net,netdev=net,romfile="),
        ]
        self._namespace.spawn(qemu, paths.logs / "host.log", paths.host_pid)

    def connect(self) -> str | None:
        """Forward its sockets. Returns why that has not happened yet."""
        paths = self._paths
        if not self._namespace.runs(paths.host_pid):
            raise UnavailableError(f"the emulated host has stopped: see {paths.logs / 'host.log'}")
        if not self._namespace.runs(paths.tunnel_pid):
            (paths.libvirt_run / "host.sock").unlink(missing_ok=True)
            options = _CONTROL, "ControlMaster=yes", "SessionType=none", *_FORWARDS
            master = ssh.login(paths, layout.SWAP_HOST_ADDRESS, *options)
            self._namespace.spawn(master, paths.logs / "tunnel.log", paths.tunnel_pid)
        is_up = (paths.libvirt_run / "host.sock").exists()
        return None if is_up else "it does not answer on the network"

    def command(self, argv: Sequence[str]) -> list[str]:
        """What to run here so that `argv`, word for word, runs in it."""
        login = ssh.login(self._paths, layout.SWAP_HOST_ADDRESS, _CONTROL)
        return [*self._namespace.enter(), *login, *ssh.remote(argv)]

    def spawn(self, command: list[str], log: Path, pid_file: Path) -> None:
        """Start a daemon in it. `pid_file` is one that only it sees."""
        tools.run(*self.command(["sh", "-c", _SPAWN, "spawn", str(log), str(pid_file), *command]))

    def runs(self, pid_file: Path) -> bool:
        probe = self.command(["sh", "-c", 'read -r pid <"$0" && kill -0 "$pid"', str(pid_file)])
        done = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        return not done.returncode

    def _start_script(self, plan: Plan, modules: Path) -> str:
        settings = {
            "sandbox": self._paths.root,
            "modules": modules,
            "zswap_percent": round(
                _ZSWAP_PERCENT * plan.budget_mb / (plan.budget_mb + HOST_OWN_MB)
            ),
            "bridge": layout.BRIDGE,
            "address": f"{layout.SWAP_HOST_ADDRESS}/{layout.NETWORK.prefixlen}",
            "sshd": cache.package("openssh-server") / "usr/sbin/sshd",
            "programs": Path(sys.executable).parent,
        }
        lines = (f"{name}={shlex.quote(str(value))}\n" for name, value in settings.items())
        return "".join(lines) + Path(__file__).with_name("swap-host-start").read_text()


def _escaped(path: Path) -> str:
    return str(path).replace(",", ",,")
