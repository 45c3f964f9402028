# SPDX-License-Identifier: Apache-2.0
"""The core knows no brick by name, and a new brick needs no more than its guide says."""

import json
import re
import shutil
import subprocess
import sys
import tokenize
from pathlib import Path

from memlego_plugin.service.bricks import BRICKS

ROOT = Path(__file__).parents[2]
# The swap that a host or a guest has without MemLego, and a name from functools.
NO_BRICKS = {"require_swap", "procfs.swap_mb", "swap_out_mb_s", "lru_cache"}

ASK_THE_AGENT = """
import asyncio, json, os, pathlib
from memlego_plugin.telemetry import metrics, status
from tests.unit.host import define, host_in, start

host = host_in(pathlib.Path.cwd())
guest = start(define(host, "g", 512, 128), 512)
before = status.describe(host)["guests"][0]["missing_bricks"]
guest.run.pid = os.getpid()
asyncio.run(guest.bricks["faults"].after_poll(guest.run, guest.domain))
told = status.describe(host)
families = metrics.StatusCollector(host, lambda: told).collect()
figures = {sample.name: sample.value for family in families for sample in family.samples}
print(json.dumps([before, told["guests"][0], figures]))
"""


def test_no_name_in_the_core_is_that_of_a_brick():
    bricks, found = {brick.name for brick in BRICKS}, []
    for path in (ROOT / "memlego_plugin/core").rglob("*.py"):
        with tokenize.open(path) as file:
            names = [t for t in tokenize.generate_tokens(file.readline) if t.type == tokenize.NAME]
        for name in names:
            words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name.string)}
            if words & bricks and not name.line[: name.end[1]].endswith(tuple(NO_BRICKS)):
                found.append(f"{path.name}:{name.start[0]}: {name.string}")
    assert not found


def test_the_guides_brick_is_one_new_folder_and_one_line(tmp_path):
    guide = (ROOT / "docs/contributor/adding-a-brick.md").read_text()
    steps = re.findall(r"(?ms)`(memlego_plugin/\S+\.py)`.*?^```\w+\n(.*?)^```", guide)
    *files, (registration, line) = steps
    assert {Path(name).parent.name for name, _ in files} == {"faults"}
    assert line.count("\n") == 1

    shutil.copytree(ROOT / "memlego_plugin", tmp_path / "memlego_plugin", symlinks=True)
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    (tmp_path / files[0][0]).parent.mkdir()
    for name, text in files:
        (tmp_path / name).write_text(text)
    listed = (tmp_path / registration).read_text()
    (tmp_path / registration).write_text(listed.replace("\n]\n", f"\n{line}]\n"))

    output = subprocess.check_output([sys.executable, "-c", ASK_THE_AGENT], cwd=tmp_path)
    before, guest, figures = json.loads(output)
    assert before["faults"] == "its QEMU has not been found yet"
    assert "faults" in guest["bricks"]
    assert figures["memlego_guest_major_faults_total"] == guest["major_faults"]
