# SPDX-License-Identifier: Apache-2.0
"""A host that is too full to be paused or drained without a cost. The tests run in order."""

import json

import pytest

from memlego_plugin.sandbox.load import Load
from tests.guest.rig import running

pytestmark = pytest.mark.long

SMALL_MB, LARGE_MB, FLOOR_MB, DATA_MB = 192, 320, 160, 48
# The floors, room for a large guest to boot, and the rest of the small one's RAM.
BUDGET_MB = 3 * (FLOOR_MB + 64) + (LARGE_MB - FLOOR_MB) + (SMALL_MB - FLOOR_MB)
SIZES = {"small": SMALL_MB, "a": LARGE_MB, "b": LARGE_MB}


@pytest.fixture(scope="module")
def rig():
    guests = (f"{name}:ram_mb={mb},min_mb={FLOOR_MB}" for name, mb in SIZES.items())
    with running("drain", BUDGET_MB, 0, *guests) as rig:
        yield rig
        rig.check_logs("small", "a")


def stages(rig):
    result = rig.cli("drain", "--json", check=False)
    return result.returncode, {g["name"]: g["stage"] for g in json.loads(result.stdout)["guests"]}


def test_a_guest_starts_during_a_pause_and_takes_nothing_from_the_others(rig):
    rig.virsh("destroy", "b")
    rig.until_guest("a", lambda guest: guest["current_mb"] == LARGE_MB)
    rig.cli("pause")
    rig.virsh("start", "b")
    assert rig.guest("a")["current_mb"] == LARGE_MB
    rig.cli("resume")
    rig.mend()
    rig.until(lambda: rig.status()["host"]["used_mb"] <= BUDGET_MB)


def test_a_drain_frees_the_smallest_and_goes_on_by_itself_when_a_guest_is_deleted(rig):
    with Load(rig, "a") as load:
        load.do(f"resize {DATA_MB}")
        assert stages(rig) == (3, {"small": "plain", "a": "no-room", "b": "no-room"})
        small = rig.guest("small")
        assert (small["current_mb"], small["min_mb"]) == (SMALL_MB, None)
        assert rig.guest("a")["min_mb"] == FLOOR_MB

        rig.virsh("destroy", "b")
        rig.virsh("undefine", "b")
        rig.until_guest("a", lambda now: (now["current_mb"], now["min_mb"]) == (LARGE_MB, None))
        assert stages(rig) == (0, {"small": "plain", "a": "plain"})
        assert load.do("verify").count == DATA_MB * 256
