# SPDX-License-Identifier: Apache-2.0
"""Static analysis of the C. Any finding fails the build."""

import re

import pytest

from memlego_plugin import tools
from memlego_plugin.bundle import sources
from memlego_plugin.bundle.sources import SOURCES
from memlego_plugin.sandbox import kernels
from tests import host_module


@pytest.mark.parametrize("series", kernels.SERIES)
def test_the_modules_are_clean_under_extra_warnings_and_sparse(series, tmp_path):
    strict = "W=1", "C=1", f"CHECK={tools.find('sparse')}", "CF=-Wsparse-error"
    kernel = kernels.fetch(series, print)
    kernel.headers.build_module(tmp_path / "memlego.ko", *strict)
    kernel.headers.build_module(tmp_path / "vault.ko", *strict, module=sources.VAULT)
    for module in (*tmp_path.glob("*.ko"), host_module.build(kernel, tmp_path / "host", *strict)):
        assert tools.run("modinfo", "--field=vermagic", module).startswith(kernel.release)


@pytest.mark.long
@pytest.mark.parametrize("series", kernels.OTHER_SUITES)
def test_the_modules_build_for_other_suites_with_their_own_compilers(series, tmp_path):
    kernel = kernels.fetch(series, print)
    kernel.headers.build_module(tmp_path / "memlego.ko", "W=1")
    kernel.headers.build_module(tmp_path / "vault.ko", "W=1", module=sources.VAULT)
    host = [] if series == "5.10" else [host_module.build(kernel, tmp_path / "host", "W=1")]
    for module in (*tmp_path.glob("*.ko"), *host):
        assert tools.run("modinfo", "--field=vermagic", module).startswith(kernel.release)


def test_no_module_goes_by_the_kernels_version():
    files = [*SOURCES.rglob("*.[ch]"), *host_module.SOURCES.glob("*.[ch]")]
    assert [file for file in files if "LINUX_VERSION_CODE" in file.read_text()] == []


@pytest.mark.long
@pytest.mark.parametrize("series", kernels.SERIES)
def test_dkms_builds_the_host_module(series, tmp_path):
    kernel = kernels.fetch(series, print)
    sources.unpack(["dkms"], tmp_path)
    # In a namespace where the kernel's headers look installed, and all else is scratch.
    script = """
        mount -t overlay -o "lowerdir=$1/usr:$2/usr:/usr" none /usr
        mount -t tmpfs none /var/lib
        mkdir /var/lib/dkms /var/lib/src
        options="--sourcetree /var/lib/src -k $3 --kernelsourcedir /usr/src/linux-headers-$3"
        dkms add $options "$4" >&2
        dkms build $options memlegofs/1 >&2 || cat /var/lib/dkms/*/1/build/make.log >&2
        modinfo --field=vermagic /var/lib/dkms/memlegofs/1/"$3"/*/module/memlegofs.ko*
    """
    words = "-", tmp_path, kernel.root, kernel.release, host_module.SOURCES
    assert tools.run("unshare", "--mount", "sh", "-ec", script, *words).startswith(kernel.release)


def test_the_libraries_are_clean_under_the_analyzer_and_export_only_their_headers(tmp_path):
    def functions(pattern):
        text = "".join(file.read_text() for file in SOURCES.glob(pattern))
        return set(re.findall(r"(_*memlego_\w+)\((?!3)", text))

    def exports(part, library):
        tools.run("make", "-j2", "-C", SOURCES / part, f"O={tmp_path}", "CFLAGS=-O2 -fanalyzer")
        return set(tools.run("nm", "-D", "--defined-only", "-j", tmp_path / library).split())

    public = functions("lib/memlego.h") | functions("vault/runtime/abi.h")
    optional = {name for name in public if not re.match("memlego_(shm|channel)_", name)}
    assert exports("lib", "libmemlego.so.0") == public
    assert exports("vault", "libmemlego-vault.so.0") == optional | functions("lib/segment.h")
    assert functions("*/*.3") == functions("lib/memlego.h")


def test_the_daemon_is_clean_under_the_analyzer_and_is_static_and_small(tmp_path):
    tools.run("make", "-C", SOURCES / "daemon", f"O={tmp_path}", "CFLAGS=-O2 -fanalyzer")
    daemon = tmp_path / "memlego-guestd"
    assert "INTERP" not in tools.run("readelf", "--program-headers", daemon)
    assert daemon.stat().st_size < 2 << 20
