# SPDX-License-Identifier: Apache-2.0
"""MemLego against what operators do today: free page reporting, host swap and zswap.

That needs a host with swap and a memory limit, so each arm runs in an emulated one. The two are
alike, and one idles while the other is measured.
"""

import itertools
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from memlego_plugin import tools
from memlego_plugin.sandbox import image
from tests import emulated_host
from tests.bench.overcommit_load import FILE_DISK, RAM_MB

ARMS = ("today", "MemLego")
ROUNDS = 2

_STEP_S = 900
_PAGE = 4096


def measure(scratch: Path, kernel: str) -> list[dict]:
    disk = write_file_disk(scratch, kernel)
    began, runs = time.monotonic(), []
    # The hosts go first, so that an interrupt does not wait for their steps.
    with ThreadPoolExecutor(len(ARMS)) as threads, ExitStack() as stack:
        stack.callback(disk.unlink)
        settings = {"ram_mb": 2048, "swap_mb": 1024, "guest_kernels": [kernel], "files": [disk]}
        hosts = {arm: stack.enter_context(emulated_host.boot(scratch, **settings)) for arm in ARMS}

        def do(step, arm):
            module = "tests.bench.overcommit_arms"
            output = hosts[arm].run_module(module, arm, step, kernel, timeout_s=_STEP_S)
            print(f"  {arm}, {step}: done at {time.monotonic() - began:.0f} s", flush=True)
            return output

        for step in ["start", *["warm"] * (ROUNDS - 1)]:
            # Only what is not timed is done in both hosts at once.
            list(threads.map(partial(do, step), ARMS))
            runs += [json.loads(do("peaks", arm)) for arm in ARMS]
    return runs


def write_file_disk(scratch: Path, kernel: str) -> Path:
    """The file is made of the guests' own system, so that it compresses as real files do."""
    tree, disk = scratch / "files", scratch / FILE_DISK
    tree.mkdir()
    with image.build(kernel, print).disk.open("rb") as source, (tree / "file").open("wb") as file:
        pages = (page for page in iter(lambda: source.read(_PAGE), b"") if page != bytes(_PAGE))
        file.writelines(itertools.islice(itertools.cycle(pages), (RAM_MB << 20) // _PAGE))
    options = ("-q", "-t", "ext4", "-O", "^has_journal", "-b", str(_PAGE), "-d", tree)
    tools.run("mke2fs", *options, disk, f"{RAM_MB + 64}M")
    disk.chmod(0o444)
    shutil.rmtree(tree)
    return disk
