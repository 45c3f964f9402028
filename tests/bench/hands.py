# SPDX-License-Identifier: Apache-2.0
"""Doing by hand, through libvirt, what a sandbox's agent would."""

import os
import signal
import time
from contextlib import closing

from memlego_plugin.host.libvirt import hypervisor
from memlego_plugin.sandbox.up import up

_PATIENCE_S = 120


def until(condition, pause_s=0.1):
    deadline = time.monotonic() + _PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause_s)
    return result


def status(sandbox, name):
    return next(guest for guest in sandbox.status()["guests"] if guest["name"] == name)


def stop_agent(sandbox):
    pid_file = sandbox.paths.agent_pid
    if sandbox.namespace.runs(pid_file):
        os.kill(int(pid_file.read_text()), signal.SIGKILL)
        until(lambda: not sandbox.namespace.runs(pid_file), 0.02)


def restart_agent(sandbox, **policy):
    """With these options of its [policy] group, and no others."""
    stop_agent(sandbox)
    rest = sandbox.paths.config.read_text().partition("[policy]")[0]
    options = "".join(f"{key} = {value}\n" for key, value in policy.items())
    sandbox.paths.config.write_text(f"{rest}[policy]\n{options}")
    up(sandbox, sandbox.stored()[0])


def handle(sandbox, name):
    uri = sandbox.paths.uri
    return closing(hypervisor.DomainHandle(uri, hypervisor.find_uuid(uri, name)))


def set_sizes(handles, sizes_mb):
    """Those that shrink go first, and each is waited for."""
    for name in sorted(sizes_mb, key=lambda key: sizes_mb[key] - handles[key].figures().current_mb):
        handles[name].set_size(sizes_mb[name])
        until(lambda key=name: handles[key].figures().current_mb == sizes_mb[key], 0.02)
