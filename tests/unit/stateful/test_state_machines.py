# SPDX-License-Identifier: Apache-2.0
"""Starts, reservations, the watcher, the drain and the grants keep the promises, in any order.

A failure prints the steps that led to it, and its seed repeats them exactly.
"""

import asyncio
import logging
import random
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.unit.stateful.clock import VirtualLoop
from tests.unit.stateful.host import Host
from tests.unit.stateful.scenario import BUDGETS_MB, POOL_MB, Scenario

STEPS = 60
QUICK_SEEDS, ALL_SEEDS = 24, 600


@contextmanager
def scenario_of(seed):
    """Yields it, and a function that runs a coroutine on its clock."""
    with (
        tempfile.TemporaryDirectory() as directory,
        pytest.MonkeyPatch.context() as monkeypatch,
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
    ):
        dice = random.Random(seed)
        host = Host(dice, Path(directory), dice.choice(BUDGETS_MB), POOL_MB)
        host.patch(monkeypatch, runner.get_loop().time)
        scenario = Scenario(host)
        monkeypatch.setattr(logging.root, "handlers", [host])
        try:
            yield scenario, runner.run
        finally:
            runner.run(host.power_off())
            print(*scenario.history, sep="\n")


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=[pytest.mark.long] * (seed >= QUICK_SEEDS))
        for seed in range(ALL_SEEDS)
    ],
)
def test_the_promises_hold(seed):
    with scenario_of(seed) as (scenario, run):
        run(scenario.run(STEPS))


def test_a_guest_that_moves_before_it_has_reported_takes_its_images_chunks_along():
    async def restore_and_move(scenario, instance):
        async with scenario.running():
            await scenario.spawn(instance)
            instance.qemu.os.want = 5
            await asyncio.sleep(10)
            instance.qemu.os.has_daemon = False
            await scenario.save_to_file_and_restore(instance)
            await asyncio.sleep(1)
            await scenario.host.ask("hand_over", uuid=instance.uuid, host="other")

    with scenario_of(0) as (scenario, run):
        instance = scenario.instances[0]
        run(restore_and_move(scenario, instance))
        assert scenario.host.handed_over[instance.uuid] == instance.qemu.os.held == 0b11111


def test_a_late_report_is_not_held_against_a_guest_whose_window_has_gone():
    async def unset(scenario, instance):
        async with scenario.running():
            await scenario.spawn(instance)
            instance.qemu.os.want = 5
            await asyncio.sleep(10)
            qemu, late = instance.qemu, instance.qemu.os.report(instance.qemu)
            qemu.os.has_daemon = False
            qemu.unplug_window()
            await scenario.unset_spec(instance)
            qemu.port.transport.write(late)
            await asyncio.sleep(1)
            return scenario.host.state.guests[instance.uuid].link.fault

    with scenario_of(0) as (scenario, run):
        assert run(unset(scenario, scenario.instances[0])) is None
