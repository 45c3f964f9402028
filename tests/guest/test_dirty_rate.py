# SPDX-License-Identifier: Apache-2.0
"""memlego status --dirty-rate, by sampling. tests/host has it under KVM."""

import pytest

from tests.guest import dirty_rate
from tests.guest.rig import running


@pytest.mark.long
def test_a_busy_guest_is_dearer_to_migrate_than_an_idle_one():
    with running("dirty-rate", 700, 0, "busy:ram_mb=256,min_mb=256", "idle:ram_mb=256") as rig:
        dirty_rate.check(rig, "busy", "idle")
        rig.virsh("destroy", "idle")
        rig.until(lambda: dirty_rate.measure(rig)["idle"] is None)
        rig.check_logs("busy")
