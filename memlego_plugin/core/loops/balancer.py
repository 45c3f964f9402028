# SPDX-License-Identifier: Apache-2.0
"""The decision loop: each brick decides, the pool is split, and the bricks act on that."""

import asyncio
import math
import time

from memlego_plugin.core import accounting, rest
from memlego_plugin.core.brick import Plan
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.state import HostState
from memlego_plugin.core.tasks import wait_for

_LEAST_GAP_S = 0.05
_MOST_GAP_S = 1.0
# More, for each step of the host's poll factor.
_MOVING_GAP_S = 0.1
_CALM_GAP_S = 1.0
# However urgent the news, a decision is followed by this many times its length for other work.
_REST_FACTOR = 3


async def run(host: HostState) -> None:
    await host.complete.wait()
    while True:
        host.changed.clear()
        host.urgent.clear()
        host.rest.end()
        began, cpu_s = time.monotonic(), time.thread_time()
        _decide(host, Plan(began))
        if _may_rest(host):
            host.rest.begin()
        host.health.decisions += 1
        host.health.decision_cpu_s += time.thread_time() - cpu_s
        await asyncio.sleep(min((time.monotonic() - began) * _REST_FACTOR, _MOST_GAP_S))
        calm_s = (host.poll_factor - 1) * (_MOVING_GAP_S if _is_moving(host) else _CALM_GAP_S)
        await wait_for(host.urgent, _LEAST_GAP_S + calm_s)
        await wait_for(host.changed, rest.until_next_s() if host.rest.is_on else _MOST_GAP_S)


def _decide(host: HostState, plan: Plan) -> None:
    accounting.fit_pool(host)
    for brick in host.bricks:
        brick.decide(plan)
    host.allocator.split()
    for brick in reversed(host.bricks):
        brick.follow(plan)


def _may_rest(host: HostState) -> bool:
    """Whether there is nothing to divide, until someone says otherwise."""
    if not host.paging or host.starved or accounting.pool_charge_mb(host):
        return False
    return not any(_needs_watching(host, guest) for guest in host.guests.values())


def _needs_watching(host: HostState, guest: Guest) -> bool:
    if guest.starting_mb or guest.account.entry.window_mb or (guest.run and guest.run.is_squeezed):
        return True
    return bool(guest.run and guest.spec and not host.lets_rest(guest))


def _is_moving(host: HostState) -> bool:
    """Whether some guest waits for memory that others are giving, or for room to start."""
    return any(
        guest.starting_mb
        or (guest.run and guest.run.current_mb > (guest.run.target_mb or math.inf))
        for guest in host.guests.values()
    )
