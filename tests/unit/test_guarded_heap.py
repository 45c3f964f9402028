# SPDX-License-Identifier: Apache-2.0
"""The guarded heap as an allocator. tests/guards has what it catches."""

import os
import sys

import pytest

from tests.guards.building import HERE, cc, installed
from tests.guest.rig import run


def guarded(n, *command):
    settings = {
        "MEMLEGO_GUARD": str(n),
        "LD_LIBRARY_PATH": str(installed() / "lib"),
        "LD_PRELOAD": "libmemlego-guard.so",
    }
    result = run(*command, env=os.environ | settings)
    assert result.stderr == ""
    return result.stdout


@pytest.mark.parametrize("n", [0, 1, 3])
def test_threads_and_forks_get_every_size_and_alignment_with_no_false_report(n, tmp_path):
    program = cc(tmp_path / "overflow", HERE / "overflow.c", "-lmemlego")
    assert guarded(n, program, "rightly", "1") == "written freed"


def test_python_runs_on_it():
    script = "import json; print(len(json.dumps([str(n) * 99 for n in range(9999)])))"
    assert guarded("", sys.executable, "-c", script) == run(sys.executable, "-c", script).stdout
