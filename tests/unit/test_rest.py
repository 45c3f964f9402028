# SPDX-License-Identifier: Apache-2.0
"""The agent sleeps on a host whose guests all keep their RAM, and wakes for any news."""

import asyncio
from dataclasses import replace

import pytest

from memlego_plugin.bricks.cold.growth import GrowthWatch
from memlego_plugin.core import rest
from memlego_plugin.core.loops import balancer, polling
from memlego_plugin.core.state import Paging
from tests.unit.host import define, host_in, start

# Never reached unless a test fails.
GIVE_UP_S = 30
NEVER_S = 3600


def with_swap_brick(host, guest):
    guest.domain = replace(guest.domain, spec=replace(guest.domain.spec, swap_mb=64))


@pytest.mark.parametrize(
    "change",
    [
        lambda host, guest: setattr(host, "paging", None),
        lambda host, guest: setattr(host, "starved", (guest.uuid,)),
        lambda host, guest: setattr(guest.run, "fair_mb", 300),
        lambda host, guest: setattr(guest.run, "is_squeezed", True),
        lambda host, guest: guest.run.aim(300),
        lambda host, guest: setattr(define(host, "new", 500, 100), "starting_mb", 100),
        with_swap_brick,
    ],
    ids=[
        "no swap",
        "starved",
        "contended",
        "squeezed",
        "ballooned",
        "a start",
        "a user of the pool",
    ],
)
def test_a_host_rests_only_while_it_has_nothing_to_divide(tmp_path, change):
    host = host_in(tmp_path, budget_mb=1000, require_swap=False)
    host.paging, guest = Paging(60, 4000), start(define(host, "g", 500, 100), 500)
    host.pool_mb = 128
    assert balancer._may_rest(host)
    change(host, guest)
    assert not balancer._may_rest(host)


def test_routine_checks_sleep_through_a_rest_until_there_is_news(tmp_path, monkeypatch):
    async def play():
        host = host_in(tmp_path, budget_mb=1000, require_swap=False)
        host.paging = Paging(60, 4000)
        deciding = asyncio.create_task(balancer.run(host))
        await asyncio.sleep(0)
        check = asyncio.create_task(host.rest.sleep(0))
        assert not (await asyncio.wait([check], timeout=0.2))[0]
        host.note_change()
        await asyncio.wait_for(check, GIVE_UP_S)
        assert host.rest.is_on
        deciding.cancel()

    monkeypatch.setattr(rest, "until_next_s", lambda: NEVER_S)
    asyncio.run(play())


@pytest.mark.parametrize("now_mb", [120, 180])
def test_a_survey_is_due_once_the_guests_have_grown_or_shrunk(tmp_path, now_mb):
    def charge(size_mb):
        with (tmp_path / "memory.current").open("r+") as file:
            file.write(f"{size_mb << 20}\n")

    async def play():
        changed, loop = asyncio.Event(), asyncio.get_running_loop()
        watch = GrowthWatch(lambda: bool(loop.call_soon_threadsafe(changed.set)))
        watch.follow([tmp_path])
        running = asyncio.create_task(watch.run())
        waiting = asyncio.create_task(watch.wait(change_mb=20, most_s=NEVER_S))
        for size_mb in (160, 140, now_mb):
            await asyncio.wait_for(changed.wait(), GIVE_UP_S)
            changed.clear()
            assert not waiting.done()
            charge(size_mb)
        await asyncio.wait_for(changed.wait(), GIVE_UP_S)
        await asyncio.wait_for(waiting, GIVE_UP_S)
        running.cancel()

    (tmp_path / "memory.current").touch()
    charge(150)
    asyncio.run(play())


@pytest.mark.parametrize(("in_job", "interval_s"), [(False, 5), (True, 0.4)])
def test_a_guest_with_no_balloon_driver_is_seldom_polled(tmp_path, in_job, interval_s):
    host = host_in(tmp_path, budget_mb=1000, require_swap=False)
    host.paging, guest = Paging(60, 4000), start(define(host, "g", 500, 100), 500)
    guest.stale, guest.run.in_job = False, in_job
    guest.run.sampler.started_at -= NEVER_S
    assert polling.interval_s(host, guest, guest.run.seen_at) == interval_s
