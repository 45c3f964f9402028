# SPDX-License-Identifier: Apache-2.0
"""The last release, from the repository's history."""

from pathlib import Path

from memlego_plugin import tools

COMMIT, VERSION = "ee16bf2", "0.1.0"


def unpack(directory):
    """With the metadata that its commands need, for a PYTHONPATH that names the directory."""
    metadata = directory / f"memlego-{VERSION}.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: memlego\nVersion: {VERSION}\n")
    tools.run("git", "-C", Path(__file__).parents[1], "archive", "-o", directory / "tar", COMMIT)
    tools.run("tar", "-xf", "tar", cwd=directory)
    return directory
