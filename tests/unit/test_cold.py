# SPDX-License-Identifier: Apache-2.0
"""The cold brick's dealings with cgroups and with the rest of the agent, on made-up files."""

import asyncio
import json
import time
from dataclasses import replace

import pytest

from memlego_plugin.bricks.cold import brick, limits, overhead
from memlego_plugin.bricks.demand.messages import TermsFlag
from memlego_plugin.core import accounting, commitments
from memlego_plugin.core.brick import Plan
from memlego_plugin.core.operations.start_queue import StartQueue
from memlego_plugin.core.state import Paging
from memlego_plugin.doctor import paging
from memlego_plugin.errors import NoRoomError
from memlego_plugin.host import cgroups, procfs
from memlego_plugin.host.lru_gen import Generation, Lru
from memlego_plugin.policy import pool
from memlego_plugin.policy.admission import Capacity, Commitment, Load, needed_mb
from memlego_plugin.policy.cache import CacheRequest
from memlego_plugin.policy.report import Report
from memlego_plugin.telemetry import needs
from tests.unit.host import define, host_in, start

SCOPE = "machine.slice/machine-qemu\\x2d{}.scope"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def make_group(path, held_mb=0, cached_mb=0):
    for level in cgroups.lineage(path):
        write(level, {"memory.high": "max", "memory.min": 0, "memory.current": 0})
    stat = f"active_file 0\ninactive_file {cached_mb << 20}\nworkingset_refault_anon 0"
    stat += "\npgmajfault 0"
    write(path, {"memory.current": held_mb + cached_mb << 20, "memory.stat": stat})
    return path


def knob_mb(group, name):
    text = (group / f"memory.{name}").read_text().strip()
    return text if text == "max" else int(text) >> 20


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path / "cgroup")
    write(cgroups.ROOT, {"memory.reclaim": ""})
    return cgroups.ROOT


@pytest.fixture
def host(tmp_path):
    host = host_in(tmp_path, budget_mb=1000, overhead_mb=50, require_swap=False)
    host.paging = Paging(headroom_mb=60, overflow_mb=4000)
    return host


@pytest.mark.parametrize(
    ("path", "group"),
    [
        (f"{SCOPE.format(1)}/libvirt/emulator", f"{SCOPE.format(1)}/libvirt"),
        (SCOPE.format(1), SCOPE.format(1)),
        ("machine/qemu-1-db.libvirt-qemu/emulator", "machine/qemu-1-db.libvirt-qemu"),
        ("system.slice/libvirtd.service", None),
        ("system.slice/docker-1.scope/machine/qemu-1-db.libvirt-qemu", None),
        ("machine.slice/libpod-1.scope", None),
    ],
)
def test_a_qemus_group_is_one_that_libvirt_has_made_below_that_of_all_machines(path, group):
    found = cgroups._PATH.search(f"1:cpu:/other\n0::/{path}\n")
    assert (found and found[1]) == group


def test_floors_hold_at_each_level_and_the_limit_leaves_room_for_containers(root, tmp_path):
    one, other = (make_group(root / SCOPE.format(n) / "libvirt") for n in (1, 2))
    make_group(root / "machine.slice/libpod-1.scope", held_mb=70, cached_mb=500)
    limits.enforce(cgroups.Overrides(tmp_path / "record"), {one: 100, other: 200}, 1000)
    assert [knob_mb(level, "min") for level in cgroups.lineage(one)] == [100, 100, 300]
    assert [knob_mb(level, "high") for level in cgroups.lineage(one)] == ["max", "max", 1070]


def test_the_limit_is_never_below_the_floors(root, tmp_path):
    group = make_group(root / SCOPE.format(1))
    limits.enforce(cgroups.Overrides(tmp_path / "record"), {group: 300}, 200)
    assert knob_mb(group.parent, "high") == 300


def test_the_operators_stricter_values_stay_and_a_later_agent_puts_all_back(root, tmp_path):
    group = make_group(root / SCOPE.format(1))
    write(group.parent, {"memory.high": 800 << 20})
    overrides = cgroups.Overrides(tmp_path / "record")
    limits.enforce(overrides, {group: 100}, 1000)
    assert knob_mb(group.parent, "high") == 800

    # As systemd does when it reloads.
    write(group, {"memory.min": 0})
    limits.enforce(overrides, {group: 100}, 500)
    assert (knob_mb(group, "min"), knob_mb(group.parent, "high")) == (100, 500)

    cgroups.Overrides(tmp_path / "record").lift()
    assert (knob_mb(group, "min"), knob_mb(group.parent, "high")) == (0, 800)


