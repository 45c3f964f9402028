# SPDX-License-Identifier: Apache-2.0
import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memlego_plugin.errors import InvalidError
from memlego_plugin.spec import GuestAgent, Spec, flavor, model
from memlego_plugin.spec.flavor import Flavor

CEILING = Spec(min_mb=256, shares=10, swap_mb=64)
METADEFS = Path(__file__).parents[2] / "etc/metadefs"


def ceiling(**extra_specs):
    return Flavor(1024, 512, {"memlego:min_mb": "256", **extra_specs}).ceiling()


def test_only_a_floor_turns_memlego_on():
    assert Flavor(1024, 0, {"memlego:shares": "bad", "hw:mem_page_size": "large"}).ceiling() is None


def test_keys_as_people_type_them_and_as_we_write_them_mean_the_same():
    typed = {" MemLego:Min-MB ": "256\r\n", "memlego:SHARES": "\ufeff10", "memlego:swap_mb": " 64"}
    assert Flavor(1024, 512, typed).ceiling() == CEILING
    assert Flavor(1024, 512, flavor.extra_specs(CEILING)).ceiling() == CEILING
    assert all(map(flavor.is_ours, [*typed, *flavor.extra_specs(CEILING)]))
    assert not flavor.is_ours("trait:CUSTOM_GOLD")


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("hw:mem_page_size", "any", "huge pages"),
        ("hw:mem_page_size", "2MB", "huge pages"),
        ("hw:locked_memory", " True", "locked memory"),
        ("hw:cpu_realtime", "yes", "locked memory"),
        ("hw:mem_encryption", "1", "encrypted memory"),
        ("resources:MEM_ENCRYPTION_CONTEXT", "1", "encrypted memory"),
        ("pci_passthrough:alias", "gpu:1", "PCI passthrough"),
        ("resources1:VGPU", "1", "a virtual GPU"),
        ("memlego:swap_mb", "513", "use 512 or less"),
        ("memlego:floor", "1", "unknown key 'floor'"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(key, value, reason):
    with pytest.raises(InvalidError, match=reason):
        ceiling(**{key: value})


@pytest.mark.parametrize(
    "harmless",
    [{"hw:mem_page_size": "small"}, {"hw:locked_memory": "false"}, {"resources:VGPU": "0"}],
)
def test_the_same_keys_turned_off_are_no_obstacle(harmless):
    assert ceiling(**harmless) == Spec(256)


@pytest.mark.parametrize(
    ("properties", "changes"),
    [
        ({"os_distro": "debian", "memlego_trust_group": "db", "memlego_disable": ""}, {}),
        ({"MemLego_Agent": " Preinstalled\r"}, {"agent": GuestAgent.PREINSTALLED}),
        ({"memlego_agent": "none"}, {"agent": GuestAgent.NONE, "swap_mb": 0}),
        ({"memlego_disable": "pipe, SWAP,"}, {"swap_mb": 0}),
    ],
)
def test_a_tenant_chooses_within_the_ceiling(properties, changes):
    assert flavor.resolve(CEILING, properties) == replace(CEILING, **changes)


@pytest.mark.parametrize(
    ("properties", "reason"),
    [
        ({"memlego_disable": "balloon"}, "which this flavor needs"),
        ({"memlego_disable": "swp"}, "did you mean 'swap'"),
        ({"memlego:min_mb": "4096"}, "unknown key 'memlego:min_mb'"),
        ({"hw_mem_encryption": "True"}, "encrypted memory"),
    ],
)
def test_a_bad_property_is_named(properties, reason):
    with pytest.raises(InvalidError, match=reason):
        flavor.resolve(CEILING, properties)


NAMES = st.sampled_from([*flavor.IMAGE_KEYS, *(f"memlego_{key}" for key in model.KEYS)])
WORDS = st.sampled_from(["none", "install", "swap", "9999", "true"]) | st.text(max_size=8)


@given(st.dictionaries(NAMES | st.text(max_size=12), WORDS, max_size=3))
def test_no_property_raises_a_ceiling(properties):
    try:
        resolved = flavor.resolve(CEILING, properties)
    except InvalidError:
        return
    assert (resolved.min_mb, resolved.shares) == (CEILING.min_mb, CEILING.shares)
    assert resolved.swap_mb <= CEILING.swap_mb


def test_the_metadata_definitions_have_the_parsers_limits():
    keys = json.loads((METADEFS / "memlego-flavor.json").read_text())["properties"]
    assert keys["min_mb"]["minimum"] == model.LEAST_FLOOR_MB
    assert keys["shares"]["default"] == model.DEFAULT_SHARES
    assert (keys["shares"]["maximum"], keys["swap_mb"]["maximum"]) == (
        model.MAX_SHARES,
        model.MAX_SWAP_MB,
    )
    keys = json.loads((METADEFS / "memlego-image.json").read_text())["properties"]
    assert keys["agent"]["enum"] == list(GuestAgent)
