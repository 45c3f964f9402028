# SPDX-License-Identifier: Apache-2.0
"""Two guests that both want all of the pool."""

import pytest

from memlego_plugin.sandbox.load import Load
from memlego_plugin.sandbox.meter import Meter
from tests.guest.rig import running

POOL_MB = 96
BUDGET_MB = 2 * (192 + 72) + POOL_MB
KEYS = f"ram_mb=192,min_mb=192,swap_mb={POOL_MB},swap_disk_mb=384"


@pytest.mark.long
def test_a_full_pool_is_split_by_shares_and_loses_no_byte():
    guests = f"light:{KEYS},kernel=6.1", f"heavy:{KEYS},shares=3000,kernel=6.12"
    with (
        running("contention", BUDGET_MB, POOL_MB, *guests) as rig,
        Load(rig, "light") as light,
        Load(rig, "heavy") as heavy,
        Meter(rig) as meter,
    ):
        light.do("resize 260")
        rig.swap_until("light", light, 48)
        heavy.do("resize 260")
        rig.swap_until("heavy", heavy, 40)
        for load in (light, heavy):
            load.begin("touch 5")
        rig.until(lambda: rig.guest("light")["swap_mb"] <= 24 < 48 <= rig.guest("heavy")["swap_mb"])
        assert rig.status()["host"]["pool_granted_mb"] <= POOL_MB
        for load in (light, heavy):
            load.finish()
            assert load.do("verify").count == 260 * 256

        heavy.do("resize 0")
        rig.swap_until("light", light, 48)
        rig.check_logs("light", "heavy")
    assert meter.peak_mb <= BUDGET_MB
