# SPDX-License-Identifier: Apache-2.0
"""The sdist and the wheel, and Python environments that have them, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from memlego_plugin import tools

ROOT = Path(__file__).parents[1]
_UV = str(ROOT / ".venv/bin/uv")


def repository(home):
    """The working tree as a commit, with nothing that git ignores."""
    for name in tools.run("git", "ls-files", "-coz", "--exclude-standard", cwd=ROOT).split("\0"):
        if name and name != ".venv" and os.path.lexists(ROOT / name):
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, home / name, follow_symlinks=False)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for words in (["init"], ["add", "."], [*author, "commit", "--message=all"]):
        tools.run("git", *words, cwd=home)
    return home


def build(source):
    """Returns the sdist, and the wheel that is made from it."""
    tools.run(_UV, "build", f"--python={sys.executable}", "--out-dir=build/dist", cwd=source)
    return next(source.glob("build/dist/*.tar.gz")), next(source.glob("build/dist/*.whl"))


class Environment:
    def __init__(self, directory):
        self.directory = directory
        tools.run(_UV, "venv", f"--python={sys.executable}", directory)

    def pip(self, command, *words):
        return tools.run(_UV, "pip", command, f"--python={self.directory}", *words)

    def installed(self):
        return {line.split("=")[0] for line in self.pip("list", "--format=freeze").splitlines()}

    def run(self, program, *words, check=True):
        """With neither the checkout nor the credentials of a cloud."""
        hidden = "PYTHONPATH", "OS_"
        result = subprocess.run(
            [self.directory / "bin" / program, *words],
            cwd=self.directory,
            env={key: value for key, value in os.environ.items() if not key.startswith(hidden)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        assert not (check and result.returncode), f"{program} {words}: {result.stderr}"
        return result
