# SPDX-License-Identifier: Apache-2.0
"""An instance that keeps checksummed data in the pool."""

from tests.openstack.rig import DAEMON

# More than its RAM. Each nudge starts or ends a spell of hard swapping, with every byte checked.
KEEPER = f"""{DAEMON}
until grep -q memlego /proc/swaps; do sleep 0.2; done
load resize 170
while say calm; do
    wait_for_nudge
    until load touch 1; load verify; say verified; nudged; do :; done
done
"""


def keeper(rig, flavor, **options):
    server = rig.boot(flavor, KEEPER, **options)
    server.hear("calm")
    # What beat its credit to the disk reaches the pool when it is next swapped.
    check_data(server)
    return server


def check_data(server, swapping_already=False):
    if swapping_already:
        # The round that is under way may have begun before whatever was done to it.
        server.catch_up()
        server.hear("verified")
    else:
        server.nudge()
    server.hear("verified")
    server.until_guest(lambda g: g["swap"] and g["swap"]["stored_mb"] >= 20, "data in the pool")
    server.nudge()
    server.hear("calm")


def swap_hard(server):
    server.nudge()
    server.hear("verified")
