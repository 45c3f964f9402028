# SPDX-License-Identifier: Apache-2.0
"""A new agent finds two guests of 256 MiB in 448 MiB, and hears from the busy one first."""

import asyncio
import time

import pytest

from memlego_plugin.bricks.balloon import brick as balloon
from memlego_plugin.core.loops import balancer
from tests.unit.host import define, host_in, start

RAM_MB = 256
ROOM_MB = 448


@pytest.fixture
def host(tmp_path):
    host = host_in(tmp_path, budget_mb=ROOM_MB + 2 * 64, overhead_mb=64)
    for name in ("busy", "idle"):
        start(define(host, name, RAM_MB, 128), RAM_MB)
    return host


def report(host, name, free_mb):
    for update in (1, 2):
        stats = {"last_update": update, "unused": free_mb << 10}
        host.guests[name].run.sampler.take(time.monotonic(), RAM_MB, RAM_MB, stats)


def targets_after(host, *reports):
    """Those that follow from each report."""

    async def follow():
        targets, task = [], asyncio.create_task(balancer.run(host))
        for name, free_mb in reports:
            report(host, name, free_mb)
            host.changed.set()
            before = host.health.decisions
            while host.health.decisions == before:
                assert not task.done(), task.exception()
                await asyncio.sleep(0.01)
            targets.append({key: guest.run.target_mb for key, guest in host.guests.items()})
        return targets

    return asyncio.run(follow())


def test_the_first_to_report_does_not_pay_for_all(host, monkeypatch):
    monkeypatch.setattr(balloon, "_FIRST_REPORTS_S", 60)
    first, second = targets_after(host, ("busy", 10), ("idle", 200))
    assert first == {"busy": RAM_MB, "idle": RAM_MB}
    assert second["busy"] == RAM_MB
    assert second["idle"] <= ROOM_MB - RAM_MB


def test_a_silent_guest_is_not_waited_for_without_end(host, monkeypatch):
    monkeypatch.setattr(balloon, "_FIRST_REPORTS_S", 0)
    (targets,) = targets_after(host, ("busy", 10))
    assert targets["idle"] == RAM_MB
    assert targets["busy"] <= ROOM_MB - RAM_MB
