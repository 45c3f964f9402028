# SPDX-License-Identifier: Apache-2.0
"""A sandbox as its users see it: commands and files for its guests, and its end."""

import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from memlego_plugin.api.client import Client
from memlego_plugin.errors import InvalidError, MemLegoError, NotFoundError, suggest
from memlego_plugin.sandbox import layout, ssh
from memlego_plugin.sandbox.layout import Layout
from memlego_plugin.sandbox.namespace import Namespace
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.swap_host import SwapHost

_VERSION = 1
# Into a directory, or under the name given; complete before it has that name.
_RECEIVE = (
    'to=$1; case $to in */) mkdir -p -- "$to" ;; esac; [ ! -d "$to" ] || to=$to/$2; '
    'cat >"$to.part" && chmod "$3" -- "$to.part" && mv -- "$to.part" "$to"'
)


class Sandbox:
    def __init__(self, directory: Path) -> None:
        self.paths = Layout(directory)
        self.namespace = Namespace(self.paths)
        self.agent = Client(self.paths.agent_socket)
        if os.geteuid():
            raise MemLegoError("the sandbox makes namespaces and mounts: run it as root")

    def stored(self) -> tuple[Plan, str] | None:
        """The plan and the accelerator that it was brought up with."""
        if not self.paths.plan.exists():
            return None
        try:
            stored = json.loads(self.paths.plan.read_text())
            if stored["version"] != _VERSION:
                raise ValueError(f"version {stored['version']}")
            guests, swap_mb = tuple(stored["guests"]), stored.get("host_swap_mb", 0)
            plan = Plan(stored["budget_mb"], stored["pool_mb"], guests, swap_mb)
            return plan, stored["accel"]
        except (ValueError, KeyError, TypeError) as error:
            raise MemLegoError(
                f"cannot read {self.paths.plan} ({error}): run 'memlego sandbox down'"
            ) from None

    def store(self, plan: Plan, accel: str) -> None:
        stored = {
            "version": _VERSION,
            "budget_mb": plan.budget_mb,
            "pool_mb": plan.pool_mb,
            "guests": plan.guest_texts,
            "host_swap_mb": plan.host_swap_mb,
            "accel": accel,
        }
        self.paths.plan.write_text(json.dumps(stored, indent=2) + "\n")

    def status(self) -> dict[str, Any]:
        return dict(self.agent.call("status"))

    def command(self, name: str, argv: Sequence[str]) -> list[str]:
        """What to run here so that `argv`, word for word, runs in the guest."""
        stored = self.stored()
        names = [guest.name for guest in stored[0].guests] if stored else []
        # Without the sandbox's mounts, the caller's own files and terminal stay in reach.
        enter = self.namespace.enter(mounts=False)
        if name not in names:
            raise NotFoundError(f"the sandbox has no guest {name!r}: {suggest(name, names)}")
        address = layout.guest_address(names.index(name))
        return [*enter, *ssh.login(self.paths, address), *ssh.remote(argv)]

    @property
    def host(self) -> Namespace | SwapHost:
        """Where libvirtd and the agent run."""
        stored = self.stored()
        has_swap = stored and stored[0].host_swap_mb
        return SwapHost(self.paths, self.namespace) if has_swap else self.namespace

    def run(self, name: str | None, script: str, timeout_s: float = 120) -> str:
        """The output of a shell script, which must succeed. With no name, it runs on the host."""
        argv = ["sh", "-ec", script]
        result = subprocess.run(
            self.command(name, argv) if name else self.host.command(argv),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
            check=False,
        )
        if result.returncode:
            raise MemLegoError(
                f"{script!r} failed in {name or 'the host'} with status {result.returncode}: "
                f"{result.stderr!r}"
            )
        return result.stdout

    def push(self, name: str, file: Path, destination: str) -> None:
        if not file.is_file():
            raise InvalidError(f"{str(file)!r} is not a file: push one file at a time")
        mode = f"{file.stat().st_mode & 0o777:o}"
        command = self.command(name, ["sh", "-c", _RECEIVE, "push", destination, file.name, mode])
        with file.open("rb") as source:
            result = subprocess.run(command, stdin=source, capture_output=True, check=False)
        if result.returncode:
            reason = result.stderr.decode(errors="replace").strip()
            raise MemLegoError(f"cannot write {destination!r} in {name}: {reason!r}")

    def down(self) -> None:
        if not self.paths.marker.exists():
            if self.paths.root.is_dir() and any(self.paths.root.iterdir()):
                raise NotFoundError(f"{self.paths.root} is not a sandbox: check --dir")
            return
        self.namespace.destroy()
        for console in self.paths.guests.glob("*/console.log"):
            shutil.copyfile(console, self.paths.logs / f"console-{console.parent.name}.log")
        for path in self.paths.removable():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
