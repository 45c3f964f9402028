# SPDX-License-Identifier: Apache-2.0
"""The ring that the module and libmemlego share, under sanitizers."""

import subprocess
from pathlib import Path

import pytest

from memlego_plugin import tools
from memlego_plugin.bundle.sources import SOURCES

SEEDS = range(1, 9)


def records(directory, sanitizers, mode):
    program = directory / "ring_test"
    flags = ["-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", f"-I{SOURCES}/include"]
    # ThreadSanitizer ignores fences, which here only order the bells.
    flags += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-Wno-tsan"]
    tools.run("cc", *flags, "-o", program, Path(__file__).with_name("ring_test.c"))
    # The sanitizers cannot place their maps under some kernels' wide randomisation.
    command = [tools.find("setarch"), "--addr-no-randomize", program, mode]
    return [int(subprocess.check_output([*command, str(seed)], timeout=60)) for seed in SEEDS]


@pytest.mark.parametrize("mode", ["model", "fuzz"])
def test_records_arrive_whole_and_no_scribble_leads_out_of_the_arena(tmp_path, mode):
    assert min(records(tmp_path, "address,undefined", mode)) > 5000


def test_two_threads_have_no_race_and_miss_no_bell(tmp_path):
    assert set(records(tmp_path, "thread", "threads")) == {100_000}
