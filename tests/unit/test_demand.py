# SPDX-License-Identifier: Apache-2.0
"""The demand brick's policy, and what the agent makes of a daemon's word."""

from dataclasses import replace

import pytest

from memlego_plugin.bricks.demand import requests
from memlego_plugin.bricks.demand.daemon import ASK_BURST, ASKS_PER_SECOND, Daemon
from memlego_plugin.bricks.demand.messages import Pressure, PressureFlag
from memlego_plugin.bricks.demand.priority import Priority
from memlego_plugin.core.link import QUIET_S
from memlego_plugin.policy import balloon, history
from memlego_plugin.policy.model import Guest, Host, Sample, Split, Tuning
from tests.unit.world import TUNING, Vm, World


def test_free_memory_is_taken_before_cold_memory_and_hot_memory_never():
    cold = Vm("cold", use_mb=400, cold_mb=300)
    world = World(1536, [cold, Vm("free", cold_mb=0), Vm("busy", use_mb=600, cold_mb=0)])
    world.run(10)
    assert cold.size_mb >= 400 / 0.8
    world["busy"].use_mb, world["busy"].ram_mb = 1400, 2048
    world.run(30)
    assert (world["free"].size_mb, cold.size_mb) == (128, 128)
    cold.cold_mb = 50
    world.run(30)
    assert cold.size_mb >= 350 / 0.8


def test_a_hot_cache_is_left_alone_before_it_has_ever_faulted():
    world = World(1024, [Vm("cache", hot_files_mb=300, cold_mb=0), Vm("busy", use_mb=900)])
    for _ in range(60):
        world.tick()
        assert world["cache"].size_mb >= 364 / 0.8


def test_a_guest_that_asks_gets_free_memory_and_need_not_swap_its_cold_memory():
    full = Vm("full", use_mb=500, cold_mb=400)
    world = World(1024, [full, Vm("other", use_mb=330, cold_mb=0)])
    world.run(5)
    assert full.size_mb == pytest.approx(512, abs=TUNING.dead_band_mb)
    full.asks = True
    world.run(5)
    assert world["other"].size_mb == pytest.approx(330 / 0.8, abs=1)


def test_a_guest_whose_cold_memory_was_only_slow_keeps_it_for_a_while():
    slow = Vm("slow", use_mb=400, cold_mb=300)
    world = World(1024, [slow, Vm("busy", use_mb=1000, cold_mb=0)])
    world.run(4)
    assert slow.size_mb < 200
    slow.cold_mb = 0
    world.run(5)
    slow.cold_mb = 300
    world.run(TUNING.doubt_s - 10)
    assert slow.size_mb > 400
    world.run(20)
    assert slow.size_mb < 200


@pytest.mark.parametrize(("split", "givers"), [(Split.EVEN, 3), (Split.SKEWED, 1)])
def test_a_split_is_over_all_donors_or_over_few(split, givers):
    donors = [Vm(f"d{size}", size_mb=size) for size in (400, 500, 600)]
    world = World(2020, [*donors, Vm("busy", use_mb=450)], tuning=Tuning(split=split))
    world.run(10)
    assert world["busy"].size_mb >= 450 / 0.65 - TUNING.dead_band_mb
    assert sum(vm.size_mb < int(vm.id[1:]) for vm in donors) == givers
    assert world["d600"].size_mb < 600


def test_a_growing_guest_is_given_free_memory_ahead_of_its_need_but_no_cold_memory():
    def planned_mb(donor_use_mb):
        growing = Sample(0, 512, 200, 200, prompt=True, cold_mb=0, growth_mb_s=300)
        free_mb = 512 - donor_use_mb
        resting = Sample(0, 512, free_mb, free_mb, prompt=True, cold_mb=donor_use_mb - 64)
        guests = [
            Guest(name, 1024, 128, 1000, 512, 512, 512, sample)
            for name, sample in (("growing", growing), ("donor", resting))
        ]
        return balloon.decide(Host(0, 1032, tuple(guests)), {}, TUNING).plan["growing"]

    assert planned_mb(64) == pytest.approx((312 + 150) / 0.65, abs=1)
    assert planned_mb(500) == 512


def test_demand_falls_no_faster_for_being_reported_more_often():
    def after_four_seconds(per_second):
        past = None
        for step in range(4 * per_second + 1):
            now, free_mb = step / per_second, 450 if step else 150
            guest = Guest("g", 512, 128, 1, 512, 512, 512, Sample(now, 512, free_mb, free_mb))
            past = history.update(past, guest, now, TUNING)
        return past.demand_mb

    assert after_four_seconds(25) == pytest.approx(after_four_seconds(1))


BALLOON = Sample(100.0, 400, 200, 200)
SAID = Pressure(
    PressureFlag.HAS_TERMS | PressureFlag.SCANNED,
    ballooned_mb=112,
    burst_mb=64,
    free_mb=190,
    available_mb=190,
    swap_free_mb=150,
    cold_anon_mb=120,
    swap_out_kb_s=9999,
)


def sample_of(said, heard_at=100.0, now=100.0, driver=BALLOON):
    daemon = Daemon()
    daemon.hear(said, heard_at)
    return daemon.sample(now, 512, 0, driver, TUNING)