def test_one_qemu_outside_the_cgroups_has_the_host_count_sizes(root, host, monkeypatch):
    host.settings, groups = replace(host.settings, pages_out=True), {}
    monkeypatch.setattr(procfs, "swap_mb", lambda: 4000)
    monkeypatch.setattr(procfs, "resident_mb", lambda _: 1)
    monkeypatch.setattr(cgroups, "of_qemu", groups.get)
    start(define(host, "g", 800, 100), 800).run.pid = 1
    cold = host.bricks[-1] = brick.Cold(host)
    guests = [host.guests["g"].bricks["cold"]]
    asyncio.run(cold._survey.take(guests))
    assert "'g' has no memory cgroup" in host.missing_bricks()["cold"]
    assert accounting.used_mb(host) == 850

    groups[1] = make_group(root / SCOPE.format(1), held_mb=300, cached_mb=200)
    asyncio.run(cold._survey.take(guests))
    assert "cold" not in host.missing_bricks()
    assert accounting.used_mb(host) == 300


@pytest.mark.parametrize(
    ("own_mb", "floor_mb", "protected_mb"),
    [(20, 100, 150), (80, 100, 190), (900, 100, 350), (900, 770, 850)],
    ids=["as configured", "as measured", "a quarter of its RAM more", "what is unpromised"],
)
def test_a_qemus_measured_overhead_is_protected_and_counts_for_admission(
    host, own_mb, floor_mb, protected_mb
):
    guests = [start(define(host, "g", 800, floor_mb), 800), start(define(host, "h", 800, 100), 800)]
    running = [guest.bricks["cold"] for guest in guests]
    for own in running:
        own.usage = cgroups.Usage(0, 0, 0, 10, 0, 0, 0, 0)
    guests[0].run.own_mb = own_mb
    overhead.charge(host, host.paging, running)
    assert [own.protected_mb() for own in running] == [protected_mb, 150]
    made = [*commitments.by_guest(host).values()]
    assert needed_mb(commitments.capacity(host), made) == protected_mb + 150


@pytest.mark.parametrize(
    ("change", "flags"),
    [
        ({}, TermsFlag.REST),
        ({"held_mb": 900}, TermsFlag.REST | TermsFlag.TRIM),
        ({"held_mb": 900, "paged_mb": 100}, TermsFlag.REST),
        ({"held_mb": 900, "fair_mb": 500}, 0),
        ({"target_mb": 500}, 0),
    ],
)
def test_a_daemon_rests_while_its_guest_is_whole_and_trims_before_the_host_pages(
    host, change, flags
):
    guest = start(define(host, "g", 2000, 100), 2000)
    guest.domain = replace(guest.domain, spec=replace(guest.domain.spec, demand=True))
    vars(guest.run).update({"held_mb": 500} | change)
    next(each for each in host.bricks if each.name == "demand").follow(Plan(0))
    terms = guest.bricks["demand"]._terms
    assert terms.flags & (TermsFlag.REST | TermsFlag.TRIM) == flags
    assert terms.scan_ms == (150_000 if flags else 10_000)


def test_a_guest_needs_what_is_warm_and_what_it_keeps_reading_back(host):
    def need_mb(now, refaulted_mb=0, stall=0.0):
        return own.active_mb(cgroups.Usage(700, 700, 100, 0, 400, refaulted_mb, 0, 0), stall, now)

    def aged(*sizes_mb):
        return [Lru(1, 0, tuple(Generation(n, 0, mb) for n, mb in enumerate(sizes_mb)))]

    own = start(define(host, "g", 1000, 100), 1000).bricks["cold"]
    own.ages.lrus = aged(500, 50, 20, 10)
    assert need_mb(0) == own.protected_mb() == 150
    own.ages.lrus = aged(200, 50, 20, 310)
    assert (need_mb(1), need_mb(2, 90), need_mb(2, 90, stall=0.5)) == (350, 440, 790)
    assert (need_mb(3, 9000, stall=0.5), need_mb(999, 9000)) == (1100, 350)


@pytest.mark.parametrize(("vcpus", "limit_mb"), [(1, 990), (4, 984), (64, 969)])
def test_the_limit_leaves_each_vcpu_a_huge_page_within_half_the_headroom(host, vcpus, limit_mb):
    guest = start(define(host, "g", 800, 100), 800)
    guest.domain = replace(guest.domain, vcpus=vcpus)
    assert limits.Limits(host, None)._terms([guest.bricks["cold"]])[1] == limit_mb


