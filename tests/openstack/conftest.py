# SPDX-License-Identifier: Apache-2.0
"""With OS_CLOUD set, to an administrator of a cloud that has MemLego, the tests use that cloud.

Those that break or rebuild hosts ask for the `cloud` fixture, and are then left out.
"""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.openstack import images
from tests.openstack.cloud import cloud as clouds
from tests.openstack.rig import Rig
from tests.openstack.waiting import until

FOREIGN_CLOUD = bool(os.environ.get("OS_CLOUD"))


def pytest_collection_modifyitems(config, items):
    if FOREIGN_CLOUD:
        ours = [item for item in items if "cloud" in item.fixturenames]
        config.hook.pytest_deselected(items=ours)
        items[:] = [item for item in items if item not in ours]
    # Computes start without MemLego, and each change costs a restart of nova-compute.
    items.sort(key=lambda item: ("test_mixed" not in item.nodeid, "stock_nova" in item.name))
    # These download packages, which this thread cannot do once it has joined the cloud.
    items.sort(key=lambda item: not re.search("test_(installation|trying)", item.nodeid))


@pytest.fixture(scope="session")
def image_files(request):
    """Being built, in a thread that keeps this machine's network."""
    builders = {"tiny": images.tiny}
    for item in request.session.items:
        if "with_compiler" in item.name:
            builders["debian-compiler"] = lambda: images.debian(compiler=True)
        elif "uefi" in item.name:
            builders["uefi"] = images.tiny_for_uefi
        elif "test_fio" in item.name:
            builders["fio"] = lambda: images.tiny(with_fio=True)
        elif "test_debian" in item.nodeid:
            builders["debian"] = images.debian
    with ThreadPoolExecutor(1) as thread:
        yield {name: thread.submit(build) for name, build in builders.items()}


@pytest.fixture(scope="session")
def own_cloud(request, image_files):
    if FOREIGN_CLOUD:
        yield None
        return
    with ExitStack() as stack:
        kept = os.environ.get("MEMLEGO_TEST_CLOUD")
        marks = {mark.name for item in request.session.items for mark in item.iter_markers()}
        new = clouds.running(full="full" in marks, cells="cells" in marks)
        running = clouds.Cloud(Path(kept)) if kept else stack.enter_context(new)
        running.join()
        yield running


@pytest.fixture(scope="session")
def session_rig(own_cloud, image_files):
    with Rig(image_files) as rig:
        yield rig


@pytest.fixture
def cloud(own_cloud):
    return own_cloud


@pytest.fixture
def bare_rig(session_rig, own_cloud):
    """With the computes as the last test left them."""
    yield session_rig
    session_rig.delete_servers()
    for compute in own_cloud.computes if own_cloud else ():
        assert "Traceback" not in compute.log("memlego-agent")
        until(lambda each=compute: not each.leftovers(), "no leftovers", 30, compute.leftovers)


@pytest.fixture
def rig(bare_rig, own_cloud):
    """With MemLego on every compute."""
    if own_cloud:
        own_cloud.set_up(True, True)
    return bare_rig