def test_a_daemons_figures_are_bounded_by_what_the_host_knows():
    expected = Sample(100.0, 400, 190, 190, prompt=True, cold_mb=70)
    assert sample_of(SAID) == expected
    assert sample_of(replace(SAID, available_mb=2**32 - 1)).available_mb == 400
    assert sample_of(replace(SAID, ballooned_mb=512)) is BALLOON


def test_without_mglru_refaults_mark_the_cache_as_hot():
    flags = PressureFlag.HAS_TERMS | PressureFlag.ASKS
    sample = sample_of(replace(SAID, flags=flags, free_mb=5, refault_kb_s=4096))
    past = history.update(None, Guest("g", 512, 128, 1, 400, 400, 400, sample), 100.0, TUNING)
    assert sample.cold_mb is None
    assert (past.hot_cache_until, past.hot_mb > 400) == (100 + TUNING.hot_cache_s, True)


@pytest.mark.parametrize(
    ("stall_percent", "refault_kb_s", "thrashes"),
    [(40, 400, True), (4, 400, False), (40, 8, False)],
)
def test_a_guest_that_stalls_on_a_slow_disk_wants_its_swap_back(
    stall_percent, refault_kb_s, thrashes
):
    full = replace(SAID, flags=SAID.flags | PressureFlag.ASKS, free_mb=5, available_mb=5)
    paging = {"stall_percent": stall_percent, "refault_kb_s": refault_kb_s, "swap_out_kb_s": 0}
    sample = sample_of(replace(full, swapped_mb=100, **paging))
    past = history.update(None, Guest("g", 512, 128, 1, 400, 400, 400, sample), 100.0, TUNING)
    assert (past.hot_mb >= 400, past.demand_mb > 490) == (thrashes, thrashes)


def test_silence_means_no_change_unless_it_is_long_or_the_balloon_knows_better():
    assert sample_of(SAID, heard_at=92.5).taken_at == 99.5
    assert sample_of(SAID, heard_at=100 - QUIET_S) is BALLOON
    spike = replace(BALLOON, available_mb=20)
    assert sample_of(SAID, heard_at=99, driver=spike).prompt
    assert sample_of(SAID, heard_at=97, driver=spike) is spike


def test_endless_asks_and_requests_are_rate_limited():
    daemon, open_ones = Daemon(), requests.Requests()
    heard = 0
    for step in range(5000):
        now = 1 + step / 50
        heard += daemon.hear(Pressure(PressureFlag.ASKS), now)
        open_ones.begin(now, 100, 200, {}, now)
        open_ones.follow(200, 200, {}, now + 2 * requests.LONGEST_S)
    assert heard == pytest.approx(ASK_BURST + 100 * ASKS_PER_SECOND, abs=1)
    most = requests.REQUEST_BURST + 100 * requests.REQUESTS_PER_SECOND
    assert open_ones.count == pytest.approx(most, abs=1)
    assert (daemon.throttled, open_ones.throttled) == (5000 - heard, 5000 - open_ones.count)


def test_each_phase_of_a_request_is_timed_and_its_urgency_is_bounded():
    mine = requests.Requests()
    mine.begin(10.0, 200, 328, {"donor": 400}, 10.002)
    for now, size_mb, donor_mb in ((10.01, 200, 400), (10.03, 200, 390), (10.05, 210, 380)):
        assert mine.follow(size_mb, 328, {"donor": donor_mb}, now) is None
    assert (mine.is_urgent(11), mine.is_urgent(10 + requests.URGENT_S)) == (True, False)
    assert mine.follow(300, 300, {}, 12.4) is mine.follow(300, 328, {}, 12.45) is None
    assert mine.follow(328, 328, {}, 12.5) is None
    request = mine.follow(328, 328, {}, 13)
    assert request.phases_ms == {"decided": 2, "first_freed": 30, "first_grant": 50, "done": 2500}
    assert (request.wanted_mb, request.granted_mb, mine.open) == (128, 128, None)


SCOPE = "machine.slice/machine-qemu\\x2d1\\x2ddb.scope"


@pytest.mark.parametrize(
    ("cgroup", "knob", "usual", "raised"),
    [
        (f"0::/{SCOPE}/libvirt/emulator", f"sys/fs/cgroup/{SCOPE}/cpu.weight", "4000", "10000"),
        (
            "5:memory:/machine/qemu-1-db.libvirt-qemu\n1:cpu,cpuacct:/machine/qemu-1-db.libvirt-qemu",
            "sys/fs/cgroup/cpu,cpuacct/machine/qemu-1-db.libvirt-qemu/cpu.shares",
            "1024",
            "3072",
        ),
        ("0::/user.slice", "proc/7/autogroup", "0", "-5"),
    ],
)
def test_a_raised_priority_is_put_back_by_a_later_agent(tmp_path, cgroup, knob, usual, raised):
    not_ours = "sys/fs/cgroup/user.slice/cpu.weight"
    for name, text in {"proc/7/cgroup": cgroup, knob: usual, not_ours: "100"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def priority():
        return Priority(7, tmp_path / "record", tmp_path)

    for _ in range(2):
        priority().raise_()
        assert (tmp_path / knob).read_text() == raised
    priority().restore()
    assert (tmp_path / knob).read_text() == usual

    priority().raise_()
    (tmp_path / knob).write_text("7")
    priority().restore()
    assert ((tmp_path / knob).read_text(), (tmp_path / not_ours).read_text()) == ("7", "100")
