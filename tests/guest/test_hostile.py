# SPDX-License-Identifier: Apache-2.0
"""A guest whose root plays its own daemon, beside one that is swapping."""

import random
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from memlego_plugin import chunks
from memlego_plugin.host.channel import protocol
from memlego_plugin.host.channel.protocol import Report
from memlego_plugin.sandbox.load import Load
from memlego_plugin.sandbox.meter import Meter
from tests import wire
from tests.guest.rig import run, running

POOL_MB = 64
BUDGET_MB = 2 * (192 + 72) + POOL_MB
DATA_MB = 190
GUESTS = (
    f"good:ram_mb=192,min_mb=192,swap_mb={POOL_MB},swap_disk_mb=384",
    "evil:ram_mb=192,min_mb=192,swap_mb=512,swap_disk_mb=512,daemon=off",
)
PORT = "/dev/$(basename /sys/class/virtio-ports/*)"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    tool = tmp_path_factory.mktemp("tool") / "window_tool"
    run("cc", "-O2", "-Wall", "-Werror", "-o", tool, Path(__file__).with_name("window_tool.c"))
    with running("hostile", BUDGET_MB, POOL_MB, *GUESTS) as rig:
        rig.push("evil", tool, "/usr/bin")
        yield rig


@pytest.fixture(scope="module")
def neighbour(host):
    with Load(host, "good") as load:
        load.do(f"resize {DATA_MB}")
        yield load


@pytest.fixture
def rig(host, neighbour):
    """Whatever the test does, the agent and the neighbour must come through it."""
    # A new agent has no guest in quarantine.
    with host.configured("[policy]\ngive_back_s = 10"):
        host.restart_agent()
    agent = host.paths.agent_pid.read_text()
    yield host
    assert host.paths.agent_pid.read_text() == agent
    assert neighbour.do("verify").count == DATA_MB * 256
    host.until_bricks("good", "balloon", "demand", "swap")
    host.check_logs("good")


class Daemon:
    """Answers each offer at once, with whatever the test has set `want` and `held` to."""

    def __init__(self, rig, process):
        self._rig, self._process = rig, process
        self._lock = threading.RLock()
        self.token = self.want = self.held = 0

    def send(self, data):
        with self._lock:
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def report(self, **changes):
        with self._lock:
            vars(self).update(changes)
            self.send(wire.report(self.token, want=self.want, held=self.held))

    def answer_offers(self):
        with suppress(BrokenPipeError):
            while offer := wire.read_offer(self._process.stdout):
                with self._lock:
                    self.report(token=offer.token, held=self.held | offer.grant)

    def obtain(self, count):
        self.report(want=count)
        self._rig.until(lambda: self.held.bit_count() >= count)
        return self.held


@contextmanager
def daemon(rig):
    command = rig.command("evil", ["sh", "-c", f"exec 3<>{PORT}; cat <&3 & cat >&3"])
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    evil = Daemon(rig, process)
    thread = threading.Thread(target=evil.answer_offers)
    thread.start()
    try:
        yield evil
    finally:
        process.kill()
        thread.join()
        with suppress(BrokenPipeError):
            process.communicate()
        rig.run("evil", "while pkill -9 -x cat; do sleep 0.1; done")


def window_tool(rig, action, held):
    runs = chunks.to_runs(held)
    return sum(int(rig.run("evil", f"window_tool {action} {start} {end}")) for start, end in runs)


def test_a_guest_that_has_booted_and_never_reports_keeps_nothing_that_it_writes(host):
    host.run("evil", "window_tool fill 0 16")
    host.until(lambda: host.backed_mb("evil") == 0)


def test_chunks_that_one_guest_filled_read_as_zeros_in_the_next(rig, neighbour):
    # More than half of the pool, so the half obtained below must come from the neighbour.
    rig.swap_until("good", neighbour, 36)
    with daemon(rig) as evil:
        held = evil.obtain(16)
        assert window_tool(rig, "count", held) == 0
        # Nor does a guest get its own old bytes back.
        assert window_tool(rig, "fill", held) == 32 << 20
        evil.report(want=0, held=0)
        rig.until(lambda: rig.backed_mb("evil") == 0)
        assert evil.obtain(16) == held
        assert window_tool(rig, "count", held) == 0
        evil.report(want=0, held=0)
        rig.until(lambda: rig.backed_mb("evil") == 0)


@pytest.mark.long
def test_asking_for_everything_wins_only_a_fair_share(rig, neighbour):
    neighbour.do("touch 2")
    neighbour.begin("touch 6")
    with daemon(rig) as evil:
        evil.report(want=256)
        rig.until(lambda: rig.guest("good")["swap_mb"] <= POOL_MB / 2 <= rig.backed_mb("evil"))
        assert rig.backed_mb("evil") == POOL_MB / 2
        neighbour.finish()


@pytest.mark.long
def test_a_guest_that_keeps_its_chunks_is_flagged_and_gets_no_more_but_loses_none(rig, neighbour):
    neighbour.do("resize 0")
    with daemon(rig) as evil:
        held = evil.obtain(24)
        kept_bytes = window_tool(rig, "fill", held)
        neighbour.do(f"resize {DATA_MB}")

        def is_flagged():
            evil.report()
            neighbour.do("touch 1")
            return rig.guest("evil")["confinement"]

        rig.until(is_flagged)
        assert "evil does not give back" in rig.cli("status").stdout
        assert evil.held == held
        assert window_tool(rig, "count", held) == kept_bytes

        evil.report(want=0, held=0)
        rig.until_guest("evil", lambda guest: not guest["confinement"])
        evil.obtain(4)


@pytest.mark.parametrize(
    ("attack", "complaint"),
    [
        (lambda evil: evil.send(random.Random(0).randbytes(50_000)), "garbage"),
        (lambda evil: evil.send(protocol.frame(Report.KIND, bytes(60_000))), "60000 bytes"),
        (lambda evil: evil.send(wire.report() * 5000), "messages a second"),
        (lambda evil: evil.report(want=2**32 - 1), "absurd"),
        (lambda evil: evil.report(want=30_000), "more than its window"),
        (lambda evil: evil.report(held=chunks.first(30_000)), "not granted"),
    ],
    ids=["garbage", "oversized", "flood", "absurd", "greedy", "false claim"],
)
@pytest.mark.long
def test_abusing_the_channel_costs_only_that_guest_its_brick(rig, attack, complaint):
    with daemon(rig) as evil:
        evil.obtain(1)
        attack(evil)
        rig.until_missing("evil", "swap", complaint)
    assert rig.guest("good")["bricks"] == ["balloon", "demand", "swap"]
    assert rig.guest("evil")["state"] == "running"


def test_a_guest_that_writes_all_over_its_window_runs_on_is_trimmed_and_is_confined(rig):
    qemu = rig.qemu("evil")
    with daemon(rig) as evil:
        held = evil.obtain(4)
        kept_bytes = window_tool(rig, "fill", held)

        def is_flagged():
            evil.report()
            rig.run("evil", "window_tool fill 240 256")
            return rig.guest("evil")["confinement"]

        rig.run("evil", "window_tool fill 4 256")
        rig.until(is_flagged)
        rig.until(lambda: rig.backed_mb("evil") == 8)
        assert Meter(rig).held_mb() <= BUDGET_MB
        assert window_tool(rig, "count", held) == kept_bytes
    assert rig.qemu("evil") == qemu