def test_sizes_may_pass_the_budget_only_by_the_hosts_swap(host):
    for name in "ab":
        start(define(host, name, 800, 100), 800).run.held_mb = 200
    assert (accounting.free_mb(host), accounting.unassigned_mb(host)) == (600, 3300)
    host.paging.overflow_mb = 500
    assert accounting.unassigned_mb(host) == -200


def test_a_boot_needs_only_its_floor_and_an_arrival_all_the_room_that_can_be_made(host):
    start(define(host, "here", 800, 200), 800).run.held_mb = 700
    guest, starts = define(host, "new", 800, 100), StartQueue(host)
    assert starts.boot_mb(guest, 800) == 100
    assert starts.load_mb(guest, 400, guest.spec) == 400
    assert starts.load_mb(guest, 800, guest.spec) == 1000 - 250 - 50 - 60
    assert starts.load_mb(guest, 800, None) == 800

    commitments.check(host, guest, Commitment(4000, 700))
    host.paging = None
    assert starts.boot_mb(guest, 800) == 800
    with pytest.raises(NoRoomError, match="room to boot"):
        commitments.check(host, guest, Commitment(4000, 700))


@pytest.mark.parametrize(("held_mb", "idle_mb"), [(500, 380), (900, 0), (980, -40)])
def test_the_cache_gets_only_what_is_free_beyond_the_headroom(host, held_mb, idle_mb):
    start(define(host, "g", 2000, 100), 2000).run.held_mb = held_mb
    accounting.fit_pool(host)
    assert (host.pool.is_set_aside, host.pool.idle_chunks) == (False, idle_mb // 2)


def test_swap_has_its_chunks_even_when_nothing_may_be_lent():
    requests = [("a", pool.SwapRequest(30, 30, 1)), ("b", CacheRequest(60, 1))]
    assert [pool.allocate(100, requests, most) for most in (None, 10)] == [[30, 60], [30, 10]]


def test_the_report_tells_of_paging_beside_the_capacity_that_version_1_reads():
    report = Report(True, Capacity(1000, 0, 64, 500, pages=True), (), 0, 0, Load(), {})
    stats = report.to_stats({})
    assert Report.from_stats(stats) == report
    host = json.loads(stats["memlego"])
    assert set(host["capacity"]) == {"budget_mb", "pool_mb", "overhead_mb", "backstop_mb"}
    del host["pages"]
    assert not Report.from_stats({"memlego": json.dumps(host)}).capacity.pages


ZSWAP = "sys/module/zswap/parameters"
SOUND = {
    "proc/sys/kernel/osrelease": "6.12.3-amd64",
    "proc/swaps": "Filename Type Size Used Priority\n/dev/nvme0n1p3 partition 1 0 -2",
    "sys/kernel/mm/lru_gen/enabled": "0x0007",
    "sys/kernel/debug/lru_gen": "memcg 1 /",
    f"{ZSWAP}/enabled": "Y",
    f"{ZSWAP}/compressor": "zstd",
    f"{ZSWAP}/shrinker_enabled": "Y",
}


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({}, None),
        ({"proc/sys/kernel/osrelease": "6.1.0-40-amd64"}, "upgrade to 6.12"),
        ({"sys/kernel/mm/lru_gen/enabled": "0x0000"}, "echo y >/sys/kernel/mm/lru_gen/enabled"),
        ({"sys/kernel/debug/lru_gen": None}, "mount debugfs"),
        ({"sys/kernel/security/lockdown": "none [integrity] confidentiality"}, "turn lockdown off"),
        ({f"{ZSWAP}/enabled": "N"}, "add zswap.enabled=Y"),
        ({f"{ZSWAP}/zpool": "zbud"}, "add zswap.zpool=zsmalloc"),
        ({"proc/swaps": "Filename\n/dev/zram0 partition 1 0 100"}, "swap to an SSD"),
    ],
)
def test_the_doctor_says_what_to_set(tmp_path, change, fix):
    write(tmp_path, {name: text for name, text in (SOUND | change).items() if text})
    (finding,) = paging.check(None, tmp_path)
    assert finding.fix.startswith(fix) if fix else finding.level == "ok"


def test_a_host_on_which_a_guest_is_squeezed_for_ten_seconds_is_starved(host):
    start(define(host, "g", 800, 100), 800).run.is_squeezed = True
    for expected in (False, True):
        needs.sample(host, time.monotonic(), 5)
        assert needs.of_host(host).is_starved == expected
