# SPDX-License-Identifier: Apache-2.0
"""Pipes against virtio-net with vhost-net on a bridge, in the same two guests.

Without KVM it runs in the emulated host, where the copies of both arms are emulated alike.
"""

import random
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from statistics import median

from memlego_plugin.conf.options import DEFAULT_GROUP_MB, DEFAULT_OVERHEAD_MB
from memlego_plugin.sandbox import layout
from memlego_plugin.sandbox.meter import CgroupMeter, Meter
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.sandbox import Sandbox
from memlego_plugin.sandbox.up import up
from tests import wireguard
from tests.bench import hands
from tests.bench.results import Results

RAM_MB = 320
GUESTS = ("client", "server", "outsider")
BUDGET_MB = len(GUESTS) * (RAM_MB + DEFAULT_OVERHEAD_MB) + DEFAULT_GROUP_MB
ROUNDS = 3
OUTSIDER_ROUNDS = 12
TURN_S = 2
SWEEP_S = 0.7
SIZES = (64, 512, 4096, 16384, 65536)
# In writes of 512 bytes.
REQUEST_SIZES = (6144, 25600, 102400)
FILE_MB = 128
REQUESTS = 6000
# The emulated host does only this part of those.
_NESTED_ONE_IN = 16

PIPE, STATIC, LOOPBACK = "pipe", "pipe with full rings", "loopback"
TUNNEL = "WireGuard over "
BUSY_POLLING = "virtio-net, busy polling"
# Each is run without the module, and the best counts.
NICS = {
    "virtio-net": "",
    "virtio-net, MTU 9000": "ip link set eth0 mtu 9000",
    # Where a round trip is slow, TCP sends segments of two packets, and so stays slow.
    "virtio-net, whole segments": "sysctl -q net.ipv4.tcp_min_tso_segs=44",
    BUSY_POLLING: "sysctl -q net.core.busy_read=200",
}
_UNTUNED = "ip link set eth0 mtu 1500; sysctl -q net.core.busy_read=0 net.ipv4.tcp_min_tso_segs=2"
_ALLOW_LARGE_FRAMES = "for tap in /sys/class/net/vnet*; do ip link set ${tap##*/} mtu 9000; done"
_LEAST_KB = "/sys/module/memlego/parameters/ring_least_kb"
_SERVERS = f"""
memlego-net serve
redis-server --protected-mode no --save '' --daemonize yes
for size in {FILE_MB} {FILE_MB // _NESTED_ONE_IN}; do truncate -s ${{size}}M /run/$size; done
httpd -h /run
"""
_REDIS = "redis-benchmark -h {{}} -t get -n {requests} -c 8 --csv | tail -n 1 | cut -d '\"' -f 4"
_HTTP = """
began=$(date +%s%N)
wget -q -O /dev/null http://{{}}/{size_mb}
echo $(($(date +%s%N) - began))
"""


