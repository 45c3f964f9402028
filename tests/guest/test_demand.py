# SPDX-License-Identifier: Apache-2.0
"""The demand brick: asks, working sets and swap-in."""

import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pytest

from memlego_plugin.bricks.demand.messages import Pressure, PressureFlag, Terms, TermsFlag
from memlego_plugin.host.channel.protocol import SwapStatus
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.sandbox.load import Load
from memlego_plugin.sandbox.meter import Meter
from tests import wire
from tests.guest.rig import IDLE_CREDIT_MB, running

RAM_MB = 512
FLOOR_MB = 128
POOL_MB = 192
BAND_MB = 16
# In swap, of what no process has mapped.
LEFT_MB = 4
ROOM_MB = RAM_MB + FLOOR_MB + 16
BUDGET_MB = ROOM_MB + POOL_MB + 2 * 64
# The second has no module, no PSI, and only its disk.
GUESTS = {"pooled": f"swap_mb={POOL_MB}", "plain": "kernel=6.12,psi=off"}
OTHER = {"pooled": "plain", "plain": "pooled"}
HURRIED_WORKERS = "ps -eo ni,comm | grep -c '^ *-7 kworker' || true"
# A boost is over sooner than a login can take, so this watches from before it, and starts no
# process. It also keeps the CPU busy: an idle donor's workers are left as they are.
AWAIT_HURRY = """
workers=$(pgrep '^kworker/0:')
echo watching
while :; do
    for pid in $workers; do
        read -r stat 2>/dev/null </proc/$pid/stat && set -- $stat && [ "${19}" = -7 ] && exit
    done
done
"""


@pytest.fixture(scope="module")
def host():
    keys = f"ram_mb={RAM_MB},min_mb={FLOOR_MB},swap_disk_mb=640"
    guests = (f"{name}:{keys},{own}" for name, own in GUESTS.items())
    with running("demand", BUDGET_MB, POOL_MB, *guests) as rig:
        yield rig


@pytest.fixture
def rig(host):
    host.mend()
    with Meter(host) as meter:
        yield host
    assert meter.peak_mb <= BUDGET_MB
    host.check_logs(*GUESTS)


@contextmanager
def shares(rig, name, weight):
    rig.agent.call("set_spec", name=name, keys={"shares": str(weight)})
    try:
        yield
    finally:
        rig.agent.call("set_spec", name=name, keys={"shares": "1000"})


@contextmanager
def meanwhile(step):
    """Do it again and again. If it fails, so does the test."""

    def repeat():
        while not over.is_set():
            step()

    over = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        repeats = thread.submit(repeat)
        try:
            yield
        finally:
            over.set()
            repeats.result()


@contextmanager
def boosted(rig, name):
    """Fail unless its workers are boosted meanwhile."""
    command = rig.command(name, ["timeout", "120", "sh", "-c", AWAIT_HURRY])
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as witness:
        assert witness.stdout.readline() == b"watching\n"
        yield
    assert witness.returncode == 0, f"the workers of {name} were never boosted"


def repeating(load, *commands):
    return meanwhile(lambda: [load.do(command) for command in commands])


def test_a_spike_is_answered_with_psi_and_without_and_each_phase_is_timed(rig):
    triggers = {name: rig.guest(name)["demand"]["trigger"] for name in GUESTS}
    assert triggers == {"pooled": "psi", "plain": "watermark"}
    for name in GUESTS:
        assert rig.guest(name)["current_mb"] < 300
        with Load(rig, name) as load:
            load.do("grab 330")
            rig.until_guest(name, lambda guest: guest["demand"]["last_request"])
            rig.until_guest(name, lambda guest: guest["current_mb"] > 400)
    request = rig.guest("plain")["demand"]["last_request"]
    assert request["granted_mb"] > 0
    assert request["decided_ms"] <= request["first_grant_ms"] <= request["done_ms"]
    assert "'plain' asked, and got" in (rig.paths.logs / "agent.log").read_text()


def test_both_sides_are_boosted_while_a_request_is_open_even_if_the_agent_dies(rig):
    def niceness(name):
        return int(Path(f"/proc/{qemus[name]}/autogroup").read_text().split()[-1])

    qemus = {name: rig.qemu(name) for name in GUESTS}
    rig.until(lambda: not any(map(niceness, GUESTS)))
    asker = min(GUESTS, key=lambda name: rig.guest(name)["current_mb"])
    with Load(rig, asker) as load, Load(rig, OTHER[asker]) as donor:
        with boosted(rig, OTHER[asker]):
            # Its daemon judges how busy it is by the last two seconds or so.
            donor.do("resize 1")
            donor.do("touch 3")
            load.begin("grab 330")
            rig.until(lambda: all(niceness(name) < 0 for name in GUESTS), pause_s=0.005)
            rig.kill(rig.paths.agent_pid)
        rig.until(lambda: not int(rig.run(OTHER[asker], HURRIED_WORKERS)))
        rig.mend()
        load.finish()
    rig.until(lambda: not any(map(niceness, GUESTS)))
    rig.until(lambda: not any(int(rig.run(name, HURRIED_WORKERS)) for name in GUESTS))


