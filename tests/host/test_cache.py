# SPDX-License-Identifier: Apache-2.0
"""On memlegofs a KVM guest's cache is taken unasked, in the middle of its reads."""

from memlego_plugin.sandbox.load import Load
from memlego_plugin.sandbox.plan import Plan
from memlego_plugin.sandbox.up import up
from tests.emulated_host import SCRATCH
from tests.host.hardened import SlowRig

GUEST = "g:ram_mb=192,min_mb=192,cache_mb=16,cache_disks=vda"


def test_a_guest_whose_daemon_is_frozen_loses_its_cache_and_no_byte():
    rig = SlowRig(SCRATCH / "box")
    try:
        up(rig, Plan.checked(512, 16, [GUEST]), "kvm")
        assert rig.guest("g")["window"]["back_end"] == "memlegofs"
        with Load(rig, "g") as load:
            load.do("file-resize 2")
            rig.until(lambda: load.do("file-direct 500") and rig.guest("g")["cache"]["hits"] > 500)
            rig.run("g", "pkill -STOP -x memlego-guestd")
            load.begin("file-direct 4000")
            rig.resize_pool(0)
            rig.until_guest("g", lambda guest: not guest["cache_mb"])
            load.finish()
            load.do("file-direct 500")
        guest = rig.guest("g")
        assert (rig.backed_mb("g"), guest["totals"]["cache_revoked_mb"]) == (0, 16)
        assert guest["window"]["stray_pages"]
        rig.run("g", "pkill -CONT -x memlego-guestd")
        rig.until_guest("g", lambda now: now["cache"] and now["cache"]["lost_blocks"])
        assert "is ignored" not in (rig.paths.logs / "agent.log").read_text()
        rig.check_logs("g")
    finally:
        rig.down()
