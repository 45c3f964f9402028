# SPDX-License-Identifier: Apache-2.0
"""The driver against nova's real classes, and as an operator installs it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nova
import pytest
from nova import version
from nova.virt.libvirt.driver import LibvirtDriver

from memlego_plugin.errors import InvalidError
from memlego_plugin.nova import compat
from memlego_plugin.nova.driver import MemLegoDriver

ROOT = Path(__file__).parents[2]


def test_every_override_is_checked_and_fits_this_nova(caplog):
    compat.check(MemLegoDriver, LibvirtDriver, version.version_string())
    assert not caplog.text
    for name, method in vars(MemLegoDriver).items():
        if callable(method) and not name.startswith("__") and hasattr(LibvirtDriver, name):
            assert method.overrides, name


def test_an_untested_nova_gets_a_warning_and_one_that_does_not_fit_an_error(caplog):
    compat.check(MemLegoDriver, LibvirtDriver, "99.0.0")
    assert "this is 99.0.0" in caplog.text

    class Changed(LibvirtDriver):
        def suspend(self, instance): ...

    class Gone(LibvirtDriver):
        _soft_reboot = None

    for base, complaint in ((Changed, "suspend takes"), (Gone, "_soft_reboot is gone")):
        with pytest.raises(InvalidError, match=complaint):
            compat.check(MemLegoDriver, base, "99.0.0")


def test_a_wheel_beside_nova_has_the_driver_and_can_build_a_bundle(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("memlego_plugin", "agent", "etc", "host-module", "LICENSES"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in ("README.md", "setup.cfg", "pyproject.toml"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    site.mkdir()
    subprocess.run(["cp", "-R", "--symbolic-link", Path(nova.__file__).parent, site], check=True)
    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    modules = {p.relative_to(ROOT) for p in ROOT.glob("memlego_plugin/**/*.py")}
    missing = {str(module) for module in modules if not (site / module).exists()}
    assert missing == {"memlego_plugin/nova/shim/__init__.py"}

    script = f"""
from nova import objects; objects.register_all()
import nova.virt.memlego as shim
from memlego_plugin.bundle import sources
from memlego_plugin.cli.main import main
assert shim.__file__.startswith({str(site)!r}) and shim.MemLegoDriver
assert sources.SOURCES.is_relative_to({str(site)!r})
raise SystemExit(main(["bundle", "build", "--dir=out", "--deb", "--rpm"]))
"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert {file.suffix for file in (tmp_path / "out").iterdir()} == {".gz", ".deb", ".rpm"}
