# SPDX-License-Identifier: Apache-2.0
"""The test cloud's wires.

One bridge spans the computes. In a full cloud it carries Open vSwitch's VLANs. Otherwise every
port is a tap on it, with no isolation between networks. There is no DHCP and no security group.
"""

from memlego_plugin import tools

# What an L2 agent would do.
PLUG_TAPS = """
ip -oneline monitor link | while read -r _ name rest; do
    case $name$rest in tap*master*) ;; tap*) ip link set "${name%:}" master tenants ;; esac
done
"""
# Open vSwitch's user-space datapath leaves them down.
RAISE_TAPS = """
ip -oneline monitor link | while read -r _ name flags _; do
    case $name$flags in tap*,UP*) ;; tap*) ip link set "${name%:}" up ;; esac
done
"""


def lay_out(address):
    """In this thread's namespace, which is the controller's."""
    _ip(
        "link set lo up",
        *_bridge("management"),
        *_bridge("tenants"),
        f"address add {address}/24 dev management",
    )


def connect(machine):
    for bridge, outer in (("management", f"m-{machine.name}"), ("tenants", f"t-{machine.name}")):
        # That of a machine that was switched off may linger.
        tools.run("sh", "-c", f"ip link delete {outer} 2>/dev/null || true")
        _ip(
            f"link add {outer} type veth peer name to-{bridge} netns {machine.pid}",
            f"link set {outer} master {bridge} up",
        )
    inside = (
        "link set lo up",
        f"address add {machine.address}/24 dev to-management",
        "link set to-management up",
        "link set to-tenants up",
    )
    if not machine.is_full:
        inside += (*_bridge("tenants"), "link set to-tenants master tenants")
    machine.run("ip", "-batch", "-", feed="\n".join(inside) + "\n")


def _bridge(name):
    return f"link add {name} type bridge forward_delay 0", f"link set {name} up"


def _ip(*commands):
    tools.run("ip", "-batch", "-", feed="\n".join(commands) + "\n")
