# SPDX-License-Identifier: Apache-2.0
import pytest

from memlego_plugin.policy import history
from memlego_plugin.policy.model import Guest
from memlego_plugin.policy.presets import PRESETS
from tests.unit.world import TUNING, Vm, World

MARGIN_MB = TUNING.dead_band_mb


def test_a_host_with_room_for_all_balloons_nobody():
    world = World(2048, [Vm("a", size_mb=1024), Vm("b", size_mb=1024, use_mb=1000)])
    assert world.run(60) == []


def test_memory_moves_from_an_idle_guest_to_a_busy_one_within_seconds():
    world = World(1024, [Vm("idle"), Vm("busy", use_mb=700)])
    world.run(5)
    assert world["busy"].size_mb >= 700 / 0.8


def test_the_taker_waits_until_the_donor_has_really_given():
    world = World(1024, [Vm("slow", inflate_mb=10), Vm("busy", use_mb=700)])
    assert [resize.id for resize in world.tick()] == ["slow"]
    world.run(2)
    assert world["busy"].size_mb == 512 + 40


def test_normal_guests_give_before_warn_guests():
    world = World(1536, [Vm("normal"), Vm("warn", use_mb=390), Vm("busy", use_mb=450)])
    world.run(10)
    assert world["busy"].size_mb > 600
    assert world["warn"].size_mb >= 512


def test_donors_give_in_proportion_to_their_slack():
    vms = [Vm("big", size_mb=928), Vm("small", size_mb=328), Vm("busy", use_mb=455)]
    world = World(928 + 328 + 512, vms)
    world.run(10)
    assert (928 - world["big"].size_mb) / (328 - world["small"].size_mb) == pytest.approx(4, 0.05)


def test_a_donor_keeps_its_cushion_while_it_is_within_its_share():
    world = World(1024, [Vm("donor", use_mb=300), Vm("busy", use_mb=1000)])
    world.run(60)
    assert world["donor"].size_mb == 300 / 0.8
    assert world.starved == ("busy",)


def test_with_nobody_critical_normal_and_warn_even_out():
    world = World(1024, [Vm("normal"), Vm("warn", use_mb=390)])
    world.run(10)
    assert 390 / 0.7 < world["warn"].size_mb <= 390 / 0.65


def test_contended_memory_above_the_floors_goes_by_shares():
    world = World(1064, [Vm("a", use_mb=2000, shares=3000), Vm("b", use_mb=2000)])
    world.run(60)
    assert (world["a"].size_mb, world["b"].size_mb) == (128 + 600, 128 + 200)


def test_a_guest_without_statistics_is_never_shrunk_and_wins_only_its_share():
    world = World(1024, [Vm("mute", size_mb=256, reports=False), Vm("b", size_mb=768, use_mb=2000)])
    world.run(60)
    assert world["mute"].size_mb == pytest.approx(512, abs=MARGIN_MB)


@pytest.mark.parametrize("inflate_mb", [0, 1], ids=["stuck", "trickling"])
def test_the_others_make_up_for_a_donor_that_does_not_give(inflate_mb):
    vms = [Vm("stuck", inflate_mb=inflate_mb), Vm("willing"), Vm("busy", use_mb=560)]
    world = World(1536, vms)
    world.run(8)
    assert world["busy"].size_mb >= 560 / 0.65


def test_a_small_donor_may_give_more_slowly():
    vms = [Vm("slow", 256, 64, 256, use_mb=40, inflate_mb=1), Vm("busy", size_mb=256, use_mb=400)]
    world = World(512, vms)
    world.run(30)
    assert world["slow"].size_mb <= 256 - 55


def test_a_stuck_donor_is_asked_again_later():
    world = World(1024, [Vm("stuck", inflate_mb=0), Vm("busy", use_mb=700)])
    world.run(10)
    world["stuck"].inflate_mb = 80
    world.run(5)
    assert world["stuck"].size_mb == 512
    world.run(TUNING.stuck_rest_s)
    assert world["busy"].size_mb > 700


def test_when_a_guest_deflates_by_itself_the_others_make_room():
    world = World(1024, [Vm("a"), Vm("b")])
    world.run(2)
    world["a"].size_mb, world["a"].inflate_mb = 700, 0
    world.run(3)
    assert world["a"].target_mb >= 700
    assert world.charged_mb() <= 1024


