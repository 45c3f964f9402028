# SPDX-License-Identifier: Apache-2.0
"""Trust groups, their pipes and libmemlego."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from memlego_plugin.sandbox import kernels
from memlego_plugin.sandbox.meter import Meter
from tests import wireguard
from tests.guest import members
from tests.guest.debug_kernel import DEBUG_KERNEL, NEWEST_KERNEL, SANITIZERS_ARE_ON
from tests.guest.members import (
    GUESTS,
    REGION_MB,
    Shm,
    Stream,
    address,
    join,
    member,
    nic_bytes,
    regions_mapped,
    until_piped,
)

MB = 1 << 20
# A login's answers, and a little ARP.
CHATTER = 20_000
B = address("b")
DRIVER = "/sys/bus/pci/drivers/memlego-region"


@pytest.fixture(scope="module", params=[kernels.SERIES[-1], NEWEST_KERNEL, DEBUG_KERNEL])
def host(request, tmp_path_factory):
    with members.three_guests(tmp_path_factory.mktemp("pipe"), request.param) as rig:
        yield rig
        if request.param == kernels.DEBUG:
            rig.run("b", SANITIZERS_ARE_ON)


@pytest.fixture
def rig(host):
    host.mend()
    for name, group in zip(GUESTS, "ggh", strict=True):
        host.agent.call("set_spec", name=name, keys={"trust_group": group})
    until_piped(host, "a", "b")
    until_piped(host, "c")
    with Meter(host) as meter:
        yield host
    assert meter.peak_mb <= members.BUDGET_MB
    host.check_logs(*GUESTS)


def is_piped(rig, source="a", target="b"):
    return nic_bytes(rig, source, f"memlego-net check {address(target)} 500000 0.1") < CHATTER


@pytest.mark.parametrize(("source", "target", "version"), [("a", "b", 4), ("b", "a", 6)])
def test_tcp_udp_and_icmp_skip_the_nic_and_lose_nothing(rig, source, target, version):
    to = address(target, version)
    script = f"""
    memlego-net check {to} 1000000 0.5
    memlego-net stream {to} 65536 0.5
    memlego-net udp {to} 64 0.5
    memlego-net udp {to} 9000 0.3 | grep -v 'done 0 '
    ping -c 1 {to}
    ping -c 1 -s 40000 {to}
    """
    assert nic_bytes(rig, source, script) < CHATTER

    def is_settled():
        one, other = member(rig, source), member(rig, target)
        return one["tx_packets"] == other["rx_packets"] > 1000 and not one["ring_kb"]

    rig.until(is_settled)
    assert member(rig, source)["tx_bytes"] > MB


@pytest.mark.long
def test_the_guests_own_firewalls_see_it_all(rig):
    ping = f"ping -c 1 -W 1 {B} >/dev/null && echo yes || echo no"
    for name, family, hook, rule in (
        ("b", "inet", "input", "iifname eth0 meta l4proto icmp"),
        ("a", "inet", "output", "oifname eth0 meta l4proto icmp"),
        ("b", "netdev", 'ingress device "eth0"', "meta l4proto icmp"),
        ("a", "netdev", 'egress device "eth0"', "meta l4proto icmp"),
    ):
        chain = f"chain c {{ type filter hook {hook} priority 0; {rule} drop; }}"
        rig.run(name, f"nft 'table {family} t {{ {chain}; }}'")
        assert rig.run("a", ping) == "no\n", hook
        rig.run(name, "nft flush ruleset")
    rig.run("a", "tc qdisc add dev eth0 clsact; tc filter add dev eth0 egress matchall action ok")
    assert not is_piped(rig)
    rig.run("a", "tc qdisc del dev eth0 clsact")
    assert is_piped(rig)


def test_with_wireguard_the_traffic_is_piped_and_the_region_holds_none_of_its_text(rig):
    def is_seen(to):
        """At any time while 24 MiB of it go from b to a."""
        script = f"for _ in 1 2 3 4 5 6; do wget -q -O - http://{to}/file | cmp - /run/file; done"
        with ThreadPoolExecutor(1) as thread:
            before, seen = member(rig, "a")["rx_bytes"], False
            download = thread.submit(nic_bytes, rig, "a", script)
            while not download.done():
                seen |= secret.encode() in members.read_region(rig, "a")
        assert download.result() < CHATTER
        rig.until(lambda: member(rig, "a")["rx_bytes"] > before + 24 * MB)
        return seen

    secret = "for these two alone"
    wireguard.connect(rig, {name: address(name) for name in "ab"})
    for name in "ab":
        rig.run(name, f"yes {secret} | head -c 4M >/run/file")
    rig.run("b", "httpd -h /run")
    try:
        assert (is_seen(wireguard.tunnel_address(1)), is_seen(B)) == (False, True)
    finally:
        for name in "ab":
            rig.run(name, "wg-quick down members; rm /run/file; pkill -x httpd || true")


def test_an_outsider_maps_none_of_it_and_a_region_ends_with_its_last_member(rig):
    groups = json.loads(rig.cli("group", "list", "--json").stdout)["groups"]
    g, h = ({group["region"]} for group in groups)
    assert [regions_mapped(rig, name) for name in GUESTS] == [g, g, h]
    assert g != h
    assert not is_piped(rig, "a", "c")
    assert "Group g: 32 MiB of the pool" in rig.cli("group", "list").stdout
    assert rig.status()["host"]["pool_granted_mb"] == 2 * REGION_MB

    join(rig, "b", "third")
    rig.until_missing("b", "pipe", "the pool has no room for a region of 32 MiB")
    assert not regions_mapped(rig, "b")
    join(rig, "c", "")
    until_piped(rig, "b")
    assert (regions_mapped(rig, "c"), regions_mapped(rig, "b") & (g | h)) == (set(), set())
    join(rig, "b", "")
    rig.until(lambda: rig.status()["host"]["pool_granted_mb"] == REGION_MB)
    log = (rig.paths.logs / "agent.log").read_text()
    for event in ("joins trust group 'g'", "leaves trust group 'h'", "refused trust group 'third'"):
        assert any("memlego.audit" in line and event in line for line in log.splitlines())

    refused = rig.cli("domain", "set", "b", "--pipe=no", "--trust-group=g", check=False)
    assert (refused.returncode, "add --pipe true" in refused.stderr) == (2, True)


@pytest.mark.long
def test_qemu_idles_without_its_region_and_takes_another_in_any_slot(rig):
    def cpu_ticks():
        return sum(map(int, Path(f"/proc/{rig.qemu('c')}/stat").read_text().split()[13:15]))

    def ticks_in_a_second():
        before = cpu_ticks()
        rig.run("a", "sleep 1")
        return cpu_ticks() - before

    join(rig, "c", "")
    rig.until(lambda: not regions_mapped(rig, "c"))
    rig.until(lambda: ticks_in_a_second() < 10)
    join(rig, "c", "g")
    until_piped(rig, "a", "b", "c")
    assert is_piped(rig, "a", "c")


def doorbell_server(rig):
    def is_it(pid):
        return b".doorbell_server\0" in Path(f"/proc/{pid}/cmdline").read_bytes()

    return next(filter(is_it, rig.namespace.members()))


@pytest.mark.long
def test_a_stream_stays_whole_through_a_hang_and_the_death_of_each_helper(rig):
    with Stream(rig, "a", "b") as stream:
        stalls = member(rig, "a")["stalls"]
        with rig.stopped(rig.qemu("b")):
            rig.run("a", f"ping -c 1 -W 1 {B} || true")
            rig.until(lambda: member(rig, "a")["stalls"] > stalls)
            assert nic_bytes(rig, "a", f"ping -c 1 -W 1 -s 40000 {B} || true") > 40_000
        stream.flows()
        until_piped(rig, "a", "b")

        region = regions_mapped(rig, "a")
        rig.kill(rig.paths.agent_pid)
        rig.run("b", "pkill -9 -x memlego-guestd")
        assert is_piped(rig)
        rig.mend()
        until_piped(rig, "a", "b")
        assert regions_mapped(rig, "a") == region

        os.kill(doorbell_server(rig), signal.SIGKILL)
        rig.until(lambda: region != regions_mapped(rig, "a") == regions_mapped(rig, "b") != set())
        until_piped(rig, "a", "b")
        stream.flows()

        join(rig, "b", "h")
        until_piped(rig, "b", "c")
        stream.flows()
        assert (is_piped(rig), is_piped(rig, "c", "b")) == (False, True)


def save(rig, name):
    virsh = "virsh", "--connect", rig.paths.uri, "managedsave", name
    return rig.cli("domain", "freeze", name, "--", *virsh, check=False)


def test_a_save_unplugs_the_region_and_leaves_programs_their_copy(rig):
    rig.virsh("suspend", "b")
    assert "it is paused: let it run first" in save(rig, "b").stderr
    rig.virsh("resume", "b")
    with Stream(rig, "a", "b") as stream, Shm(rig, "a") as stays, Shm(rig, "b") as goes:
        assert stays("malloc", MB, "kept") == goes("malloc", 0, "kept")
        stays("fill", 7)
        assert not save(rig, "b").returncode
        assert stays("owners") == 1
        stays("fill", 8)
        rig.virsh("start", "b")
        stream.flows()
        assert (goes("owners"), goes("count", 7)) == ("ENOTCONN", MB)
        until_piped(rig, "a", "b")
        assert (goes("malloc", 0, "kept"), goes("count", 8)) == (MB, MB)
        assert is_piped(rig)


def test_the_next_call_on_a_private_copy_fails_and_says_so(rig):
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        peer = stack.enter_context(Shm(rig, "a"))
        sizes, frees, talks = (stack.enter_context(Shm(rig, "b", "/run/said")) for _ in range(3))
        assert [tool("malloc", 4096, "s") for tool in (sizes, frees)] == [4096, 4096]
        sizes("fill", 7)
        for name, ours, theirs in (("out", "sender", "receiver"), ("in", "receiver", "sender")):
            opened = threads.submit(peer, theirs, 0, name)
            assert talks(ours, 0, name) == opened.result() == 0
        assert (talks("reserve", 5), talks("send", 5), peer("receive", 1000)) == (0, 0, 5)
        # Neither end has to wait for anything, so neither would call the kernel.
        assert (peer("reserve", 3), peer("send", 3), talks("reserve", 5)) == (0, 0, 0)

        join(rig, "b", "")
        rig.until(lambda: not regions_mapped(rig, "b"))
        calls = "send", "reserve", "receive", "reserve"
        assert [talks(call, 5) for call in calls] == ["ENOTCONN"] * len(calls)
        assert peer("receive", 1000) == "EPIPE"
        assert (frees("free"), frees("free")) == ("ENOTCONN", "EINVAL")
        assert (sizes("size"), sizes("owners")) == ("ENOTCONN", "ENOTCONN")
        assert (sizes("size"), sizes("count", 7), sizes("free")) == (4096, 4096, 0)
    said = [line.split(",")[0] for line in rig.run("b", "cat /run/said").splitlines()]
    assert said == [f"memlego: '{name}' is no longer shared" for name in ("out", "in", "s", "s")]


@pytest.mark.long
def test_a_guest_that_keeps_the_region_is_not_saved_and_runs_on(rig):
    hot_plug = "/sys/firmware/acpi/interrupts/gpe01"
    with Stream(rig, "b", "a") as stream:
        rig.run("a", f"echo mask >{hot_plug}")
        refused = save(rig, "a")
        assert (refused.returncode, "ignored that for 20 s" in refused.stderr) == (4, True)
        assert is_piped(rig)
        rig.run("a", f"echo unmask >{hot_plug}")
        stream.flows()
        until_piped(rig, "a", "b")


def test_a_member_that_scribbles_crashes_and_hangs_nobody(rig):
    join(rig, "c", "g")
    until_piped(rig, "a", "b", "c")
    script = f"""
    cd -P {DRIVER}/0000:*
    echo ${{PWD##*/}} >{DRIVER}/unbind
    echo 1 >enable
    scribbler 6
    echo 0 >enable
    echo ${{PWD##*/}} >{DRIVER}/bind
    """
    work = "for kind in udp stream channel; do timeout 3 memlego-net $kind {} 3000 2 & done; wait"
    with ThreadPoolExecutor() as threads:
        scribbling = threads.submit(rig.run, "c", script)
        while not scribbling.done():
            list(threads.map(rig.run, "ab", (work.format(address(other)) for other in "ba")))
        scribbling.result()
    # The module checks its header once a second.
    rig.until(lambda: "written over the region" in rig.run("a", "dmesg"), timeout_s=20)
    for name in "ab":
        rig.run(
            name, "pkill -x memlego-net; while pgrep memlego-net; do :; done; memlego-net serve"
        )
    rig.until(lambda: is_piped(rig))


def test_segments_are_shared_zeroed_under_quota_and_freed_with_their_owners(rig):
    quota = REGION_MB * MB // 4
    with Shm(rig, "a") as a, Shm(rig, "b") as b, Shm(rig, "c") as outsider:
        with Shm(rig, "a") as maker:
            assert maker("malloc", quota + 1, "table") == "EDQUOT"
            assert (maker("malloc", quota, "table"), maker("count", 0)) == (quota, quota)
            assert a("malloc", 1, "more") == "EDQUOT"
            maker("fill", 5)
            assert b("malloc", 4096, "table") == "EEXIST"
            assert (b("malloc", 0, "table"), b("count", 5), b("owners")) == (quota, quota, 2)
            assert outsider("malloc", 0, "table") == "ENOENT"
        rig.until(lambda: b("owners") == 1)
        assert b("free") == 0
        assert (b("free"), a("malloc", 0, "table")) == ("EINVAL", "ENOENT")
        assert (a("malloc", quota, "table"), a("count", 0), a("free")) == (quota, quota, 0)
        assert a("malloc", 1, "x" * 44) == "ENAMETOOLONG"
        for names in ("xx", "xy"):
            with ThreadPoolExecutor() as threads:
                churns = threads.map(lambda tool, name: tool("churn", 300, name), (a, b), names)
                assert list(churns) == [0, 0]


def test_the_examples_work_and_a_channel_tells_of_a_dead_sender(rig):
    with ThreadPoolExecutor() as threads:
        received = threads.submit(rig.run, "b", "relay receive r | md5sum")
        sent = rig.run("a", "relay send r </bin/busybox; md5sum </bin/busybox")
        assert received.result() == sent

        orphan = threads.submit(rig.run, "b", "relay receive r 2>&1 | tee /run/heard")
        rig.run("a", "(echo last; exec sleep 999) 2>&1 | relay send r >/dev/null 2>&1 &")
        rig.until(lambda: rig.run("b", "cat /run/heard || true"))
        rig.run("a", "pkill -9 -x relay; pkill -fx 'sleep 999'")
        assert orphan.result() == "last\nrelay: receiving: Broken pipe\n"
    assert int(rig.run("a", f"memlego-net channel {B} 64 0.5").split()[1]) > 1000
    rig.run("a", "board 'back at ten' >/dev/null 2>&1 &")
    rig.until(lambda: rig.run("b", "board || true") == "back at ten\n")
    rig.run("a", "pkill -x board")


@pytest.mark.long
@pytest.mark.parametrize("how", ["reset", "destroy"])
def test_a_member_that_dies_frees_its_segments_and_comes_back(rig, how):
    rig.run("b", "board mine >/dev/null 2>&1 & sync")
    rig.until(lambda: rig.run("a", "board || true") == "mine\n")
    rig.virsh(how, "b")
    rig.until(lambda: "No such file" in rig.run("a", "board 2>&1 || true"))
    rig.mend()
    members.furnish(rig, "b")
    until_piped(rig, "a", "b")
    assert is_piped(rig)
