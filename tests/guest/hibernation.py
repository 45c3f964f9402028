# SPDX-License-Identifier: Apache-2.0
"""Making a sandbox guest hibernate, or suspend to RAM. It needs a swap disk for the first."""

import subprocess


class RefusedError(Exception):
    """The guest runs on. The text is the end of its kernel's log."""


def hibernate(rig, name):
    """Returns once the domain is off. Starting it, as `rig.mend()` does, resumes the guest.

    Linux refuses this to a guest that has a virtio-mem device, and so to one with burst.
    """
    _sleep(rig, name, "disk", "shut off")


def suspend_to_ram(rig, name):
    """Returns once it sleeps. 'virsh dompmwakeup' wakes it."""
    _sleep(rig, name, "mem", "pmsuspended")


def _sleep(rig, name, how, state):
    script = f"echo {how} >/sys/power/state || {{ dmesg | tail -n 40; exit 1; }}"
    command = rig.command(name, ["sh", "-c", script])
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, errors="replace", **pipes) as login:

        def is_there():
            if login.poll() == 1:
                raise RefusedError(login.stdout.read())
            return rig.virsh("domstate", name).stdout.strip() == state

        try:
            rig.until(is_there, timeout_s=180, pause_s=0.3)
        finally:
            login.kill()
