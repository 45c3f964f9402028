# SPDX-License-Identifier: Apache-2.0
"""Bringing a sandbox up. Each step does only what is missing, so it also repairs one."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import libvirt

from memlego_plugin import conf, linux, tools
from memlego_plugin.errors import InvalidError, MemLegoError, UnavailableError
from memlego_plugin.host.libvirt.hypervisor import translated_errors
from memlego_plugin.sandbox import domain, files, image, kernels
from memlego_plugin.sandbox.cache import Progress
from memlego_plugin.sandbox.plan import GuestPlan, Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.swap_host import SwapHost

AGENT = sys.executable, "-m", "memlego_plugin.service.main"
_DAEMON_S = 60.0
_BOOT_S = 180.0
_POLL_S = 0.2
# How much longer everything takes in an emulated host.
_NESTED_FACTOR = 5
# Asking takes time from its only CPU.
_NESTED_POLL_S = 2.0
# A guest that was given its spec while it ran has no devices to wait for.
_IS_LASTING = re.compile("stop and start it$|kernel lacks")


def choose_accel(asked: str) -> str:
    """Nested KVM often opens and then hangs, so inside a VM it is used only on request."""
    present = Path("/dev/kvm").exists()
    if asked == "kvm" and not present:
        raise InvalidError("--accel kvm needs /dev/kvm: load the kvm module, or use --accel tcg")
    if asked != "auto":
        return asked
    in_vm = "hypervisor" in Path("/proc/cpuinfo").read_text().split()
    return "kvm" if present and not in_vm else "tcg"


def up(sandbox: Sandbox, plan: Plan, accel: str = "auto", progress: Progress = print) -> None:
    paths = sandbox.paths
    stored = sandbox.stored() if paths.marker.exists() else None
    if stored and not (plan.extends(stored[0]) and accel in ("auto", stored[1])):
        raise InvalidError(
            f"the sandbox in {paths.root} has other settings (see {paths.plan.name}): "
            "repeat them, leave them all out, or run 'memlego sandbox down' first"
        )
    if not paths.marker.exists():
        for path in (*paths.removable(), paths.config):
            if path.exists():
                raise InvalidError(f"{path} is in the sandbox's way: choose another --dir")
    if plan.host_swap_mb and accel == "kvm":
        raise InvalidError("a host with --host-swap-mb is always emulated: leave out --accel kvm")
    accel = stored[1] if stored else choose_accel("tcg" if plan.host_swap_mb else accel)
    known = len(stored[0].guests) if stored else 0
    series = [guest.kernel or kernels.default_series() for guest in plan.guests[known:]]
    images = {each: image.build(each, progress) for each in sorted(set(series))}

    paths.root.mkdir(parents=True, exist_ok=True)
    lock = linux.try_lock(paths.marker)
    if lock is None:
        raise UnavailableError(f"another 'sandbox up' is at work in {paths.root}: wait for it")
    try:
        if not stored:
            sandbox.down()
            files.write_host(paths, plan)
        for index, each in enumerate(series, known):
            files.write_guest(paths, plan, index, images[each])
        sandbox.store(plan, accel)
        _start_host(sandbox, plan, accel, progress)
        _start_guests(sandbox, plan, "kvm" if plan.host_swap_mb else accel, progress)
        for index in range(known if series else 0):
            files.write_config_drive(paths, plan, index)
            script = f"printf %s {shlex.quote(files.hosts(plan))} >/etc/hosts"
            sandbox.run(plan.guests[index].name, script)
    except BaseException:
        if not stored:
            sandbox.down()
        raise
    finally:
        os.close(lock)


def _wait(
    sandbox: Sandbox, what: str, timeout_s: float, log: Path, why_not: Callable[[], str | None]
) -> None:
    factor = _NESTED_FACTOR if isinstance(sandbox.host, SwapHost) else 1
    timeout_s *= factor
    deadline = time.monotonic() + timeout_s
    while reason := why_not():
        if time.monotonic() > deadline:
            raise MemLegoError(f"{what} is not ready after {timeout_s:.0f} s: {reason}; see {log}")
        time.sleep(_POLL_S if factor == 1 else _NESTED_POLL_S)


def _keep_running(
    sandbox: Sandbox, name: str, command: list[str], pid_file: Path, probe: Callable[[], object]
) -> None:
    log = sandbox.paths.logs / f"{name}.log"
    process = None if sandbox.host.runs(pid_file) else sandbox.host.spawn(command, log, pid_file)

    def why_not() -> str | None:
        if process and process.poll() is not None:
            raise MemLegoError(f"{name} did not start: {log.read_text().splitlines()[-1:]}")
        try:
            with translated_errors():
                return None if probe() else "it does not reach libvirt"
        except MemLegoError as error:
            return str(error)

    _wait(sandbox, name, _DAEMON_S, log, why_not)


def _start_host(sandbox: Sandbox, plan: Plan, accel: str, progress: Progress) -> None:
    paths = sandbox.paths
    conf.load([paths.config])
    if not sandbox.namespace.members():
        sandbox.namespace.create(accel)
    if isinstance(host := sandbox.host, SwapHost):
        host.boot(plan, progress)
        _wait(sandbox, "the emulated host", _DAEMON_S, paths.logs / "host.log", host.connect)
    _keep_running(
        sandbox,
        "libvirtd",
        [tools.find("libvirtd")],
        paths.libvirtd_pid,
        lambda: libvirt.open(paths.uri).close() == 0,
    )
    _keep_running(
        sandbox,
        "agent",
        [*AGENT, f"--config-file={paths.config}"],
        paths.agent_pid,
        lambda: sandbox.status()["host"]["libvirt"] == "up",
    )


def _start_guests(sandbox: Sandbox, plan: Plan, accel: str, progress: Progress) -> None:
    with translated_errors(), closing(libvirt.open(sandbox.paths.uri)) as connection:
        domains = {each.name(): each for each in connection.listAllDomains()}
        for index, guest in enumerate(plan.guests):
            disk = sandbox.namespace.path(domain.ram_disk(guest))
            if guest.swap_disk_mb and guest.swap_disk_in_ram and not disk.exists():
                files.write_swap_disk(disk, guest.swap_disk_mb)
            if guest.name not in domains:
                domains[guest.name] = connection.defineXML(domain.build(guest, index, accel))
                try:
                    if guest.spec:
                        keys = guest.spec.to_keys() | {"trust_group": guest.trust_group or ""}
                        if guest.cache_disks:
                            keys["cache_disks"] = ",".join(guest.cache_disks)
                        sandbox.agent.call("set_spec", name=guest.name, keys=keys)
                        if not guest.autodeflate:
                            xml = domains[guest.name].XMLDesc()
                            connection.defineXML(domain.without_autodeflate(xml))
                except MemLegoError:
                    domains[guest.name].undefine()
                    raise
        for guest in plan.guests:
            if not domains[guest.name].isActive():
                progress(f"Starting {guest.name}")
                domains[guest.name].create()
        paused = {n for n, each in domains.items() if each.state()[0] == libvirt.VIR_DOMAIN_PAUSED}
    for guest in plan.guests:
        if guest.name not in paused:
            _wait_for_guest(sandbox, guest)


def _wait_for_guest(sandbox: Sandbox, guest: GuestPlan) -> None:
    def why_not() -> str | None:
        states = {each["name"]: each for each in sandbox.status()["guests"]}
        if guest.name not in states:
            return "the agent has not seen it"
        for brick, reason in states[guest.name]["missing_bricks"].items():
            if brick == "balloon" or (guest.daemon and not _IS_LASTING.search(reason)):
                return f"{brick}: {reason}"
        try:
            sandbox.run(guest.name, "true", timeout_s=30)
        except (MemLegoError, subprocess.TimeoutExpired):
            return "it does not answer on the network"
        return None

    _wait(sandbox, f"guest {guest.name}", _BOOT_S, sandbox.paths.logs, why_not)
