# SPDX-License-Identifier: Apache-2.0
"""Carrying out a plan through nova. All state is nova's, so this may be stopped at any moment."""

import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from memlego_plugin.cloud import migrations
from memlego_plugin.cloud.migrations import Migration
from memlego_plugin.cloud.rebalancing import Situation
from memlego_plugin.enums import StrEnum
from memlego_plugin.policy.rebalance import Move

_POLL_S = 2.0
_LONGEST_MIGRATION_S = 3 * 3600
_STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class Result(StrEnum):
    STARTED = "started"
    MOVED = "moved"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Outcome:
    server: str
    move: Move
    result: Result
    detail: str | None = None


def carry_out(
    cloud: Any, situation: Situation, moves: Sequence[Move], most_at_once: int
) -> Iterator[Outcome]:
    """Others' migrations count towards `most_at_once`. A group that is larger goes alone."""
    queue, earlier = list(moves), {each.id for each in situation.history.migrations}
    running: dict[str, Move] = {}
    started: set[str] = set()
    while queue or running:
        history = migrations.since(cloud, situation.at - _LONGEST_MIGRATION_S)
        news = {each.server: each for each in history.migrations if each.id not in earlier}
        for server, move in list(running.items()):
            if ended := _ending(cloud, server, move, news.get(server)):
                del running[server]
                yield ended
        # Another run has been at work on these hosts, so the plan for them is out of date.
        foreign = [each for each in news.values() if each.server not in started]
        touched = {host for each in foreign for host in (each.source, each.destination)}
        for move in [each for each in queue if touched & {each.source, each.destination}]:
            queue.remove(move)
            detail = "someone else has begun a migration on one of its hosts"
            yield from (Outcome(guest.id, move, Result.SKIPPED, detail) for guest in move.guests)
        count = len({each.server for each in history.under_way} | running.keys())
        if queue and (not count or count + len(queue[0].guests) <= most_at_once):
            for outcome in _start(cloud, queue.pop(0)):
                if outcome.result is Result.STARTED:
                    running[outcome.server] = outcome.move
                    started.add(outcome.server)
                yield outcome
        elif queue or running:
            time.sleep(_POLL_S)


def _start(cloud: Any, move: Move) -> list[Outcome]:
    """nova queues a host's migrations, so a group is asked for whole, whatever signal comes."""
    outcomes, refusal = [], None
    with _signals_held():
        for guest in move.guests:
            refusal = refusal or migrations.start(cloud, guest.id, move.destination)
            result = Result.SKIPPED if refusal else Result.STARTED
            outcomes.append(Outcome(guest.id, move, result, refusal))
    return outcomes


def _ending(cloud: Any, server: str, move: Move, record: Migration | None) -> Outcome | None:
    """nova has marked the server as busy by the time that it answers the request."""
    if (record and not record.is_over) or migrations.is_busy(cloud, server):
        return None
    if migrations.host_of(cloud, server) == move.destination:
        return Outcome(server, move, Result.MOVED)
    return Outcome(server, move, Result.FAILED, migrations.why_failed(cloud, server))


@contextmanager
def _signals_held() -> Iterator[None]:
    """Not by a mask, as another thread would take the signal and this one run its handler."""
    caught: list[int] = []
    handlers = {each: signal.signal(each, lambda n, _: caught.append(n)) for each in _STOPS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])
