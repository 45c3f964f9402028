# SPDX-License-Identifier: Apache-2.0
"""These tests run inside an emulated host that has memlegofs: see guest/test_host_module.py."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from memlego_plugin import tools
from tests.emulated_host import is_inside


def pytest_sessionstart():
    if not is_inside():
        pytest.exit("this is no emulated host: run tests/guest/test_host_module.py")


@pytest.fixture(scope="session", autouse=True)
def patience():
    """In here, libvirt's first look at QEMU can take minutes."""
    with mock.patch.multiple("memlego_plugin.sandbox.up", _DAEMON_S=300, _BOOT_S=600):
        yield


@pytest.fixture
def home():
    """A directory that anyone can enter, whose mounts are removed afterwards."""
    with tempfile.TemporaryDirectory(dir="/run") as directory:
        os.chmod(directory, 0o755)  # noqa: PTH101
        yield Path(directory)
        for line in reversed(Path("/proc/mounts").read_text().splitlines()):
            if line.split()[1].startswith(directory):
                tools.run("umount", line.split()[1])
