# SPDX-License-Identifier: Apache-2.0
"""What is in memlego-vault, and programs with and without it. tests/openstack installs it."""

import os
import re
import tarfile

import pytest

from memlego_plugin.bundle import archive
from memlego_plugin.cli.main import main
from tests import release
from tests.guest.rig import run

GUEST, VAULT = archive.GUEST_TREE, archive.VAULT_TREE
PROGRAM = """
#include <errno.h>
#include <memlego.h>
#include <stdio.h>

int main(int argc, char **argv)
{
	(void)argv;
	if (argc == 1)
		return memlego_shm_free(NULL);
	memlego_vault_wipe(64);
	printf("%d %d", memlego_guard_check(), !memlego_dirty_open(-1, 0) && errno == EINVAL);
}
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The packages, and the bundle unpacked."""
    directory = tmp_path_factory.mktemp("bundle")
    assert main(["bundle", "build", f"--dir={directory}", "--deb", "--rpm"]) == 0
    with tarfile.open(directory / archive.NAME) as bundle:
        bundle.extractall(directory)
    return directory


def files(tree):
    return {f"/{path.relative_to(tree)}" for path in tree.rglob("*") if not path.is_dir()}


def compile_program(directory, usr, *libraries):
    program = directory / "program"
    flags = f"-I{usr}/include", f"-L{usr}/lib", "-o", program
    run("cc", *flags, "-xc", "-", "-xnone", *libraries, input=PROGRAM)
    return program


def run_with(built, trees, *command):
    path = ":".join(str(built / tree / "usr/lib") for tree in trees)
    return run(*command, env=os.environ | {"LD_LIBRARY_PATH": path}, check=False)


def test_the_guests_own_package_has_none_of_the_three_tools(built):
    assert not [name for name in files(built / GUEST) if re.search("vault|guard|dirty|seal", name)]
    assert (built / GUEST / "usr/lib/libmemlego.so.0").stat().st_size < 32 << 10
    assert not files(built / GUEST) & files(built / VAULT)


@pytest.mark.parametrize(("name", "tree"), [("memlego-guest", GUEST), ("memlego-vault", VAULT)])
def test_a_deb_and_an_rpm_have_the_same_files_as_the_bundle(built, tmp_path, name, tree):
    run("dpkg-deb", "--extract", next(built.glob(f"{name}_*.deb")), tmp_path / "deb")
    assert files(tmp_path / "deb") == files(built / tree)
    query = "rpm", f"--dbpath={tmp_path}", "--query", "--list", "--package"
    listed = run(*query, next(built.glob(f"{name}-*.rpm"))).stdout.split()
    assert {each for each in listed if not (built / tree / each[1:]).is_dir()} == files(
        built / tree
    )


@pytest.mark.parametrize(
    "against", ["this version", pytest.param("the release", marks=pytest.mark.long)]
)
def test_a_program_needs_the_package_only_for_its_functions(built, tmp_path, against):
    usr = built / GUEST / "usr"
    if against == "the release":
        source, usr = release.unpack(tmp_path / "source"), tmp_path / "usr"
        run("make", "-j2", "-C", source / "agent/lib", f"DESTDIR={tmp_path}", "install")
    program = compile_program(tmp_path, usr, "-lmemlego")

    plain = run_with(built, [GUEST], program)
    assert (plain.returncode, plain.stderr) == (0, "")
    lacking = run_with(built, [GUEST], program, "tools")
    assert (lacking.returncode, lacking.stdout) == (os.EX_SOFTWARE, "")
    assert "run 'sudo memlego-guest vault install'" in lacking.stderr
    assert run_with(built, [GUEST, VAULT], program, "tools").stdout == "0 1"


def test_dlopen_finds_the_packages_functions_in_libmemlego(built):
    script = "import ctypes; print(ctypes.CDLL('libmemlego.so').memlego_guard_check())"
    assert run_with(built, [GUEST, VAULT], "python3", "-c", script).stdout == "0\n"


def test_pkg_config_links_a_static_program(built, tmp_path):
    for tree in (GUEST, VAULT):
        run("cp", "--archive", built / tree / "usr", tmp_path)
    usr = tmp_path / "usr"
    query = f"--with-path={usr}/share/pkgconfig", f"--define-variable=prefix={usr}", "--static"
    libraries = run("pkg-config", *query, "--libs", "memlego-vault").stdout.split()
    assert run(compile_program(tmp_path, usr, "-static", *libraries), "tools").stdout == "0 1"