def test_a_guest_that_was_still_growing_when_its_target_fell_is_not_taken_to_have_deflated():
    def stuck_after(*sizes):
        past = None
        for now, (current_mb, target_mb) in enumerate(sizes):
            guest = Guest("a", 1024, 128, 1000, current_mb, target_mb, target_mb, None)
            past = history.update(past, guest, now, TUNING)
        return past.stuck_until > 0

    assert not stuck_after((184, 408), (398, 184), (398, 184), (399, 184), (300, 184))
    assert stuck_after((184, 408), (398, 184), (184, 184), (200, 184))


def test_demand_rises_at_once_and_falls_slowly():
    world = World(1024, [Vm("a", use_mb=400), Vm("b")])
    world.run(1)
    assert world.histories["a"].demand_mb == 400
    world["a"].use_mb = 80
    world.run(1)
    assert world.histories["a"].demand_mb == 400 - 320 * 0.125


def test_a_dip_costs_a_guest_nothing_but_memory_it_has_freed_goes_to_one_that_swaps():
    world = World(1024, [Vm("a", use_mb=400), Vm("b", use_mb=2000)])
    world.run(10)
    world["a"].use_mb = 64
    world.run(1)
    world["a"].use_mb = 400
    assert world.run(10) == []
    assert world["a"].size_mb >= 500
    world["a"].use_mb = 64
    world.run(5)
    assert world["a"].size_mb == 128


def test_a_hot_page_cache_earns_memory_and_is_not_taken_for_idle():
    world = World(1280, [Vm("cache", hot_files_mb=600), Vm("warn", size_mb=768, use_mb=300)])
    world.run(30)
    assert world["cache"].size_mb >= 664
    world["warn"].use_mb = 360
    for _ in range(400):
        world.tick()
        assert world["cache"].size_mb >= 664


def test_a_change_within_the_dead_band_moves_nothing():
    world = World(1024, [Vm("a"), Vm("b")])
    world.room_mb += TUNING.dead_band_mb
    assert world.run(10) == []
    world.room_mb += 2 * TUNING.dead_band_mb
    assert world.run(10)


def test_many_donors_that_each_owe_little_still_give():
    donors = [Vm(f"d{i}", size_mb=133) for i in range(40)]
    world = World(40 * 133 + 512, [*donors, Vm("busy", use_mb=600)])
    world.run(10)
    assert world["busy"].size_mb > 690


def test_a_raised_floor_is_reached_before_any_other_demand():
    world = World(1024, [Vm("a", min_mb=800), Vm("busy", use_mb=2000)])
    world.run(3)
    assert world["a"].size_mb >= 800


def test_each_denser_preset_serves_a_guest_with_less_and_comes_to_rest():
    served_mb = []
    for tuning in PRESETS.values():
        vms = [Vm("donor", use_mb=100, size_mb=1000), Vm("asker", use_mb=500, size_mb=520)]
        world = World(1528, vms, tuning=tuning)
        world.run(120)
        served_mb.append(world["asker"].size_mb)
        assert world.run(60) == []
    assert served_mb[0] > served_mb[1] > served_mb[2] > 600


def test_of_a_crowd_only_a_few_give_for_one_spike():
    vms = [Vm(f"g{n}", ram_mb=4096, size_mb=2048, use_mb=500 + n) for n in range(200)]
    world = World(200 * 2048 + 8, vms)
    world["g100"].use_mb = 1900
    donors = {resize.id for resize in world.run(20)} - {"g100"}
    assert world["g100"].size_mb >= 1900 / 0.65 - 16
    assert 8 <= len(donors) <= 16


def test_spare_memory_is_shared_evenly_among_guests_that_have_long_been_idle():
    sizes = {"first": 312, "last": 2048}
    world = World(2368, [Vm(name, ram_mb=2048, size_mb=mb) for name, mb in sizes.items()])
    assert world.run(int(TUNING.idle_s) - 5) == []
    world.run(20)
    assert world["first"].size_mb == pytest.approx(world["last"].size_mb, abs=MARGIN_MB)
    assert world.run(300) == []


def test_a_busy_guest_keeps_its_spare_memory_while_the_idle_even_theirs_out():
    vms = [Vm("small", size_mb=256), Vm("large", size_mb=768), Vm("busy", size_mb=1024, use_mb=900)]
    world = World(2048 + MARGIN_MB // 2, vms)
    world.run(int(TUNING.idle_s) + 20)
    assert [world[vm.id].size_mb for vm in vms] == pytest.approx([512, 512, 1024], abs=MARGIN_MB)
