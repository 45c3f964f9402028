# SPDX-License-Identifier: Apache-2.0
"""Starts on a host of made-up guests. tests/guest/test_starts.py has real ones."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from memlego_plugin.api import server
from memlego_plugin.api.client import Client
from memlego_plugin.core import accounting, commitments
from memlego_plugin.core.operations import start_queue
from memlego_plugin.errors import NoRoomError
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.policy.admission import Commitment
from tests.unit.host import define, host_in, start

RAM_MB, FLOOR_MB = 512, 128


def tight_host(tmp_path, count, **settings):
    """With room for one guest at a time to boot."""
    budget_mb = count * FLOOR_MB + RAM_MB - FLOOR_MB
    host = host_in(tmp_path, budget_mb=budget_mb, overhead_mb=0, **settings)
    return host, [define(host, f"g{index}", RAM_MB, FLOOR_MB) for index in range(count)]


def test_thirty_starts_outlast_both_timeouts_and_none_goes_over_the_budget(tmp_path):
    host, guests = tight_host(tmp_path, 30, make_room_timeout_s=2)
    queue, path, free_mb = start_queue.StartQueue(host), tmp_path / "socket", []

    async def prepare(request):
        guest = host.guests[request.text("name")]
        with request.taking_long():
            # nova's driver asks, and then libvirt's hook.
            for _ in range(2):
                await queue.make_for_start(guest, RAM_MB)
        free_mb.append(accounting.free_mb(host))
        start(guest, RAM_MB)
        asyncio.get_running_loop().call_later(0.12, start, guest, FLOOR_MB)

    async def start_all():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(len(guests)))
        with server.listen(path, None) as listener:
            serving = asyncio.create_task(server.serve(listener, {"start": prepare}))
            call = Client(path, timeout_s=3).call
            await asyncio.gather(*(asyncio.to_thread(call, "start", name=g.name) for g in guests))
            serving.cancel()

    asyncio.run(start_all())
    assert (len(free_mb), min(free_mb)) == (30, 0)


def test_an_arrival_is_refused_where_a_start_goes_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(start_queue, "_PATIENCE_S", 0.1)
    host, (paused, guest) = tight_host(tmp_path, 2)
    start(paused, RAM_MB).state = State.PAUSED
    why = "384 MiB are missing; 'g0' has 384 MiB above its floor, and is paused"
    with pytest.raises(NoRoomError, match=why):
        asyncio.run(start_queue.StartQueue(host).make_for_arrival(guest, RAM_MB))
    assert accounting.charge_mb(host, guest) == 0

    asyncio.run(start_queue.StartQueue(host).make_for_start(guest, RAM_MB))
    assert accounting.charge_mb(host, guest) == RAM_MB
    assert host.events.take()[-1][1].text == f"starts over the budget: {why}"


def test_a_guest_that_is_expected_back_keeps_what_it_had(tmp_path):
    host, (guest,) = tight_host(tmp_path, 1)
    start(guest, 460).holds.append(Commitment(RAM_MB, FLOOR_MB))
    host.end_run(guest)
    assert accounting.charge_mb(host, guest) == 460
    guest.holds.clear()
    assert accounting.charge_mb(host, guest) == 0


def test_a_guest_on_huge_pages_is_charged_only_its_overhead(tmp_path):
    host = host_in(tmp_path, budget_mb=1000, overhead_mb=50)
    guest = host.add_guest("huge", mock.Mock())
    guest.domain = Domain("huge", "huge", 4096, 4096, None, None, 0, None, None, hugetlb_mb=4096)
    start(guest, 4096)
    assert accounting.used_mb(host) == 50
    assert commitments.by_guest(host) == {"huge": Commitment(0, None)}
