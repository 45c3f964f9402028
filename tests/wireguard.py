# SPDX-License-Identifier: Apache-2.0
"""WireGuard between two guests of a sandbox, set up by the tenant's manual."""

import re
from pathlib import Path

from memlego_plugin.sandbox import cache

_MANUAL = Path(__file__).parents[1] / "docs/tenant/trust-groups.md"


def tunnel_address(index):
    return f"192.168.77.{index + 1}"


def connect(sandbox, addresses):
    """`addresses` has the usual one of each guest, in the order of their tunnel addresses."""
    section = _MANUAL.read_text().partition("## Encrypt traffic")[2]
    make_key, template = re.findall(r"(?s)```\w+\n(.*?)```", section)[:2]
    keys = {}
    for name in addresses:
        for program in ("wg", "wg-quick"):
            sandbox.push(name, cache.package("wireguard-tools") / "usr/bin" / program, "/usr/bin")
        keys[name] = sandbox.run(name, f"mkdir -p /etc/wireguard\n{make_key}").strip()
    for index, (name, peer) in enumerate(zip(addresses, reversed(addresses), strict=True)):
        blanks = {
            "OWN_TUNNEL_ADDRESS": tunnel_address(index),
            "PEER_PUBLIC_KEY": keys[peer],
            "PEER_USUAL_ADDRESS": addresses[peer],
            "PEER_TUNNEL_ADDRESS": tunnel_address(1 - index),
        }
        text = re.sub("|".join(blanks), lambda found, blanks=blanks: blanks[found[0]], template)
        write = f"umask 077; cat >/etc/wireguard/members.conf <<'END'\n{text}END"
        # A sandbox's guests have no udev, which makes the link.
        sandbox.run(
            name, f"{write}\n[ -e /dev/fd ] || ln -s /proc/self/fd /dev; wg-quick up members"
        )
