# SPDX-License-Identifier: Apache-2.0
"""Two cells with a broker each, so that their agents cannot reach each other."""

import json

import pytest

from memlego_plugin.spec.flavor import FLOOR_CLASS
from tests.openstack.rig import DAEMON
from tests.openstack.waiting import until

pytestmark = [pytest.mark.long, pytest.mark.cells]


def guests(compute):
    """Of every host that its agent can reach."""
    answer = json.loads(compute.run("memlego", "status", "--all-hosts", "--json").stdout)
    return {
        each["host"]["name"]: {guest["uuid"]: guest["bricks"] for guest in each["guests"]}
        for each in answer["hosts"]
    }


def test_an_instance_moves_to_the_other_cell_with_its_floor_and_its_bricks(cloud, rig):
    def check_only_on(here, there):
        wanted = {here.name: {server.id: ["balloon", "demand", "swap"]}}
        until(lambda: guests(here) == wanted, "its bricks", context=lambda: guests(here))
        until(lambda: guests(there) == {there.name: {}}, "tidiness", context=lambda: guests(there))
        floors = [rig.placement(each.name, "usages")[FLOOR_CLASS] for each in (here, there)]
        assert floors == [128, 0]

    first, second = cloud.computes
    server = rig.boot(rig.flavor(192, 128, min_mb=128, swap_mb=64), DAEMON, host=first.name)
    check_only_on(first, second)
    server.do("migrate", "VERIFY_RESIZE", as_admin=True, host=second.name)
    server.act("confirmResize")
    until(lambda: server.show().status == "ACTIVE", "the confirmation")
    check_only_on(second, first)
