# SPDX-License-Identifier: Apache-2.0
"""Guests with every brick check their data while things break. MEMLEGO_SEED gives other faults."""

import json
import os
import random
import time
from contextlib import ExitStack, suppress

import pytest

from memlego_plugin import tools
from memlego_plugin.errors import MemLegoError
from memlego_plugin.sandbox import kernels, layout
from tests.guest import images
from tests.guest.rig import running
from tests.soak import broker
from tests.soak.faults import KINDS, Faults, subject
from tests.soak.tenant import Tenant

RAM_MB, FLOOR_MB, POOL_MB = 256, 160, 96
BUDGET_MB = 2 * (FLOOR_MB + 64) + RAM_MB - FLOOR_MB + POOL_MB + 32
KEYS = f"ram_mb={RAM_MB},min_mb={FLOOR_MB},swap_mb=64,swap_disk_mb=768"
KEYS += ",pipe=true,trust_group=g,cache_mb=32,cache_disks=vda"
# The second has no burst, so that it can hibernate.
GUESTS = f"a:{KEYS},kernel={kernels.SERIES[0]},burst_mb=128", f"b:{KEYS},kernel={kernels.SERIES[1]}"
BRICKS = ["balloon", "demand", "burst", "swap", "cache", "pipe"]
BACK_WITHIN_S = 10
# Each of these takes a round of its own, and has quicker tests in tests/guest.
SLOW = "dump_guest", "save_guest", "migrate_guest", "revert_guest", "hibernate_guest"
SEED = os.environ.get("MEMLEGO_SEED", "1")


def deal(dice, kinds, at_once):
    """Each of these faults, in rounds."""
    rounds = []
    for kind in dice.sample(kinds, len(kinds)):
        free = (r for r in rounds if len(r) < at_once and subject(kind) not in map(subject, r))
        if (chosen := next(free, None)) is None:
            rounds.append(chosen := [])
        chosen.append(kind)
    return [sorted(each, key=KINDS.index) for each in rounds]


def prepare(rig, faults):
    """A broker, and a state disk that is small enough to fill."""
    faults.start_broker()
    with rig.paths.config.open("a") as config:
        config.write(f"[DEFAULT]\ntransport_url = {broker.TRANSPORT_URL}\n")
    rig.kill(rig.paths.agent_pid)
    script = 'cd "$0"; mount -t tmpfs -o size=8m state "$0"; cp -a ledger "$0"'
    tools.run(*rig.namespace.enter(), "sh", "-ec", script, rig.paths.state)
    rig.mend()
    faults.seconds_to_answer_through_broker()


def seconds_to_serve(rig, faults):
    """Until the policy runs again, and each guest has each brick."""
    counts, wanted = set(), [BRICKS, [brick for brick in BRICKS if brick != "burst"]]

    def serves():
        with suppress(MemLegoError):
            status = rig.status()
            works = [guest["bricks"] for guest in status["guests"]] == wanted
            if works and status["host"]["libvirt"] == "up":
                counts.add(status["host"]["decisions"]["count"])
            return len(counts) > 1

    rig.until(serves)
    return time.monotonic() - faults.restarted_at


def go_through(rig, faults, kinds, lasting_s):
    with ExitStack() as stack:
        for kind in kinds:
            stack.enter_context(faults.inflicted(kind))
        time.sleep(lasting_s)
    back_s = [seconds_to_serve(rig, faults)]
    if {"broker", "agent"} & set(map(subject, kinds)):
        back_s.append(faults.seconds_to_answer_through_broker())
    print(f"{kinds} for {lasting_s:.0f} s: back in {[round(s, 1) for s in back_s]} s", flush=True)
    for tenant in faults.tenants:
        tenant.check()
        assert tenant.least_mb >= FLOOR_MB
    faults.tenants[0].stream()
    assert max(back_s) <= BACK_WITHIN_S, kinds


def check_no_leak(rig, faults):
    def all_agree(name):
        ledger = json.loads((faults.state / f"ledger/{rig.uuid(name)}.json").read_text())
        recorded_mb = 2 * sum(end - start for start, end in ledger["held"])
        words = json.loads(rig.run(name, "memlego-guest status --json")), rig.guest(name)
        claimed_mb, charged_mb = (word["swap_mb"] + word["cache_mb"] for word in words)
        return recorded_mb == claimed_mb == rig.backed_mb(name) == charged_mb

    for tenant in faults.tenants:
        rig.until(lambda name=tenant.name: all_agree(name))
    for tenant in faults.tenants:
        rig.virsh("destroy", tenant.name)
        rig.virsh("undefine", tenant.name)
    pool = rig.namespace.path("/run/memlego/pool")
    rig.until(lambda: not [*pool.iterdir(), *faults.state.glob("ledger/*")])
    rig.until(lambda: rig.status()["host"]["used_mb"] == 0)


@pytest.mark.parametrize(
    ("kinds", "least_s", "at_once", "longest_s"),
    [
        pytest.param([kind for kind in KINDS if kind not in SLOW], 0, 5, 3, id="short"),
        pytest.param(
            KINDS, 1800, 3, 25, id="long", marks=[pytest.mark.long, pytest.mark.timeout(3000)]
        ),
    ],
)
def test_no_byte_guest_floor_or_chunk_is_lost(kinds, least_s, at_once, longest_s):
    dice = random.Random(SEED)
    with images.able_to_snapshot_and_migrate(), running("soak", BUDGET_MB, POOL_MB, *GUESTS) as rig:
        faults = Faults(rig, dice)
        prepare(rig, faults)
        faults.tenants = [
            Tenant(rig, name, layout.guest_address(peer), SEED)
            for name, peer in (("a", 1), ("b", 0))
        ]
        for tenant in faults.tenants:
            tenant.start()
        ends_at, rounds = time.monotonic() + least_s, deal(dice, kinds, at_once)
        while rounds:
            dice.shuffle(faults.tenants)
            go_through(rig, faults, rounds.pop(), dice.triangular(1, longest_s, 1))
            if not rounds and time.monotonic() < ends_at:
                rounds = deal(dice, kinds, dice.randint(1, at_once))
        rig.until(lambda: any(guest["cache"]["hits"] for guest in rig.status()["guests"]))
        for tenant in faults.tenants:
            tenant.stop()
            assert tenant.pages_checked
            print(
                f"{tenant.name}: {tenant.pages_checked} pages and {tenant.streams_checked} streams"
            )
        check_no_leak(rig, faults)