@pytest.mark.parametrize("name", GUESTS)
@pytest.mark.long
def test_cold_memory_and_cache_are_taken_and_the_working_set_is_left(rig, name):
    def estimated(guest):
        found = guest["working_set"]["anon_mb"], guest["working_set"]["file_mb"]
        return found == pytest.approx((40, 50), rel=0.2)

    with Load(rig, name) as load, Load(rig, OTHER[name]) as neighbour:
        for command in ("resize 160", "focus 40", "file-resize 130", "file-focus 50"):
            load.do(command)
        with repeating(load, "touch 1", "file-read 1"):
            # By shares alone each would have half of the room.
            neighbour.do("resize 280")
            with repeating(neighbour, "touch 1"):
                rig.until_guest(OTHER[name], lambda guest: guest["current_mb"] > 410, 180)
                rig.until_guest(name, estimated, 180)
        assert rig.swapped_mb(name) > 40
        assert load.do("file-cached").count > 0.9 * 50 * 256
        load.do("file-focus 130")
        assert load.do("file-cached").count < 0.8 * 130 * 256
        assert load.do("verify").count == 160 * 256


@pytest.mark.parametrize("name", GUESTS)
@pytest.mark.long
def test_swapped_pages_come_home_untouched_when_ram_does_and_free_their_chunks(rig, name):
    with Load(rig, name) as load:
        load.do("resize 200")
        with shares(rig, OTHER[name], 1_000_000), Load(rig, OTHER[name]) as neighbour:
            neighbour.do("resize 380")
            with repeating(neighbour, "touch 1"):
                rig.until(lambda: rig.swapped_mb(name) > 100)
        before_mb = rig.guest(name)["demand"]["prefetched_mb"]
        rig.until(lambda: rig.swapped_mb(name) < LEFT_MB)
        rig.until_guest(name, lambda guest: guest["swap_mb"] <= IDLE_CREDIT_MB + LEFT_MB)
        rig.until_guest(name, lambda guest: guest["demand"]["prefetched_mb"] > before_mb + 60)
        assert rig.meminfo_mb(name, "MemFree") > 0.15 * rig.guest(name)["current_mb"]
        assert load.do("verify").count == 200 * 256


@pytest.mark.long
def test_an_idle_guest_reports_rarely_and_keeps_its_bricks(rig):
    rig.until_guest("pooled", lambda guest: guest["demand"]["quiet_s"] > 6)
    assert rig.guest("pooled")["bricks"] == ["balloon", "demand", "swap"]


@pytest.mark.parametrize("name", GUESTS)
@pytest.mark.long
def test_a_daemon_that_is_told_to_trim_drops_cold_cache_and_keeps_what_is_read(rig, name):
    """The test plays an agent on a host that pages, with a short period for the scans."""

    def refaults():
        return int(rig.run(name, "grep workingset_refault_file /proc/vmstat").split()[1])

    def scanned_reports():
        decoder = wire.decoder()
        while data := channel.recv(1 << 16):
            for said in decoder.feed(data):
                if isinstance(said, Pressure) and PressureFlag.SCANNED in said.flags:
                    yield said

    path = domain_xml.parse(rig.virsh("dumpxml", name).stdout).channel
    flags = TermsFlag.DEMAND | TermsFlag.REST | TermsFlag.TRIM
    with Load(rig, name) as load, socket.socket(socket.AF_UNIX) as channel:
        load.do("file-resize 64")
        rig.kill(rig.paths.agent_pid)
        channel.connect(str(rig.namespace.path(path)))
        load.do("file-read 1")
        before = refaults()
        with repeating(load, "file-read 1"):
            channel.sendall(Terms(flags, RAM_MB, 2000, 15, 20, min_mb=16).encode())
            # An idle daemon's reports are up to 8 s apart, so these span several scans.
            assert all(said.hot_file_mb > 48 for said in islice(scanned_reports(), 2, 6))
        assert refaults() - before < 256
        rig.until(lambda: load.do("file-cached").count < 32 * 256, pause_s=1)


@contextmanager
def lying(rig, name):
    """Its root plays a daemon that is always out of memory."""

    def lie():
        flags = PressureFlag.HAS_TERMS | PressureFlag.ASKS
        pressure = wire.pressure(flags, refault_kb_s=2**32 - 1, swap_out_kb_s=2**32 - 1)
        liar.stdin.write(wire.report(status=SwapStatus.OFF) + pressure)
        liar.stdin.flush()
        time.sleep(0.03)

    rig.run(name, "touch /etc/memlego-guestd.off; while pkill -x memlego-guestd; do :; done")
    command = rig.command(name, ["sh", "-c", "cat >/dev/$(basename /sys/class/virtio-ports/*)"])
    with subprocess.Popen(command, stdin=subprocess.PIPE) as liar, meanwhile(lie):
        yield
    rig.run(name, "rm /etc/memlego-guestd.off")


@pytest.mark.long
def test_a_guest_that_lies_without_end_is_throttled_and_wins_only_its_share(rig):
    def share_mb(weight):
        return FLOOR_MB + (ROOM_MB - 2 * FLOOR_MB) * weight / 4000

    with shares(rig, "pooled", 3000), lying(rig, "plain"), Load(rig, "pooled") as honest:
        rig.until_guest("plain", lambda guest: guest["current_mb"] > share_mb(1000) + 100)
        honest.do("resize 330")
        with repeating(honest, "touch 1"):
            rig.until_guest("plain", lambda guest: guest["current_mb"] <= share_mb(1000) + BAND_MB)
            # Besides the dead band, the policy keeps a little back, and QEMU may hold more.
            least_mb = share_mb(3000) - 3 * BAND_MB
            rig.until_guest("pooled", lambda guest: guest["current_mb"] >= least_mb)
            rig.until_guest("plain", lambda guest: guest["demand"]["throttled"] > 50)
