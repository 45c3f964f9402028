# SPDX-License-Identifier: Apache-2.0
"""Runs tests/host in emulated hosts, as a machine that runs tests may load no module."""

import shutil
from pathlib import Path

import pytest

from memlego_plugin import tools
from memlego_plugin.bundle import sources
from memlego_plugin.sandbox import emulator, kernels
from tests import host_module, stack
from tests.guest.debug_kernel import NEWEST_KERNEL, SANITIZERS_ARE_ON

CONTRACT = "tests/host/test_contract.py", "tests/host/test_memlegofs.py"


def run_inside(host, *words, timeout_s=500):
    options = "-v", "--tb=short", "--durations=5", "-p", "no:cacheprovider"
    # Importing the other plugins takes an emulated host many seconds.
    options += "--disable-plugin-autoload", "-W", "ignore::pytest.PytestConfigWarning"
    host.run_module("pytest", *options, *words, timeout_s=timeout_s, on_output=print)


@pytest.mark.parametrize(
    "series",
    [pytest.param(kernels.SERIES[0], marks=pytest.mark.long), kernels.SERIES[1], NEWEST_KERNEL],
)
def test_both_back_ends_keep_the_contract_and_memlegofs_its_promises(series):
    with host_module.booted(emulator.kernel(series), nodes=2, ram_mb=1024, swap_mb=1) as host:
        run_inside(host, *CONTRACT)


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_and_do_so_under_kasan_and_lockdep():
    kernel = emulator.kernel(kernels.DEBUG)
    with host_module.booted(kernel, nodes=2, ram_mb=1536, swap_mb=1) as host:
        run_inside(host, *CONTRACT, timeout_s=1800)
        host.run(SANITIZERS_ARE_ON)


@pytest.mark.long
@pytest.mark.timeout(2700)
@pytest.mark.parametrize("tests", ["cache", "units", "images"])
def test_with_one_kvm_guest(tests):
    series = kernels.default_series()
    settings = {"ram_mb": 1536, "swap_mb": 1, "guest_kernels": [series]}
    with host_module.booted(emulator.kernel(series), **settings) as host:
        run_inside(host, f"tests/host/test_{tests}.py", timeout_s=2400)


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_kvm_guests_under_apparmor_and_their_limits(tmp_path):
    tool, packages = tmp_path / "window_tool", tmp_path / "apparmor"
    tools.run("cc", "-O2", "-o", tool, Path(__file__).with_name("window_tool.c"))
    packages.mkdir()
    sources.unpack(["apparmor", "libvirt-daemon-system"], packages)
    if stack.NAME == "backports":
        profiles = "etc/apparmor.d"
        shutil.copytree(stack.backports() / profiles, packages / profiles, dirs_exist_ok=True)
    series = kernels.default_series()
    settings = {"ram_mb": 2048, "swap_mb": 512, "guest_kernels": [series]}
    with host_module.booted(emulator.kernel(series), [tool, packages], **settings) as host:
        run_inside(host, "--exitfirst", "tests/host/test_guests.py", timeout_s=3400)
