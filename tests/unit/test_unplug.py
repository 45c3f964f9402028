# SPDX-License-Identifier: Apache-2.0
"""What QEMU is asked for when a guest of 256 MiB is to give back all 192 MiB of its burst."""

import asyncio
import time
from unittest import mock

import pytest

from memlego_plugin.bricks.burst.guest import GuestBurst
from memlego_plugin.bricks.demand.guest import GuestDemand
from memlego_plugin.bricks.demand.messages import Pressure, PressureFlag
from memlego_plugin.core.run import Run
from memlego_plugin.core.sampler import Sampler
from memlego_plugin.host.libvirt import burst_xml
from memlego_plugin.pool.ledger import Entry
from tests.unit.world import TUNING

RAM_MB = 256
BURST_MB = 192
DEVICE = "<memory><target/></memory>"


def asked_mb(available_mb=None, swap_free_mb=None, silent_s=0, known_mb=BURST_MB, offered_s=4):
    """Without `swap_free_mb` it has no daemon. `known_mb` is what QEMU has told of."""
    now = time.monotonic()
    run = Run(1, Sampler(now - silent_s), RAM_MB)
    calls = {"call_libvirt": mock.AsyncMock(), "call_pool": mock.AsyncMock()}
    guest = mock.Mock(run=run, busy=False, stale=False, **calls)
    guest.account = mock.Mock(entry=Entry("g", burst_mb=BURST_MB), hotplug_mb=BURST_MB)
    host = mock.Mock(settings=mock.Mock(tuning=TUNING))
    burst = GuestBurst(host, guest)
    run.hotplug_target_mb, burst.applied_mb, burst.applied_at = 0, BURST_MB, now - offered_s
    if available_mb is not None:
        for update in (1, 2):
            stats = {"last_update": update, "unused": available_mb << 10}
            run.sampler.take(now, RAM_MB + BURST_MB, RAM_MB + BURST_MB, stats)
    if swap_free_mb is not None:
        sizes = {"available_mb": available_mb, "swap_free_mb": swap_free_mb}
        said = Pressure(PressureFlag.HAS_TERMS, burst_mb=BURST_MB, **sizes)
        GuestDemand(host, guest).on_message(said, now)
    device = burst_xml.Device(256, BURST_MB, known_mb, DEVICE)
    asyncio.run(burst.drive(run, RAM_MB, device))
    if burst.applied_mb != BURST_MB:
        request = device.requesting(burst.applied_mb)
        guest.call_libvirt.assert_awaited_once_with(guest.handle.update_device, request)
    return burst.applied_mb


@pytest.mark.parametrize(
    ("available_mb", "swap_free_mb", "kept_mb"),
    [(300, 0, 0), (60, 0, 160), (61, 0, 160), (60, None, 160), (60, 100, 60), (10, 400, 0)],
)
def test_it_keeps_what_it_has_nowhere_to_put(available_mb, swap_free_mb, kept_mb):
    assert asked_mb(available_mb, swap_free_mb) == kept_mb


def test_claiming_to_be_full_wins_no_more_than_it_has():
    assert asked_mb(0, 0) == BURST_MB
    assert asked_mb(0, 0, known_mb=128) == 128


def test_what_it_was_just_offered_may_be_plugged_already():
    assert asked_mb(60, 0, known_mb=128, offered_s=0) == 160


@pytest.mark.parametrize("silent_s", [0, 600])
def test_one_that_gives_no_figures_is_asked_for_nothing(silent_s):
    assert asked_mb(silent_s=silent_s) == BURST_MB
