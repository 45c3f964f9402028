# SPDX-License-Identifier: Apache-2.0
"""A new agent finds two guests of 256 MiB in 448 MiB, and hears from the busy one first."""

import asyncio
import time

import pytest

from memlego_plugin.service import balancer
from tests.unit.host import books_in, define, start

RAM_MB = 256
ROOM_MB = 448


@pytest.fixture
def books(tmp_path):
    books = books_in(tmp_path, budget_mb=ROOM_MB + 2 * 64, overhead_mb=64)
    for name in ("busy", "idle"):
        start(define(books, name, RAM_MB, 128), RAM_MB)
    return books


def report(books, name, free_mb):
    for update in (1, 2):
        stats = {"last_update": update, "unused": free_mb << 10}
        books.guests[name].run.sampler.take(time.monotonic(), RAM_MB, RAM_MB, stats)


def targets_after(books, *reports):
    """Those that follow from each report."""

    async def follow():
        targets, task = [], asyncio.create_task(balancer.Balancer(books).run())
        for name, free_mb in reports:
            report(books, name, free_mb)
            books.changed.set()
            before = books.health.decisions
            while books.health.decisions == before:
                assert not task.done(), task.exception()
                await asyncio.sleep(0.01)
            targets.append({key: guest.run.target_mb for key, guest in books.guests.items()})
        return targets

    return asyncio.run(follow())


def test_the_first_to_report_does_not_pay_for_all(books, monkeypatch):
    monkeypatch.setattr(balancer, "_ROLL_CALL_S", 60)
    first, second = targets_after(books, ("busy", 10), ("idle", 200))
    assert first == {"busy": RAM_MB, "idle": RAM_MB}
    assert second["busy"] == RAM_MB
    assert second["idle"] <= ROOM_MB - RAM_MB


def test_a_silent_guest_is_not_waited_for_without_end(books, monkeypatch):
    monkeypatch.setattr(balancer, "_ROLL_CALL_S", 0)
    (targets,) = targets_after(books, ("busy", 10))
    assert targets["idle"] == RAM_MB
    assert targets["busy"] <= ROOM_MB - RAM_MB
