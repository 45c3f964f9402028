# SPDX-License-Identifier: Apache-2.0
"""Carrying out a plan, on a stand-in for nova that ends each migration after a few looks."""

import os
import signal
from itertools import count

import pytest

from memlego_plugin.cloud import migrations, moving
from memlego_plugin.cloud.migrations import History, Migration
from memlego_plugin.cloud.rebalancing import Situation
from memlego_plugin.policy.rebalance import Move
from tests.unit.test_rebalance import guest


class Nova:
    def __init__(self):
        self.records, self.most_at_once, self.refused = {}, 0, set()
        self._looks, self._ids = {}, count()

    def start(self, _, server, host, source=None):
        self.records[server] = Migration(next(self._ids), server, "running", source, host, 0)
        self._looks[server] = 0
        self.most_at_once = max(self.most_at_once, len(self._history().under_way))

    def since(self, *_):
        for server, record in self.records.items():
            self._looks[server] += 1
            if self._looks[server] > 3:
                status = "error" if server in self.refused else "completed"
                self.records[server] = Migration(**vars(record) | {"status": status})
        return self._history()

    def is_busy(self, _, server):
        return not self.records[server].is_over

    def host_of(self, _, server):
        return None if server in self.refused else self.records[server].destination

    def why_failed(self, *_):
        return "no valid host"

    def _history(self):
        return History(tuple(self.records.values()))


@pytest.fixture
def nova(monkeypatch):
    nova = Nova()
    for name in ("start", "since", "is_busy", "host_of", "why_failed"):
        monkeypatch.setattr(migrations, name, getattr(nova, name))
    monkeypatch.setattr(moving, "_POLL_S", 0)
    return nova


def carry_out(*groups):
    moves = [Move(tuple(guest(n, 1) for n in names), f"of {names}", "to", "") for names in groups]
    outcomes = moving.carry_out(None, Situation([], {}, {}, History(()), 0), moves, 2)
    return {outcome.server: str(outcome.result) for outcome in outcomes}


def test_no_more_move_at_once_than_allowed_and_a_refusal_holds_up_no_other(nova):
    nova.refused = {"b"}
    nova.start(None, "someone else's", "elsewhere")
    assert carry_out(*"abcd") == {"a": "moved", "b": "failed", "c": "moved", "d": "moved"}
    assert nova.most_at_once == 2


def test_a_host_that_another_run_has_begun_on_is_left_alone(nova):
    nova.start(None, "x", "elsewhere", source="of a")
    assert carry_out("a", "b") == {"a": "skipped", "b": "moved"}


def test_an_interrupt_does_not_split_a_group(nova, monkeypatch):
    def start(*args):
        os.kill(os.getpid(), signal.SIGINT)
        nova.start(*args)

    monkeypatch.setattr(migrations, "start", start)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            carry_out("abc", "d")
    finally:
        signal.signal(signal.SIGINT, before)
    assert [*nova.records] == ["a", "b", "c"]
