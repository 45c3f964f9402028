# SPDX-License-Identifier: Apache-2.0
"""MemLego's tempest plugin, under tempest itself."""

import pytest

from tests.openstack import tempest_runner


@pytest.mark.long
@pytest.mark.parametrize(("module", "count"), [("test_keys", 5), ("test_floors", 3)])
def test_its_tests_pass(cloud, rig, tmp_path, module, count):
    flavors = 2 * [rig.flavor(192)]
    results = tempest_runner.run(rig, tmp_path, flavors, f"^memlego_tempest_plugin.{module}", 1)
    assert [status for status, _ in results.values()] == count * ["success"], results
