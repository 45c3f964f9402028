# SPDX-License-Identifier: Apache-2.0
from lxml import html

from tests.bench import page
from tests.bench.results import Results


def test_the_page_shows_misses_void_figures_failures_and_emulation():
    results = Results(100)
    results.record("pages", "greedy", 101)
    results.figure("vs_disk", 4.5, [], 5)
    results.figure("two_vcpus_vs_one", 1.7, [], 1.6)
    results.figure("full_pool_vs_disk", 1, ["greedy"], 0.95)
    text = page.render({"swap": results.to_json() | {"accelerator": "tcg"}, "burst": None})
    rows = [[cell.text for cell in row[2:]] for row in html.fromstring(text).iter("tr")]
    assert rows[1:5] == [
        ["4.5", ">= 5: MISSED"],
        ["1.7", ">= 1.6: met"],
        ["void: over budget", ">= 0.95: MISSED"],
        ["the benchmark failed", None],
    ]
    assert "were emulated" in text
