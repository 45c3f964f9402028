# SPDX-License-Identifier: Apache-2.0
"""The demo, away from the checkout."""

from pathlib import Path

import pytest

from tests import distribution


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy(tmp_path, source):
    repository = distribution.repository(tmp_path / "repository")
    environment = distribution.Environment(tmp_path / "venv")
    if source == "wheel":
        url = distribution.build(repository)[1].as_uri()
    else:
        url = f"git+{repository.as_uri()}"
    environment.pip("install", "pip")
    environment.run("pip", "install", f"memlego[sandbox] @ {url}")
    files = Path(environment.run("memlego", "files").stdout.strip())
    assert files.is_relative_to(environment.directory)
    assert (files / "host-module/dkms.conf").exists()
    assert "Work done by the slowest guest" in environment.run("memlego", "demo").stdout
    assert (environment.directory / "memlego-demo.png").read_bytes().startswith(b"\x89PNG")
