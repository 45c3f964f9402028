# SPDX-License-Identifier: Apache-2.0
from pathlib import Path

import pytest

from memlego_plugin.host.huge_pages import HugePages

USUAL = {"khugepaged/max_ptes_none": "511", "shrink_underused": "1"}


class Kernel:
    def __init__(self, root, knobs, enabled="[always] madvise never"):
        self.root, self.names = root, list(knobs)
        self.directory = root / "sys/kernel/mm/transparent_hugepage"
        files = {self.directory / name: text for name, text in knobs.items()}
        files |= {self.directory / "enabled": enabled, root / "proc/self/status": "THP_enabled:\t1"}
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def agent(self):
        return HugePages(self.root, self.root)

    def knobs(self):
        return {name: (self.directory / name).read_text() for name in self.names}


@pytest.mark.parametrize("usual", [USUAL, {"khugepaged/max_ptes_none": "64"}], ids=["6.12", "6.1"])
def test_a_later_agent_puts_back_what_an_earlier_one_changed(tmp_path, usual):
    kernel = Kernel(tmp_path, usual)
    for _ in range(2):
        kernel.agent().tune()
        assert kernel.knobs() == dict.fromkeys(usual, "0")
    kernel.agent().restore()
    assert kernel.knobs() == usual


def test_the_operators_own_values_stay(tmp_path):
    kernel = Kernel(tmp_path, USUAL)
    kernel.agent().tune()
    (kernel.directory / "khugepaged/max_ptes_none").write_text("8")
    kernel.agent().restore()
    assert kernel.knobs() == USUAL | {"khugepaged/max_ptes_none": "8"}

    (kernel.directory / "khugepaged/max_ptes_none").write_text("0")
    kernel.agent().tune()
    kernel.agent().restore()
    assert kernel.knobs() == USUAL | {"khugepaged/max_ptes_none": "0"}


def test_a_host_without_huge_pages_is_left_alone(tmp_path):
    kernel = Kernel(tmp_path, USUAL, enabled="always madvise [never]")
    kernel.agent().tune()
    assert kernel.knobs() == USUAL


def test_the_unit_changes_nothing_before_the_agent_has_read_its_mode():
    unit = Path(__file__).parents[2] / "etc/systemd/memlego-agent.service"
    commands = [line for line in unit.read_text().splitlines() if line.startswith("ExecStart")]
    assert commands == ["ExecStart=memlego-agent"]
