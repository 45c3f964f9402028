# SPDX-License-Identifier: Apache-2.0
"""The tests of guest/test_images.py, with a KVM guest on memlegofs."""

import pytest

from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.up import up
from tests.emulated_host import SCRATCH
from tests.guest import images
from tests.guest.test_images import *  # noqa: F403
from tests.guest.test_images import BUDGET_MB, GUEST, POOL_MB
from tests.host.hardened import SlowRig


@pytest.fixture(scope="module")
def host():
    rig = SlowRig(SCRATCH / "box")
    try:
        with images.able_to_snapshot_and_migrate():
            up(rig, Plan.checked(BUDGET_MB, POOL_MB, [GUEST]), "kvm")
        assert rig.guest("g")["window"]["back_end"] == "memlegofs"
        yield rig
        rig.check_logs("g")
    finally:
        rig.down()
