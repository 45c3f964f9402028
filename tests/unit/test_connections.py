# SPDX-License-Identifier: Apache-2.0
"""The lending of connections, on libvirt's own test driver."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import libvirt
import pytest

from memlego_plugin.errors import NotFoundError
from memlego_plugin.host.libvirt import connections as lending
from memlego_plugin.host.libvirt.connections import CALLS_AT_ONCE, Connections
from memlego_plugin.host.libvirt.hypervisor import DomainHandle, State, find_uuid

URI = "test:///default"


@pytest.fixture
def uuid():
    return find_uuid(URI, "test")


@pytest.fixture
def connections():
    connections = Connections(URI)
    yield connections
    connections.close_idle()


def borrowed(connections, uuid):
    with connections.domain(uuid, afresh=False) as domain:
        return domain.connect()


def test_a_crowd_of_callers_shares_a_few(connections, uuid, monkeypatch):
    monkeypatch.setattr(lending, "PATIENCE_S", 60)
    all_in = threading.Barrier(CALLS_AT_ONCE, timeout=30)

    def call(_):
        with connections.domain(uuid, afresh=True) as domain:
            all_in.wait()
            return domain.connect()

    with ThreadPoolExecutor(8 * CALLS_AT_ONCE) as threads:
        assert len(set(threads.map(call, range(8 * CALLS_AT_ONCE)))) == CALLS_AT_ONCE


def test_calls_that_hang_keep_no_other_waiting_and_their_surplus_is_closed(
    connections, uuid, monkeypatch
):
    count = 3 * CALLS_AT_ONCE
    with ExitStack() as hung:
        held = {hung.enter_context(connections.domain(uuid, False)).connect() for _ in range(count)}
        assert len(held) == count
        assert DomainHandle(URI, uuid, connections).presence().state is State.RUNNING

    monkeypatch.setattr(lending, "IDLE_S", 0)
    (last,) = {borrowed(connections, uuid) for _ in range(count)}
    for connection in held - {last}:
        with pytest.raises(libvirt.libvirtError, match="invalid connection"):
            connection.getURI()


def test_a_dead_connection_is_replaced(connections, uuid):
    first = borrowed(connections, uuid)
    first.isAlive = lambda: 0
    assert borrowed(connections, uuid) is not first


def test_a_connection_outlasts_a_domains_error_but_not_its_own(connections, uuid):
    first = borrowed(connections, uuid)
    with pytest.raises(NotFoundError):
        DomainHandle(URI, "0" * 32, connections).presence()
    assert borrowed(connections, uuid) is first
    with pytest.raises(libvirt.libvirtError), connections.domain(uuid, afresh=False):
        libvirt.open("test+unix:///default?socket=/nonexistent")
    assert borrowed(connections, uuid) is not first
