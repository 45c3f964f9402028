# SPDX-License-Identifier: Apache-2.0
"""The sdist and the wheel, away from the checkout."""

import os
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.guest.rig import run

ROOT = Path(__file__).parents[2]
# Where each tree of the checkout is in the wheel.
TREES = {
    "agent": "memlego_plugin/bundle/agent",
    "etc": "memlego_plugin/files/etc",
    "host-module": "memlego_plugin/files/host-module",
    "memlego_plugin/nova/shim": "nova/virt/memlego",
    "memlego_plugin": "memlego_plugin",
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, with nothing that git ignores."""
    home = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-coz", "--exclude-standard", cwd=ROOT).stdout.split("\0"):
        if name and name != ".venv" and os.path.lexists(ROOT / name):
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, home / name, follow_symlinks=False)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for words in (["init"], ["add", "."], [*author, "commit", "--message=all"]):
        run("git", *words, cwd=home)
    return home


@pytest.fixture(scope="module")
def dist(repository, tmp_path_factory):
    """The wheel is made from the sdist."""
    directory = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--installer=uv", "--outdir", directory, cwd=repository)
    return directory


def test_the_wheel_and_the_sdist_have_every_source(repository, dist):
    wanted = set()
    for name in run("git", "ls-files", cwd=repository).stdout.splitlines():
        tree = next((tree for tree in TREES if name.startswith(f"{tree}/")), None)
        if tree and not (repository / name).is_symlink():
            wanted.add(name.replace(tree, TREES[tree], 1))
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        assert any(name.endswith("/docs/operator/install-libvirt.md") for name in sdist.getnames())


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy(repository, dist, tmp_path, source):
    away = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    run(sys.executable, "-m", "venv", "venv", **away)
    package = next(dist.glob("*.whl")) if source == "wheel" else f"git+{repository.as_uri()}"
    run("venv/bin/pip", "install", package, **away)
    files = Path(run("venv/bin/memlego", "files", **away).stdout.strip())
    assert files.is_relative_to(tmp_path)
    assert (files / "host-module/dkms.conf").exists()
    assert "times as many operations" in run("venv/bin/memlego", "demo", **away).stdout
    assert (tmp_path / "memlego-demo.png").read_bytes().startswith(b"\x89PNG")
