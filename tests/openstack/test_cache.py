# SPDX-License-Identifier: Apache-2.0
"""An image property caches an ephemeral disk, through a suspend and a live migration."""

import pytest

from memlego_plugin import tools
from tests import storage
from tests.openstack.rig import DAEMON
from tests.openstack.test_operations import finish_migration, start_migration

# fio runs in spells until the nudge.
SCRIPT = f"""{DAEMON}
mount -t tmpfs over-the-config-drive /mnt
mkdir -p {storage.PROGRAMS} /mnt/data
mount -t ext4 -o ro /dev/vda1 {storage.PROGRAMS}
for place in dev proc sys; do mount --rbind /$place {storage.PROGRAMS}/$place; done
mount -t ext4 -o discard /dev/vdb /mnt/data
mount --bind /mnt/data {storage.PROGRAMS}/mnt/data
cat >/run/spell <<'SPELL'\n{storage.verifying(5)}\nSPELL
until nudged; do
    if sh -e /run/spell 2>/run/why; then say verified; else say FAILED $(cat /run/why /run/fio); fi
done
umount {storage.PROGRAMS}/mnt/data /mnt/data && sync && say unmounted
"""


@pytest.mark.long
@pytest.mark.timeout(1500)
def test_fio_finds_no_wrong_byte_and_the_disk_is_clean(cloud, rig, tmp_path):
    def goes_on():
        hits = server.guest()["cache"] and server.guest()["cache"]["hits"]
        server.catch_up()
        for _ in range(2):
            server.hear("verified", timeout_s=300)
        server.until_guest(lambda g: g["cache"] and g["cache"]["hits"] > (hits or 0), "hits")

    flavor = rig.flavor(320, ephemeral_gb=1, min_mb=320, cache_mb=16)
    server = rig.boot(flavor, SCRIPT, image=rig.image("fio", memlego_cache_disks="Ephemeral"))
    server.until_bricks("balloon", "demand", "cache")
    server.hear("verified", timeout_s=300)
    goes_on()

    server.do("suspend", "SUSPENDED")
    server.until_guest(lambda guest: guest["state"] == "saved", "its image")
    assert (server.guest()["cache_mb"], server.guest()["swap_mb"]) == (0, 0)
    server.do("resume")
    goes_on()

    home = server.host
    start_migration(server)
    finish_migration(server)
    assert server.host != home
    goes_on()

    server.nudge()
    server.hear("unmounted", timeout_s=300)
    compute = next(each for each in cloud.computes if each.name == server.host)
    disk = f"/var/lib/nova/instances/{server.id}/disk.eph0"
    compute.run("qemu-img", "convert", "--force-share", disk, f"{disk}.raw")
    tools.run("e2fsck", "-fn", compute.path(f"{disk}.raw"))
