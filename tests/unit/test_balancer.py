# SPDX-License-Identifier: Apache-2.0
"""A new agent finds two guests of 256 MiB in 448 MiB, and hears from the busy one first."""

import asyncio
import time
from dataclasses import replace
from unittest import mock

import pytest

from memlego_plugin import conf
from memlego_plugin.host.domain_xml import Domain
from memlego_plugin.host.hypervisor import State
from memlego_plugin.pool.ledger import Entry, Ledger
from memlego_plugin.pool.pool import Pool
from memlego_plugin.service import balancer
from memlego_plugin.service.books import Books
from memlego_plugin.service.guest import Guest, Run
from memlego_plugin.service.sampler import Sampler
from memlego_plugin.spec import Spec

RAM_MB = 256
ROOM_MB = 448


@pytest.fixture
def books(tmp_path):
    settings = replace(conf.load([]), state_dir=tmp_path, pool_mb=0)
    settings = replace(settings, budget_mb=ROOM_MB + 2 * settings.overhead_mb)
    pool = Pool(0, tmp_path / "pool", Ledger(tmp_path / "ledger"), tmp_path.joinpath)
    books = Books(settings, pool, mock.Mock())
    for name in ("busy", "idle"):
        domain = Domain(name, name, RAM_MB, RAM_MB, Spec(min_mb=128), None, 0, None, None)
        account = pool.open(Entry(uuid=name, name=name, admitted=domain.terms))
        run = Run(1, Sampler(time.monotonic()), RAM_MB, seen_at=time.monotonic() + 60)
        run.aim(RAM_MB)
        books.guests[name] = Guest(name, mock.Mock(), account, domain, State.RUNNING, run)
    books.complete.set()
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
