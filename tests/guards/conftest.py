# SPDX-License-Identifier: Apache-2.0
import pytest

from memlego_plugin.sandbox import kernels
from tests.guards import building, programs
from tests.guest.debug_kernel import DEBUG_KERNEL, SANITIZERS_ARE_ON
from tests.guest.rig import running


def pytest_collection_modifyitems(items):
    """Only the vault has kernel code for the debug kernel to check."""
    items[:] = [
        item
        for item in items
        if item.path.parent != building.HERE
        or item.path.name == "test_vault.py"
        or item.callspec.params["kernel"] != kernels.DEBUG
    ]


@pytest.fixture(scope="package")
def built(tmp_path_factory):
    return programs.build_all(tmp_path_factory.mktemp("guards"))


@pytest.fixture(
    scope="package",
    params=[
        pytest.param(kernels.SERIES[0], marks=pytest.mark.long),
        kernels.SERIES[-1],
        DEBUG_KERNEL,
    ],
)
def kernel(request):
    return request.param


@pytest.fixture(scope="package")
def host(kernel, built):
    ram_mb = 352 if kernel == kernels.DEBUG else 256
    guest = f"g:ram_mb={ram_mb},min_mb={ram_mb},swap_mb=32,swap_disk_mb=64,vcpus=2"
    guest += f",pipe=true,trust_group=g,kernel={kernel}"
    with running(f"guards-{kernel}", ram_mb + 256, 64, guest) as rig:
        building.deliver(rig, "g", built)
        yield rig
        rig.check_logs("g")
        if kernel == kernels.DEBUG:
            rig.run("g", SANITIZERS_ARE_ON)
