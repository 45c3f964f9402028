# SPDX-License-Identifier: Apache-2.0
"""Pipes against virtio-net on a bridge, in the same two guests."""

import random
from contextlib import ExitStack, contextmanager
from statistics import median

from memlego_plugin import tools
from memlego_plugin.conf.options import DEFAULT_GROUP_MB, DEFAULT_OVERHEAD_MB
from memlego_plugin.sandbox import layout
from memlego_plugin.sandbox.meter import Meter
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import up
from tests import wireguard
from tests.bench import hands
from tests.bench.results import Results

RAM_MB = 320
GUESTS = ("client", "server", "outsider")
BUDGET_MB = len(GUESTS) * (RAM_MB + DEFAULT_OVERHEAD_MB) + DEFAULT_GROUP_MB
ROUNDS = 5
OUTSIDER_ROUNDS = 20
TURN_S = 2
SWEEP_S = 0.7
SIZES = (64, 512, 4096, 16384, 65536)
FILE_MB = 64

PIPE, STATIC, LOOPBACK = "pipe", "pipe with full rings", "loopback"
TUNNEL = "WireGuard over "
BUSY_POLLING = "virtio-net, busy polling"
# Each is run without the module, and the best counts.
NICS = {
    "virtio-net": "",
    "virtio-net, MTU 9000": "ip link set eth0 mtu 9000",
    BUSY_POLLING: "sysctl -q net.core.busy_read=200",
}
_UNTUNED = "ip link set eth0 mtu 1500; sysctl -q net.core.busy_read=0"
_LEAST_KB = "/sys/module/memlego/parameters/ring_least_kb"
_SERVERS = f"""
memlego-net serve
redis-server --protected-mode no --save '' --daemonize yes
head -c {FILE_MB}M /dev/zero >/run/file
httpd -h /run
"""
_REDIS = "redis-benchmark -h {} -t get -n 6000 -c 8 --csv | tail -n 1 | cut -d '\"' -f 4"
_HTTP = """
began=$(date +%s%N)
for _ in 1 2; do wget -q -O /dev/null http://{}/file; done
echo $(($(date +%s%N) - began))
"""


class Pair:
    def __init__(self, results, sandbox):
        self._results, self._sandbox = results, sandbox
        self._has_module = True

    def become(self, arm):
        wants_module = arm not in NICS
        if wants_module != self._has_module:
            self._switch_module(wants_module)
        tuning = f"{_UNTUNED}\n{NICS.get(arm, '')}\n"
        if wants_module:
            tuning += f"echo {2048 * (arm == STATIC)} >{_LEAST_KB}"
        for name in GUESTS[:2]:
            self._sandbox.run(name, tuning)
        if wants_module:
            least_kb = 2048 * (arm == STATIC)
            hands.until(
                lambda: all(m["peers"] and m["ring_kb"] == least_kb for m in self._members())
            )

    def _members(self):
        return self._sandbox.status()["groups"][0]["members"]

    def _switch_module(self, on):
        off = "/etc/memlego-guestd.off"
        script = f"rm {off}" if on else f"touch {off}; pkill -x memlego-guestd; rmmod memlego"
        for name in GUESTS[:2]:
            self._sandbox.run(name, script)
        self._has_module = on

    def traffic(self, arm, kind, size, seconds=TURN_S, to="server"):
        def messages_a_second():
            _, count, took = self._run(f"memlego-net {kind} {{}} {size} {seconds}", arm, to).split()
            return int(count) / float(took)

        self._turn(f"{kind} {size}" + f" to the {to}" * (to != "server"), arm, messages_a_second)

    def programs(self, arm):
        self._turn("redis", arm, lambda: float(self._run(_REDIS, arm)))
        self._turn("http MiB", arm, lambda: 2 * FILE_MB * 1e9 / int(self._run(_HTTP, arm)))

    def _run(self, script, arm, to="server"):
        address = "127.0.0.1" if arm == LOOPBACK else layout.guest_address(GUESTS.index(to))
        if arm.startswith(TUNNEL):
            address = wireguard.tunnel_address(GUESTS.index(to))
        return self._sandbox.run("client", script.format(address))

    def _turn(self, work, arm, per_second):
        # Rarely, as both cores are in use.
        with Meter(self._sandbox, 0.5) as meter:
            rate = per_second()
        self._results.add(work, arm, rate, meter.peak_mb)


