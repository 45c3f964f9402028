# SPDX-License-Identifier: Apache-2.0
from memlego_plugin.core.sampler import FRESH_S, Sampler
from memlego_plugin.policy.model import Sample


def stats(stamp, usable_mb=100, **more):
    return {"last_update": stamp, "usable": usable_mb << 10, "unused": 40 << 10, **more}


def started():
    sampler = Sampler(0)
    assert not sampler.take(0, 512, 1024, stats(1, swap_in=0, swap_out=0, major_fault=0))
    return sampler


def test_counters_become_rates():
    sampler = started()
    assert sampler.take(2, 512, 1024, stats(3, swap_in=4096, swap_out=2048, major_fault=5120))
    assert sampler.fresh(2) == Sample(2, 512, 100, 40, fault_mb_s=10, swap_out_mb_s=1)


def test_figures_that_stop_coming_go_stale():
    sampler = started()
    sampler.take(1, 512, 1024, stats(2))
    assert not sampler.take(FRESH_S, 512, 1024, stats(2))
    assert sampler.fresh(FRESH_S)
    assert sampler.fresh(FRESH_S + 1) is None


def test_an_inflating_balloon_does_not_make_a_guest_look_idler_than_it_is():
    sampler = started()
    sampler.take(1, 400, 1024, stats(2))
    assert sampler.fresh(1).size_mb == 512


def test_absurd_figures_count_as_none():
    sampler = started()
    assert not sampler.take(1, 512, 1024, stats(2, usable_mb=2**40))
    assert sampler.fresh(1) is None
