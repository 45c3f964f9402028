# SPDX-License-Identifier: Apache-2.0
from dataclasses import replace
from pathlib import Path

import pytest

from memlego_plugin import tools
from memlego_plugin.bundle.sources import SOURCES
from memlego_plugin.errors import InvalidError
from memlego_plugin.policy.cache import CacheRequest, Record, divide
from memlego_plugin.spec import Spec, flavor


def test_an_image_only_takes_away():
    ceiling, named = Spec(128, cache_mb=64), {"memlego_cache_disks": "all"}
    assert flavor.resolve(ceiling, named | {"memlego_disable": "cache"}) == Spec(128)
    assert flavor.resolve(replace(ceiling, cache_mb=0), named) == Spec(128)
    with pytest.raises(InvalidError, match="did you mean 'volumes'"):
        flavor.resolve(ceiling, {"memlego_cache_disks": "volume"})


def test_cache_goes_by_shares_and_by_hits_and_a_lie_is_worth_four_times_at_most():
    def split(one, other, shares=1000):
        wishes = {
            "a": CacheRequest(500, one.weight(shares)),
            "b": CacheRequest(500, other.weight(1000)),
        }
        return tuple(divide(100, wishes).values())

    useful, useless = Record().after(1, 2**60, 0), Record().after(1, 0, 10_000)
    assert split(useless, useless, shares=3000) == (75, 25)
    assert split(useful, useless) == (80, 20)
    assert split(Record().after(1, 10_000, 0).after(600, 0, 0), useless) == (50, 50)
    assert divide(-5, {"a": CacheRequest(9, 1)}) == {"a": 0}


def test_the_cache_is_bypassed_for_streams_and_for_a_faster_disk(tmp_path):
    (tmp_path / "linux").mkdir()
    for header in ("minmax", "sizes", "types"):
        (tmp_path / f"linux/{header}.h").touch()
    source, flags = Path(__file__).with_name("bypass_test.c"), ("-Wall", "-Werror")
    tools.run("cc", *flags, f"-I{tmp_path}", f"-I{SOURCES}/kmod", "-o", tmp_path / "test", source)
    tools.run(str(tmp_path / "test"))
