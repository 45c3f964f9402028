# SPDX-License-Identifier: Apache-2.0
"""Building memlegofs, and an emulated host that has it loaded."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests import emulated_host

SOURCES = Path(__file__).parents[1] / "host-module"
_COMPLAINTS = "BUG|WARNING|Oops|Bad page|Bad rss|Busy inodes|blocked for more|leak"


def build(kernel, directory, *make_arguments):
    shutil.copytree(SOURCES, directory, dirs_exist_ok=True)
    kernel.headers.build_in_place(directory, *make_arguments)
    return directory / "memlegofs.ko"


@contextmanager
def booted(kernel, files=(), **settings):
    """At the end the module must unload, and the kernel have no complaint."""
    with tempfile.TemporaryDirectory(prefix="memlego-host-", dir="/var/tmp") as directory:
        module = build(kernel, Path(directory, "module"))
        settings |= {"own": kernel, "files": [module, *files]}
        with emulated_host.boot(Path(directory), **settings) as host:
            host.run(f"dmesg --clear; insmod {emulated_host.SCRATCH / module.name}")
            yield host
            # A mount that was detached lasts until its last process has gone.
            host.run("until rmmod memlegofs; do sleep 0.2; done", timeout_s=60)
            assert host.run(f"dmesg | grep -E -A 30 '{_COMPLAINTS}' || true") == ""
