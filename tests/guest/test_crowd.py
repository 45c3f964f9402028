# SPDX-License-Identifier: Apache-2.0
"""With many guests the agent looks less often. These are simulated."""

import random
import socket
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from memlego_plugin.bricks.demand.messages import Pressure
from memlego_plugin.host.channel import protocol
from tests import fuzz, wire
from tests.crowd import crowd as crowds

COUNT, SIZE_MB = 160, 2560


@pytest.fixture(scope="module")
def crowd():
    with (
        tempfile.TemporaryDirectory(prefix="memlego-crowd-", dir="/var/tmp") as directory,
        crowds.running(Path(directory), COUNT, SIZE_MB) as crowd,
    ):
        yield crowd


def sizes(crowd):
    return {guest["name"]: guest["current_mb"] for guest in crowd.status()["guests"]}


def test_a_spike_is_served_by_a_few_donors(crowd):
    before = sizes(crowd)
    crowd.use_mb[7] = 3200
    crowd.until(lambda: sizes(crowd)["g7"] >= 4000)
    donors = [name for name, size_mb in sizes(crowd).items() if size_mb < before[name]]
    assert 8 <= len(donors) < COUNT / 3
    assert crowd.status()["host"]["used_mb"] <= crowd.budget_mb


def test_wild_figures_on_every_channel_break_nothing(crowd):
    crowd.kill(crowd.paths.root / "daemons.pid")
    dice, channels = random.Random(0), []
    with ExitStack() as stack:
        for index in range(COUNT):
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            (path := crowd.paths.root / f"daemons/g{index}").unlink()
            listener.bind(str(path))
            listener.listen()
            channels.append(listener)
        channels = [stack.enter_context(listener.accept()[0]) for listener in channels]
        for _ in range(12):
            decisions = crowd.status()["host"]["decisions"]["count"]
            for channel in channels:
                flags = dice.getrandbits(5).to_bytes(4, "little")
                data = wire.report() + protocol.frame(Pressure.KIND, flags + fuzz.words(dice, 14))
                with suppress(ConnectionError):
                    channel.sendall(data + fuzz.stream(dice, dice.random() < 0.1))
            crowd.until(lambda n=decisions: crowd.status()["host"]["decisions"]["count"] > n + 1)
            assert min(sizes(crowd).values()) >= crowds.FLOOR_MB
            assert crowd.status()["host"]["used_mb"] <= crowd.budget_mb
        crowd.fetch("http://127.0.0.1:9753/metrics")
    assert "Traceback" not in (crowd.paths.logs / "agent.log").read_text()
