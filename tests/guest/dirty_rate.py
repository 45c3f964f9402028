# SPDX-License-Identifier: Apache-2.0
"""What must hold of dirty rates, however QEMU measures them."""

import json

from memlego_plugin.sandbox.load import Load

_NOISE = "while [ ! -e /run/enough ]; do dd if=/dev/urandom of=/run/noise bs=1M count=24; done"


def measure(rig):
    status = json.loads(rig.cli("status", "--dirty-rate", "--json").stdout)
    return {guest["name"]: guest["dirty_rate"] for guest in status["guests"]}


def check(rig, busy, idle):
    def differ():
        rates = measure(rig)
        assert [rate["missing_because"] for rate in rates.values()] == [None, None]
        return rates[busy]["mb_per_second"] > 2 * rates[idle]["mb_per_second"] + 2

    def is_ranked():
        rows = rig.cli("status", "--dirty-rate").stdout.split("cheapest to migrate first")[1]
        return rows.index(idle) < rows.index(busy)

    with Load(rig, busy, f"({_NOISE}; rm /run/noise /run/enough) >/dev/null 2>&1 &"):
        rig.until(differ)
        rig.until(is_ranked)
        rig.run(busy, "touch /run/enough")
