# SPDX-License-Identifier: Apache-2.0
from tempest import config
from tempest.api.compute import base
from tempest.common import waiters
from tempest.lib.common.utils import data_utils, test_utils

CONF = config.CONF
FLOOR_CLASS = "CUSTOM_MEMLEGO_FLOOR_MB"


def managed(floor_mb):
    """What 'memlego flavor set --min-mb' writes."""
    return {
        "memlego:min_mb": str(floor_mb),
        f"resources:{FLOOR_CLASS}": str(floor_mb),
        "trait:CUSTOM_MEMLEGO_BALLOON": "required",
    }


class Test(base.BaseV2ComputeAdminTest):
    """Its flavors have the sizes of [compute] flavor_ref."""

    # Later ones validate extra specs, and the stock client's default is earlier.
    min_microversion = "2.25"
    create_default_network = True

    @classmethod
    def skip_checks(cls):
        super().skip_checks()
        if not CONF.service_available.memlego:
            raise cls.skipException("[service_available] memlego is off")

    @classmethod
    def resource_setup(cls):
        super().resource_setup()
        cls.sizes = cls.admin_flavors_client.show_flavor(cls.flavor_ref)["flavor"]

    def flavor(self, extra_specs=None):
        sizes = (self.sizes[key] for key in ("ram", "vcpus", "disk"))
        flavor = self.create_flavor(*sizes, name=data_utils.rand_name("memlego"))["id"]
        if extra_specs:
            self.admin_flavors_client.set_flavor_extra_spec(flavor, **extra_specs)
        return flavor

    def boot(self, flavor, status="ACTIVE"):
        server = self.create_test_server(flavor=flavor)["id"]
        self.addCleanup(self.delete_server, server)
        self.wait_for(server, status)
        return server

    def wait_for(self, server, status):
        waiters.wait_for_server_status(
            self.servers_client, server, status, raise_on_error=status != "ERROR"
        )

    def fault(self, server):
        def shown():
            return self.servers_client.show_server(server)["server"].get("fault")

        # nova records it a moment after the status.
        self.assertTrue(test_utils.call_until_true(shown, CONF.compute.build_timeout, 1))
        return shown()["message"]

    def floors(self, server):
        """By resource provider."""
        held = self.os_admin.placement_client.list_allocations(server)["allocations"]
        amounts = {key: each["resources"].get(FLOOR_CLASS) for key, each in held.items()}
        return {key: size_mb for key, size_mb in amounts.items() if size_mb}
