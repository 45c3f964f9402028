# SPDX-License-Identifier: Apache-2.0
"""What the cold brick reads from the kernel's generations, and which commands it gives."""

import pytest

from memlego_plugin.bricks.cold.ages import Ages
from memlego_plugin.host import cgroups, lru_gen
from memlego_plugin.host.lru_gen import Generation, Lru

SCOPE = "machine.slice/machine-qemu\\x2d1\\x2dnode 2.scope"
LISTING = f"""memcg     1 /
 node     0
          0      90000        512           0 
memcg    17 /{SCOPE}
 node     0
          4      90000        512           7 
          5      61500       1024           0 
 node     1
          0      90000          0           0 
memcg    18 /{SCOPE}/other
 node     0
          0       1000        256           0 
"""  # noqa: W291


def ages(*nodes):
    """Each node has the ages and sizes of its generations, which are numbered from 0."""
    found = Ages()
    found.lrus = [
        Lru(1, node, tuple(Generation(number, *each) for number, each in enumerate(generations)))
        for node, generations in enumerate(nodes)
    ]
    return found


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(lru_gen, "FILE", tmp_path / "lru_gen")
    lru_gen.FILE.write_text(LISTING)
    return lru_gen.FILE


def test_each_node_of_a_group_is_read_and_can_be_aged_and_evicted_from(file):
    group = cgroups.ROOT / SCOPE
    first, second = Lru(17, 0, ((4, 90, 2), (5, 61.5, 4))), Lru(17, 1, ((0, 90, 0),))
    found = lru_gen.read([group, cgroups.ROOT / "gone"])
    assert found == {group: [first, second]}
    lru_gen.age(found[group][0])
    assert file.read_text() == "+ 17 0 5 1 1"
    lru_gen.evict(found[group][1], 3, 2)
    assert file.read_text() == "- 17 1 3 200 512"


def test_memory_has_been_idle_since_the_next_generation_was_born():
    oldest = ages([(900, 1), (600, 50), (300, 0), (10, 70)], [(99, 9), (80, 9), (0, 9)]).oldest()
    assert (oldest.idle_s, oldest.lru.node, oldest.number) == (300, 0, 1)


def test_the_two_youngest_generations_are_never_offered():
    assert not ages([(900, 0), (600, 0), (300, 50), (100, 70)]).oldest()


@pytest.mark.parametrize(
    ("sizes_mb", "youngest_s", "is_due"),
    [((0, 9, 9, 9), 30, True), ((0, 9, 9, 9), 29, False), ((9, 9, 9, 9), 999, False)],
)
def test_aging_waits_for_its_period_and_merges_no_generations(sizes_mb, youngest_s, is_due):
    found = ages(zip((4000, 3000, 2000, youngest_s), sizes_mb, strict=True))
    assert bool([*found.due(30)]) is is_due


def test_a_generation_that_gives_nothing_is_passed_over():
    found = ages([(900, 9), (600, 9), (300, 9), (100, 9)])
    found.spend(found.oldest())
    assert found.oldest().number == 1
    assert [*found.due(30)] == found.lrus


def test_the_classic_lru_tells_no_ages_and_is_not_aged():
    found = ages([(900, 0)] * 4)
    assert (found.are_known, [*found.due(30)]) == (False, [])
