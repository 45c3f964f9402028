# SPDX-License-Identifier: Apache-2.0
"""A small kernel with KASAN and lockdep, compiled from the distribution's source."""

import os
import shutil
from pathlib import Path

from memlego_plugin import tools
from memlego_plugin.bundle import sources
from memlego_plugin.errors import MemLegoError

CONFIG = Path(__file__).with_name("debug-kernel.config")


def build(series: str, root: Path) -> None:
    """Fills `root` as the packages of a kernel and its headers would."""
    package = f"linux-source-{series}"
    work = root / "work"
    work.mkdir()
    sources.unpack([package], work)
    tools.run("tar", "--extract", f"--file=usr/src/{package}.tar.xz", cwd=work)
    tree = work / package

    def make(*words: str) -> str:
        return tools.run("make", "--silent", f"--jobs={os.cpu_count()}", *words, cwd=tree)

    make(f"KCONFIG_ALLCONFIG={CONFIG}", "allnoconfig")
    _check(tree / ".config")
    make("bzImage", "modules")
    release = make("kernelrelease").strip()
    make(f"INSTALL_MOD_PATH={root}", "modules_install")
    (root / "lib/modules" / release / "build").unlink()
    (root / "boot").mkdir()
    shutil.copy(tree / "arch/x86/boot/bzImage", root / f"boot/vmlinuz-{release}")
    headers = root / f"usr/src/linux-headers-{release}"
    make("run-command", f"KBUILD_RUN_COMMAND=scripts/package/install-extmod-build {headers}")
    shutil.rmtree(work)


def _check(made: Path) -> None:
    """Kconfig drops an option in silence if what it depends on is off."""
    wanted = {line for line in CONFIG.read_text().splitlines() if line.startswith("CONFIG_")}
    if dropped := sorted(wanted - set(made.read_text().splitlines())):
        raise MemLegoError(
            f"the kernel dropped {', '.join(dropped)}: add what they depend on to {CONFIG.name}"
        )
