# SPDX-License-Identifier: Apache-2.0
"""The real agent, with what libvirt's test driver lacks. Every call still goes to libvirtd.

That driver knows no jobs, and its statistics never change.
"""

import mmap
import sys
import time
from pathlib import Path

import libvirt

from memlego_plugin.service import main


def shared_use(path):
    """What each guest uses, in MiB, by the number in its name."""
    with Path(path).open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("I")


def _run():
    use_mb, memory_stats = shared_use(sys.argv.pop(1)), libvirt.virDomain.memoryStats

    def changing_stats(domain):
        stats = memory_stats(domain)
        free_kb = max(0, stats["actual"] - (use_mb[int(domain.name()[1:])] << 10))
        return stats | {"last_update": int(time.time()), "unused": free_kb, "usable": free_kb}

    libvirt.virDomain.memoryStats = changing_stats
    libvirt.virDomain.jobInfo = lambda domain: [libvirt.VIR_DOMAIN_JOB_NONE * domain.isActive()]
    return main.main()


if __name__ == "__main__":
    sys.exit(_run())
