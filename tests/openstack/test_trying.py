# SPDX-License-Identifier: Apache-2.0
"""'make cloud' as a newcomer uses it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_the_manuals_commands_work_as_written_in_its_shell():
    manual = (ROOT / "docs/operator/install-openstack.md").read_text()
    commands = re.search(r"## 3\..*?```sh\n(.*?)```", manual, re.DOTALL)[1]
    result = subprocess.run(
        [sys.executable, "-m", "tests.openstack.cloud"],
        cwd=ROOT,
        input=f"set -e\n{commands}memlego why --flavor m1.shared\n",
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"first .* 4096 +1024 ", result.stdout), result.stdout
    assert "there is room now" in result.stdout
