# SPDX-License-Identifier: Apache-2.0
"""The polls of settled guests on a crowded host."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from unittest import mock

import pytest

from memlego_plugin.core import state
from memlego_plugin.core.loops import polling, sweeper
from memlego_plugin.errors import NotFoundError
from memlego_plugin.host.libvirt import hypervisor
from memlego_plugin.host.libvirt.connections import Connections
from memlego_plugin.host.libvirt.hypervisor import DomainHandle, Figures, figures_of, find_uuid
from tests.unit.host import define, host_in, start
from tests.unit.stateful.hypervisor import FakeHandle
from tests.unit.stateful.test_state_machines import STEPS, scenario_of

URI = "test:///default"
SIZE_MB = 1024
# Never reached unless a test fails.
_GIVE_UP_S = 30


@pytest.fixture
def crowded(monkeypatch):
    """Any host counts as full. Gives the handles that the sweeper has read."""
    read = []

    def one_by_one(handles, _connections):
        for handle in handles:
            read.append(handle)
            yield handle.figures(with_job=False)

    monkeypatch.setattr(state.HostState, "poll_factor", 5.0)
    monkeypatch.setattr(sweeper, "figures_of", one_by_one)
    return read


async def settled_guest(scenario):
    instance = scenario.instances[3]
    await scenario.spawn(instance)
    instance.qemu.os.has_daemon = False
    await asyncio.sleep(30)
    return instance.qemu, scenario.host.state.guests[instance.uuid]


@pytest.mark.parametrize("seed", range(4))
def test_the_promises_hold_with_the_sweeper(seed, crowded):
    with scenario_of(seed) as (scenario, run):
        run(scenario.run(STEPS))


def test_a_host_with_few_guests_is_not_swept(monkeypatch):
    monkeypatch.setattr(sweeper, "figures_of", swept := mock.Mock())

    async def idle(scenario):
        async with scenario.running():
            await settled_guest(scenario)

    with scenario_of(0) as (scenario, run):
        run(idle(scenario))
    swept.assert_not_called()


def test_a_swept_guest_is_followed_and_its_watcher_only_wakes_for_news(crowded, monkeypatch):
    async def follow(scenario):
        async with scenario.running():
            qemu, guest = await settled_guest(scenario)
            with mock.patch.object(FakeHandle, "presence", side_effect=AssertionError):
                qemu.os.use_mb += 20
                await asyncio.sleep(3)
                assert guest.run.sampler.fresh(time.monotonic()).free_mb == qemu.free_mb
                assert guest.handle in crowded

                monkeypatch.setattr(sweeper.procfs, "resident_mb", lambda *_: 555)
                await asyncio.sleep(15)
                assert guest.run.resident_mb == 555

            size_mb = qemu.current_mb
            qemu.current_mb = qemu.target_mb = size_mb - 64
            await asyncio.sleep(3)
            assert qemu.current_mb == size_mb

    with scenario_of(0) as (scenario, run):
        run(follow(scenario))


def test_a_busy_loops_delays_do_not_add_up(crowded):
    async def lag(scenario):
        async with scenario.running():
            _, guest = await settled_guest(scenario)
            crowded.clear()
            for _ in range(200):
                asyncio.get_running_loop().now += 0.25
                await asyncio.sleep(0)
            assert crowded.count(guest.handle) >= 15

    with scenario_of(0) as (scenario, run):
        run(lag(scenario))


@pytest.mark.parametrize("hangs", [True, False])
def test_a_qemu_that_hangs_or_fails_leaves_the_others_polled(hangs, crowded, tmp_path, monkeypatch):
    monkeypatch.setattr(polling, "is_swept", lambda *_: True)
    host, released = host_in(tmp_path), threading.Event()
    bad, *others = guests = [
        start(define(host, f"g{index}", 2 * SIZE_MB, SIZE_MB), SIZE_MB)
        for index in range(4 * sweeper.BATCHES)
    ]
    for guest in others:
        guest.handle.figures.return_value = Figures(SIZE_MB + 1, {}, False)

    def trouble(with_job):
        if not hangs:
            raise NotFoundError("no such domain")
        released.wait(_GIVE_UP_S)
        return Figures(SIZE_MB + 1, {}, False)

    bad.handle.figures = trouble

    async def watch(polls, guest):
        with polls(guest, guest.run, guest.domain):
            await guest.wake.wait()

    async def sweep():
        sweeping = sweeper.Sweeper(host, mock.Mock())
        tasks = [asyncio.create_task(watch(sweeping.polls, guest)) for guest in guests]
        tasks.append(asyncio.create_task(sweeping.run()))
        async with asyncio.timeout(_GIVE_UP_S):
            await bad.wake.wait()
            while not all(g.wake.is_set() or g.run.current_mb > SIZE_MB for g in others):  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    try:
        asyncio.run(sweep())
    finally:
        released.set()
    assert bad.run.current_mb == SIZE_MB
    assert any(guest.run.current_mb > SIZE_MB for guest in others)
    assert crowded.count(bad.handle) == 1


def test_a_batch_is_read_until_its_first_error():
    connections = Connections(URI)
    with closing(DomainHandle(URI, find_uuid(URI, "test"), connections)) as there:
        read = figures_of([there, DomainHandle(URI, "0" * 32), there], connections)
        assert next(read) == there.figures(with_job=False)
        with pytest.raises(NotFoundError):
            next(read)


def test_a_domain_has_one_call_at_a_time(monkeypatch):
    """So a hung QEMU takes one of libvirtd's workers, though two threads wait for it."""
    connections, entered, released = Connections(URI), threading.Event(), threading.Event()

    def hang(*_, **__):
        entered.set()
        released.wait(_GIVE_UP_S)

    monkeypatch.setattr(hypervisor, "_figures", hang)
    with ThreadPoolExecutor() as threads, ExitStack() as ending:
        handle = ending.enter_context(closing(DomainHandle(URI, find_uuid(URI, "test"))))
        ending.callback(released.set)
        threads.submit(list, figures_of([handle], connections))
        assert entered.wait(_GIVE_UP_S)
        second = threads.submit(handle.presence)
        with pytest.raises(TimeoutError):
            second.result(0.1)
        released.set()
        assert second.result(_GIVE_UP_S)
