# SPDX-License-Identifier: Apache-2.0
"""What operators put in flavors."""

from tempest.lib import decorators, exceptions

from memlego_tempest_plugin import base


class Validation(base.Test):
    min_microversion = "2.86"

    @decorators.idempotent_id("d6b28237-640d-4f2b-be9b-2e71da958863")
    def test_novas_api_refuses_a_bad_key_or_value(self):
        flavor = self.flavor()
        for key, value, reason in (
            ("min_mb", "1G", "give MiB as a plain number, 1024"),
            ("min_mbs", "128", "did you mean 'min_mb'"),
            ("shares", "0", "from 1 to 1000000"),
            ("burst_mb", "200", "not a multiple of 128: use 128 or 256"),
            ("cache_mb", "1", "less than one chunk"),
        ):
            write = self.admin_flavors_client.set_flavor_extra_spec
            error = self.assertRaises(
                exceptions.BadRequest, write, flavor, **{f"memlego:{key}": value}
            )
            self.assertIn(reason, error.resp_body["message"])


class Refusals(base.Test):
    def check_refused(self, extra_specs, reason):
        self.assertIn(reason, self.fault(self.boot(self.flavor(extra_specs), "ERROR")))

    @decorators.idempotent_id("64954bb6-c324-403c-bcc4-97f515a03c2d")
    def test_a_misspelt_key_is_named(self):
        self.check_refused(
            {"memlego:minmb": "64"}, "unknown key 'memlego:minmb': did you mean 'memlego:min_mb'?"
        )

    @decorators.idempotent_id("d9af979b-6326-48f1-bafd-859aeb5b7c4f")
    def test_a_floor_above_the_ram(self):
        ram_mb = self.sizes["ram"]
        self.check_refused(
            {"memlego:min_mb": str(ram_mb + 1)}, f"is above the guest's RAM: use {ram_mb} or less"
        )

    @decorators.idempotent_id("e5fda2b0-3138-484d-8227-e709d276d132")
    def test_huge_pages(self):
        keys = {"memlego:min_mb": "64", "hw:mem_page_size": "large"}
        self.check_refused(keys, "asks for huge pages")

    @decorators.idempotent_id("9b5d71d2-5a59-4736-95a4-17ebde771e27")
    def test_burst_on_a_numa_node(self):
        keys = {"memlego:min_mb": "64", "memlego:burst_mb": "128", "hw:numa_nodes": "1"}
        self.check_refused(keys, "could overfill the NUMA node")
