# SPDX-License-Identifier: Apache-2.0
"""Builds programs against libmemlego and with the vault's plugin, as a developer would."""

import os
import tempfile
from pathlib import Path

from memlego_plugin import tools
from memlego_plugin.bundle import sources
from memlego_plugin.sandbox import cache
from tests.guest.rig import run

HERE = Path(__file__).parent
FLAGS = "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", "-pthread"


def _version(*directories):
    trees = (sources.SOURCES / directory for directory in directories)
    return cache.fingerprint([], (f for tree in trees for f in tree.rglob("*") if f.is_file()))


def installed():
    """What a guest that has both packages has under /usr."""

    def build(root):
        for part in ("lib", "vault"):
            sources.install_library(root, "1", part)

    return cache.built("library", _version("lib", "include", "vault"), build) / "usr"


def plugin():
    def build(directory):
        with tempfile.TemporaryDirectory() as scratch:
            source = installed() / "share/memlego/vault-plugin"
            tools.run("make", "-j2", "-C", source, f"O={scratch}")
            tools.run("cp", f"{scratch}/memlego-vault.so", directory)

    return cache.built("vault-plugin", _version("vault/plugin"), build) / "memlego-vault.so"


def library_flags():
    includes = installed() / "include", *sources.SOURCES.glob("**/include")
    return *(f"-I{each}" for each in includes), f"-L{installed()}/lib"


def cc(output, *words):
    tools.run("cc", "-O2", *FLAGS, *library_flags(), "-o", output, *words)
    return output


def clang(output, *words, listing=None, check=True):
    """With the plugin, if there is a listing."""
    command = [tools.find("clang-14"), "-Wno-unused-command-line-argument", *library_flags()]
    command += [f"-fpass-plugin={plugin()}"] * (listing is not None)
    environment = {**os.environ, "MEMLEGO_VAULT": str(listing)}
    return run(*command, "-o", output, *words, env=environment, check=check)


def deliver(rig, name, directory, into="/usr/bin"):
    with tempfile.NamedTemporaryFile() as archive:
        tools.run(
            "tar", "-C", directory, "-cf", archive.name, *(f.name for f in directory.iterdir())
        )
        rig.push(name, Path(archive.name), "/run/delivery")
    rig.run(name, f"mkdir -p {into}; tar -C {into} -xmf /run/delivery; rm /run/delivery")