@contextmanager
def running(scratch, accel, kernel):
    sandbox = Sandbox(scratch / "pipe")
    keys = f"ram_mb={RAM_MB},kernel={kernel}"
    guests = [f"{name}:{keys},min_mb={RAM_MB},pipe=true,trust_group=g" for name in GUESTS[:2]]
    with ExitStack() as stack:
        stack.callback(sandbox.down)
        up(sandbox, Plan.checked(BUDGET_MB, DEFAULT_GROUP_MB, [*guests, f"outsider:{keys}"]), accel)
        _allow_large_frames(sandbox)
        for name in GUESTS:
            sandbox.run(name, _SERVERS)
        yield sandbox


def run(scratch, accel, kernel, rounds=ROUNDS):
    results = Results(BUDGET_MB)
    with running(scratch, accel, kernel) as sandbox:
        pair, dice = Pair(results, sandbox), random.Random(0)
        for index in range(rounds):
            # Arms that have the module go together, as it takes seconds to load.
            sets = [dice.sample([PIPE, STATIC], 2), dice.sample(list(NICS), len(NICS))]
            for arm in [*sets[index % 2], *sets[1 - index % 2]]:
                pair.become(arm)
                _measure(pair, arm)
            _measure(pair, LOOPBACK)
        # A few percent show only if the arms take turns faster than the machine drifts.
        for index in range(OUTSIDER_ROUNDS):
            for arm in (PIPE, "virtio-net")[:: (-1) ** index]:
                pair.become(arm)
                pair.traffic(arm, "stream", SIZES[-1], to="outsider")
    _add_figures(results)
    return results


def _allow_large_frames(sandbox):
    script = "for tap in /sys/class/net/vnet*; do ip link set ${tap##*/} mtu 9000; done"
    tools.run(*sandbox.namespace.enter(), "sh", "-ec", script)


def _measure(pair, arm):
    pair.traffic(arm, "stream", SIZES[-1])
    if arm == STATIC:
        return
    pair.traffic(arm, "echo", 64, 1)
    pair.traffic(arm, "udp", 64, 1)
    if arm == BUSY_POLLING:
        return
    pair.traffic(arm, "nodelay", 64, SWEEP_S)
    for size in SIZES[:-1]:
        pair.traffic(arm, "stream", size, SWEEP_S)
    if arm == PIPE:
        for size in (64, 4096):
            pair.traffic(arm, "channel", size, 1)
    if arm != LOOPBACK:
        pair.programs(arm)


def _add_figures(results):
    def rate(work, *arms):
        return max(median(results.rates(work, arm)) for arm in arms if results.rates(work, arm))

    large, arms = f"stream {SIZES[-1]}", [PIPE, *NICS]
    results.compare("tcp_stream", large, PIPE, NICS, target=2.5)
    results.figure("tcp_rtt", rate("echo 64", *NICS) / rate("echo 64", PIPE), arms, at_most=0.6)
    results.compare("udp_small", "udp 64", PIPE, NICS, target=3)
    for figure, paths, target in (
        ("channel_vs_tcp", NICS, 10),
        ("channel_vs_piped_tcp", [PIPE], None),
    ):
        tcp = max(rate(f"{kind} 64", *paths) for kind in ("stream", "nodelay"))
        results.figure(figure, rate("channel 64", PIPE) / tcp, arms, target)
    results.compare("elastic_vs_static", large, PIPE, [STATIC], target=0.95)
    results.compare("outsider", f"{large} to the outsider", PIPE, ["virtio-net"], target=0.97)
    for figure, work in (("redis", "redis"), ("http", "http MiB")):
        results.figure(figure, rate(work, PIPE) / rate(work, *NICS), arms)
    results.compare("stream_vs_loopback", large, PIPE, [LOOPBACK])