class Pair:
    def __init__(self, results, sandbox):
        self._results, self._sandbox = results, sandbox
        self._has_module = True
        self._is_nested = sandbox.host is not sandbox.namespace

    def become(self, arm):
        wants_module = arm not in NICS
        if wants_module != self._has_module:
            self._switch_module(wants_module)
        tuning = f"{_UNTUNED}\n{NICS.get(arm, '')}\n"
        if wants_module:
            tuning += f"until [ -e {_LEAST_KB} ]; do sleep 0.1; done\n"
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
        unload = "pkill -x memlego-guestd; until rmmod memlego; do sleep 0.1; done"
        script = f"rm {off}" if on else f"touch {off}; {unload}"
        for name in GUESTS[:2]:
            self._sandbox.run(name, script)
        self._has_module = on

    def warm_up(self, arm, to="server"):
        """An emulator first has to translate a module that has just been loaded."""
        self._run(f"memlego-net stream {{}} {SIZES[-1]} {SWEEP_S}", arm, to)

    def traffic(self, arm, kind, size, seconds=TURN_S, to="server"):
        # There a round trip takes 10 ms, and TCP needs many of them to get up to speed.
        seconds = max(seconds, TURN_S * self._is_nested)

        def messages_a_second():
            _, count, took = self._run(f"memlego-net {kind} {{}} {size} {seconds}", arm, to).split()
            return int(count) / float(took)

        self._turn(f"{kind} {size}" + f" to the {to}" * (to != "server"), arm, messages_a_second)

    def programs(self, arm):
        one_in = _NESTED_ONE_IN if self._is_nested else 1
        redis, size_mb = _REDIS.format(requests=REQUESTS // one_in), FILE_MB // one_in
        http = _HTTP.format(size_mb=size_mb)
        self._turn("redis", arm, lambda: float(self._run(redis, arm)))
        self._turn("http MiB", arm, lambda: size_mb * 1e9 / int(self._run(http, arm)))

    def _run(self, script, arm, to="server"):
        address = "127.0.0.1" if arm == LOOPBACK else layout.guest_address(GUESTS.index(to))
        if arm.startswith(TUNNEL):
            address = wireguard.tunnel_address(GUESTS.index(to))
        return self._sandbox.run("client", script.format(address))

    def _turn(self, work, arm, per_second):
        # Rarely, as both cores are in use.
        with nullcontext() if self._is_nested else Meter(self._sandbox, 0.5) as meter:
            rate = per_second()
        self._results.add(work, arm, rate, meter.peak_mb if meter else 0)

    @contextmanager
    def metered(self):
        """An emulated host is slow to start a meter, so all its runs get the peak of any."""
        with CgroupMeter(self._sandbox) if self._is_nested else nullcontext() as meter:
            yield
        for run in self._results.runs if meter else ():
            run["held_mb"] = meter.peak_mb


@contextmanager
def running(scratch, accel, kernel, with_vhost=False):
    sandbox = Sandbox(scratch / "pipe")
    keys = f"ram_mb={RAM_MB},kernel={kernel}"
    guests = [f"{name}:{keys},min_mb={RAM_MB},pipe=true,trust_group=g" for name in GUESTS[:2]]
    with ExitStack() as stack:
        stack.callback(sandbox.down)
        host_swap_mb = 64 * (with_vhost and accel != "kvm")
        plan = Plan.checked(
            BUDGET_MB, DEFAULT_GROUP_MB, [*guests, f"outsider:{keys}"], host_swap_mb
        )
        if host_swap_mb:
            up(sandbox, replace(plan, guest_texts=()), accel)
            sandbox.run(None, "modprobe vhost_net")
        up(sandbox, plan, accel)
        logs = (sandbox.paths.logs / "qemu/client.log").read_text()
        assert not with_vhost or "vhostfd" in logs, "no vhost-net: run 'modprobe vhost_net'"
        sandbox.run(None, _ALLOW_LARGE_FRAMES)
        for name in GUESTS:
            sandbox.run(name, _SERVERS)
        yield sandbox


def run(scratch, accel, kernel):
    results = Results(BUDGET_MB)
    with running(scratch, accel, kernel, with_vhost=True) as sandbox:
        pair = Pair(results, sandbox)
        with pair.metered():
            _take_turns(pair)
    _add_figures(results)
    return results


def _take_turns(pair):
    dice = random.Random(0)
    for index in range(ROUNDS):
        # Arms that have the module go together, as it takes seconds to load.
        sets = [dice.sample([PIPE, STATIC], 2), dice.sample(list(NICS), len(NICS))]
        for arm in [*sets[index % 2], *sets[1 - index % 2]]:
            pair.become(arm)
            _measure(pair, arm)
        pair.traffic(LOOPBACK, "stream", SIZES[-1])
    # A few percent show only if the arms take turns faster than the machine drifts.
    for index in range(OUTSIDER_ROUNDS):
        for arm in (PIPE, "virtio-net")[:: (-1) ** index]:
            pair.become(arm)
            pair.warm_up(arm, to="outsider")
            pair.traffic(arm, "stream", SIZES[-1], to="outsider")


def _measure(pair, arm):
    pair.warm_up(arm)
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
    for size in REQUEST_SIZES:
        pair.traffic(arm, "request", size, SWEEP_S)
    if arm == PIPE:
        for size in (64, 4096):
            pair.traffic(arm, "channel", size, 1)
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
    sweep = ["nodelay 64", *(f"stream {size}" for size in SIZES)]
    requests = [f"request {size}" for size in REQUEST_SIZES]
    for figure, works in (("worst_vs_virtio", sweep), ("worst_request_vs_virtio", requests)):
        worst = min(rate(work, PIPE) / rate(work, *NICS) for work in works)
        results.figure(figure, worst, arms, 0.95)
    results.compare("elastic_vs_static", large, PIPE, [STATIC], target=0.95)
    results.compare("outsider", f"{large} to the outsider", PIPE, ["virtio-net"], target=0.97)
    for figure, work in (("redis", "redis"), ("http", "http MiB")):
        results.figure(figure, rate(work, PIPE) / rate(work, *NICS), arms)
    results.compare("stream_vs_loopback", large, PIPE, [LOOPBACK])
