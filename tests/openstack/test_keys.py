# SPDX-License-Identifier: Apache-2.0
"""What operators put in flavors, and tenants in images."""

import pytest

from memlego_plugin.spec import Spec
from memlego_plugin.spec.flavor import FLOOR_KEY, IMAGE_KEYS
from tests.openstack.rig import DAEMON


def extra_specs(rig, flavor):
    return rig.admin.compute.fetch_flavor_extra_specs(flavor).extra_specs


def test_flavor_set_writes_placements_keys_too_and_unset_takes_all_away(rig):
    flavor = rig.flavor(512, 256, extra_specs={"hw:cpu_sockets": "1"}, min_mb=128, swap_mb=64)
    rig.memlego("flavor", "set", flavor.id, "--min-mb", " 256 ")
    assert extra_specs(rig, flavor) == {
        "hw:cpu_sockets": "1",
        "memlego:min_mb": "256",
        "memlego:shares": "1000",
        "memlego:swap_mb": "64",
        FLOOR_KEY: "256",
        "trait:CUSTOM_MEMLEGO_BALLOON": "required",
        "trait:CUSTOM_MEMLEGO_SWAP": "required",
    }
    rig.memlego("flavor", "set", flavor.name, "--swap-mb", "0")
    assert "trait:CUSTOM_MEMLEGO_SWAP" not in extra_specs(rig, flavor)
    rig.memlego("flavor", "unset", flavor.name)
    assert extra_specs(rig, flavor) == {"hw:cpu_sockets": "1"}


def test_what_cannot_work_is_refused_with_the_reason(rig):
    flavor = rig.flavor(512, extra_specs={"hw:mem_page_size": "large"})
    refused = rig.memlego("flavor", "set", flavor.name, "--min-mb", "128", check=False)
    assert (refused.returncode, "huge pages" in refused.stderr) == (2, True)
    assert extra_specs(rig, flavor) == {"hw:mem_page_size": "large"}
    misspelt = rig.memlego("flavor", "set", flavor.name[:-1], "--min-mb", "128", check=False)
    assert "the cloud has no flavor" in misspelt.stderr


def test_a_misspelt_key_is_named(rig):
    flavor = rig.flavor(512, extra_specs={"memlego_min_mb": "128"})
    named = f"in {flavor.name!r}, the key 'memlego_min_mb' does nothing"
    assert named in rig.memlego("flavor", "set", flavor.name, check=False).stderr


def test_glance_offers_the_keys_to_horizon(rig):
    def offered(namespace, resource_type):
        path = f"/metadefs/namespaces/{namespace}?resource_type={resource_type}"
        return set(rig.tenant.image.get(path).json()["properties"])

    flavor_keys = {
        f"memlego:{key}" for key in Spec(128, burst_mb=128, pipe=True, cache_mb=2).to_keys()
    }
    assert offered("MemLego::Flavor", "OS::Nova::Flavor") == flavor_keys
    assert offered("MemLego::Image", "OS::Glance::Image") == set(IMAGE_KEYS)


@pytest.mark.long
def test_an_images_properties_only_take_away_and_a_bad_one_shows_in_the_fault(rig):
    flavor = rig.flavor(192, 128, min_mb=128, swap_mb=64)
    greedy = rig.create(flavor, image=rig.image(memlego_swap_mb="4096"))
    misspelt = rig.create(flavor, image=rig.image(memlego_agent="instal"))
    modest = rig.boot(flavor, DAEMON, image=rig.image(memlego_disable=" Swap, cache,DEMAND"))
    for server, reason in (
        (greedy, "unknown key 'memlego_swap_mb'"),
        (misspelt, "memlego_agent='instal' is not known: did you mean 'install'?"),
    ):
        server.until("ERROR")
        assert reason in server.fault
    modest.until_bricks("balloon")
    assert modest.guest()["missing_bricks"] == {}

    # nova's API has changed the instance's image before anything of ours could refuse.
    modest.hear("up")
    modest.act("rebuild", imageRef=rig.image(memlego_agent="instal").id)
    modest.until_refused("gives it only the balloon: memlego_agent='instal' is not known")
    modest.hear("up", new_boot=True)
    assert modest.guest()["state"] == "running"
