# SPDX-License-Identifier: Apache-2.0
"""Running commands on the machines of a sandbox's network."""

import shlex
from collections.abc import Sequence
from ipaddress import IPv4Address

from memlego_plugin import tools
from memlego_plugin.sandbox.layout import Layout

# Only the sandbox's own machines are on its bridge, so there is no host key to doubt.
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=60",
    "IdentitiesOnly=yes",
    "KexAlgorithms=curve25519-sha256",
    "HostKeyAlgorithms=ssh-ed25519",
    "LogLevel=ERROR",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=30",
    "StrictHostKeyChecking=no",
    "UserKnownHostsFile=/dev/null",
)


def login(paths: Layout, address: IPv4Address, *options: str) -> list[str]:
    key = str(paths.ssh / "key").replace("%", "%%").replace("\\", "\\\\").replace('"', '\\"')
    return [
        tools.find("ssh"),
        *("-F", "none", "-T", f'-oIdentityFile="{key}"'),
        *(f"-o{option}" for option in (*options, *_OPTIONS)),
        f"root@{address}",
    ]


def remote(argv: Sequence[str]) -> list[str]:
    """What follows `login`, so that `argv` runs word for word."""
    # Not exec, so that a command killed by signal N gives 128 + N.
    return ["--", f"{shlex.join(argv)}; exit $?"]
