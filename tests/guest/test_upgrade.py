# SPDX-License-Identifier: Apache-2.0
"""A host that an earlier release has set up, with that release's daemon and module in its guest."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from memlego_plugin.sandbox import cache, files, image, kernels
from memlego_plugin.sandbox.load import Load
from tests.guest.rig import Rig, run

pytestmark = pytest.mark.long

# The commit, and the bricks that its daemon has.
EARLIER = {
    "27aacba": ["balloon", "swap"],
    "e5cb09a": ["balloon", "demand", "swap"],
    "ee16bf2": ["balloon", "demand", "swap"],
}
GUEST = "g:ram_mb=256,min_mb=160,swap_mb=64,swap_disk_mb=384"
DATA_MB = 260
# libvirt empties the hook's environment, so the interpreter itself must find the earlier release.
PYTHON = '#!/bin/sh\nPYTHONPATH="${{0%/*}}" exec "{}" "$@"\n'
MAIN = """
import os, sys, memlego_plugin.cli.main as m
sys.executable = os.path.abspath("python")
sys.exit(m.main())
"""


@pytest.fixture(params=EARLIER)
def release(request):
    return request.param


@pytest.fixture
def rig(release):
    image.build(kernels.default_series(), print)
    with tempfile.TemporaryDirectory(prefix="memlego-upgrade-", dir="/var/tmp") as directory:
        home = Path(directory)
        run("git", "-C", Path(__file__).parents[2], "archive", "-o", home / "tar", release)
        run("tar", "-xf", "tar", cwd=home)
        # Its own cache, or its image would push ours out.
        (home / "cache").mkdir()
        shared = (
            cache.directory() / name for name in ("debian", f"kernel-{kernels.default_series()}")
        )
        run("cp", "--archive", *shared, home / "cache")
        (home / "python").write_text(PYTHON.format(sys.executable))
        (home / "python").chmod(0o755)
        theirs = os.environ | {"MEMLEGO_CACHE_DIR": str(home / "cache")}
        rig = Rig(home / "box")
        words = "sandbox", "up", "--dir=box", "--budget-mb=512", "--pool-mb=64", f"--guest={GUEST}"
        try:
            run(home / "python", "-c", MAIN, *words, cwd=home, env=theirs)
            assert "shortfall" not in rig.status()["host"]
            yield rig
        finally:
            rig.down()


def test_the_agent_is_upgraded_under_a_guest_that_swaps(rig, release):
    qemu = rig.qemu("g")
    with Load(rig, "g") as load:
        load.do(f"resize {DATA_MB}")
        rig.swap_until("g", load, 30)
        assert rig.cli("top").stdout
        load.begin("touch 10")
        rig.kill(rig.paths.agent_pid)
        files.write_hook(rig.paths)
        rig.start_agent()
        load.finish()
        rig.until_bricks("g", *EARLIER[release])
        assert "shortfall" in rig.status()["host"]
        assert load.do("verify").count == DATA_MB * 256
        rig.virsh("dump", "--live", "g", "/run/guests/g/dump")
        assert rig.qemu("g") == qemu

        # The earlier release's save guard would refuse this.
        rig.virsh("managedsave", "g")
        rig.virsh("start", "g")
        qemu = rig.qemu("g")
        assert load.do("verify").count == DATA_MB * 256

        load.do("resize 0")
        rig.until_guest("g", lambda guest: guest["swap_mb"] < 24)
        load.do(f"resize {DATA_MB}")
        rig.swap_until("g", load, 30)
        assert "g has plain RAM and disk" in rig.cli("drain").stdout
        assert load.do("verify").count == DATA_MB * 256
    assert rig.qemu("g") == qemu
    rig.check_logs("g")
