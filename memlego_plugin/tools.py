# SPDX-License-Identifier: Apache-2.0
"""Running the programs that bundles and sandboxes are made with."""

import os
import shutil
import subprocess
from pathlib import Path

from memlego_plugin.errors import MemLegoError

_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def find(program: str) -> str:
    path = shutil.which(program) or shutil.which(program, path=_SYSTEM_PATH)
    if not path:
        raise MemLegoError(f"{program} is not installed: install the package that has it")
    return path


def run(program: str, *arguments: str | Path, cwd: Path | None = None, feed: str = "") -> str:
    """Returns what it printed. If it fails, the error has the end of that."""
    result = subprocess.run(
        [find(program), *arguments],
        cwd=cwd,
        input=feed,
        capture_output=True,
        text=True,
        errors="replace",
        # A make above us must not steer the ones below.
        env={key: value for key, value in os.environ.items() if not key.startswith("MAKE")}
        | {"LC_ALL": "C"},
        check=False,
    )
    if result.returncode:
        tail = "\n".join((result.stdout + result.stderr).splitlines()[-20:])
        raise MemLegoError(f"{program} failed with status {result.returncode}:\n{tail}")
    return result.stdout
