# SPDX-License-Identifier: Apache-2.0
"""An instance's floor in Placement follows it."""

import testtools
from tempest.lib import decorators
from tempest.lib.common.utils import test_utils

from memlego_tempest_plugin import base
from memlego_tempest_plugin.base import CONF


class Floors(base.Test):
    def setUp(self):
        super().setUp()
        self.floor_mb = self.sizes["ram"] * 3 // 4
        self.server = self.boot(self.flavor(base.managed(self.floor_mb)))

    def check_floor(self, *sizes_mb):
        def is_so():
            return (*self.floors(self.server).values(),) == sizes_mb

        found = test_utils.call_until_true(is_so, CONF.compute.build_timeout, 1)
        self.assertTrue(found, self.floors(self.server))

    @decorators.idempotent_id("9923683f-2b05-411a-bab6-72a805cc32ed")
    @testtools.skipUnless(CONF.compute_feature_enabled.resize, "resize is off")
    def test_a_resize_changes_it_and_a_revert_brings_it_back(self):
        ram_mb = self.sizes["ram"]
        self.servers_client.resize_server(self.server, self.flavor(base.managed(ram_mb)))
        self.wait_for(self.server, "VERIFY_RESIZE")
        self.check_floor(ram_mb)
        self.servers_client.revert_resize_server(self.server)
        self.wait_for(self.server, "ACTIVE")
        self.check_floor(self.floor_mb)

    @decorators.idempotent_id("194c757c-2254-4c8e-82cf-d7fca70e58f6")
    @testtools.skipUnless(CONF.compute_feature_enabled.shelve, "shelve is off")
    def test_it_goes_with_a_shelve_and_returns(self):
        self.servers_client.shelve_server(self.server)
        self.wait_for(self.server, "SHELVED_OFFLOADED")
        self.check_floor()
        self.servers_client.unshelve_server(self.server)
        self.wait_for(self.server, "ACTIVE")
        self.check_floor(self.floor_mb)

    @decorators.idempotent_id("aefd888b-84fb-49d4-84c4-b955cf9d687e")
    @testtools.skipUnless(CONF.compute_feature_enabled.live_migration, "live migration is off")
    @testtools.skipUnless(CONF.compute.min_compute_nodes > 1, "there is one compute host")
    def test_a_live_migration_takes_it_along(self):
        before = self.floors(self.server)
        # Paused, as nova then uses no post-copy, which not every host's QEMU can.
        self.servers_client.pause_server(self.server)
        self.wait_for(self.server, "PAUSED")
        self.admin_servers_client.live_migrate_server(
            self.server, host=None, block_migration="auto"
        )
        self.wait_for(self.server, "PAUSED")
        self.check_floor(self.floor_mb)
        self.assertNotEqual(before, self.floors(self.server))
