# SPDX-License-Identifier: Apache-2.0
"""The bundle's files as a .deb and an RPM, for images that come with them preinstalled."""

import shutil
import tempfile
from pathlib import Path

from memlego_plugin import tools
from memlego_plugin.bundle.archive import VERSION

_SUMMARY = "MemLego's daemon and kernel module, for memory on demand from the host"
# In an image that is being built, systemd does not run and there is nothing to start or stop.
_START = "[ ! -d /run/systemd/system ] || /usr/sbin/memlego-guest start"
_STOP = (
    "{ [ ! -d /run/systemd/system ] || /usr/sbin/memlego-guest stop; } "
    "&& /usr/lib/memlego/module forget && rm -f /etc/modules-load.d/memlego-vault.conf"
)
_CONTROL = f"""\
Package: memlego-guest
Version: {VERSION}
Architecture: amd64
Maintainer: MemLego
Section: admin
Priority: optional
Depends: kmod, systemd, udev
Suggests: dkms
Description: {_SUMMARY}
"""
_SPEC = f"""\
%global __os_install_post %{{nil}}
%global _build_id_links none
%global _binary_payload w9.gzdio
Name: memlego-guest
Version: {VERSION}
Release: 1
Summary: {_SUMMARY}
License: Apache-2.0 AND GPL-2.0-only
AutoReqProv: no
Requires: kmod, systemd
Suggests: dkms

%description
{_SUMMARY}.

%install
cp -a %{{_topdir}}/root/. %{{buildroot}}

%post
{_START}

%preun
[ "$1" != 0 ] || {{ {_STOP}; }}

%files
/usr/include/memlego.h
/usr/lib/libmemlego*
/usr/lib/memlego
/usr/lib/systemd/system/memlego-*
/usr/lib/systemd/system/multi-user.target.wants/memlego-*
/usr/lib/systemd/system-generators/memlego-*
/usr/sbin/memlego-*
/usr/share/man/man3/*memlego*
/usr/share/memlego
/usr/share/pkgconfig/memlego.pc
/usr/src/memlego-{VERSION}
/usr/src/memlego-vault-{VERSION}
"""


def deb(root: Path, directory: Path) -> Path:
    package = directory / f"memlego-guest_{VERSION}_amd64.deb"
    with tempfile.TemporaryDirectory() as scratch:
        tree = shutil.copytree(root, Path(scratch, "root"), symlinks=True)
        control = tree / "DEBIAN"
        control.mkdir()
        control.chmod(0o755)
        (control / "control").write_text(_CONTROL)
        for name, line in (
            ("postinst", f'[ "$1" != configure ] || {_START}'),
            ("prerm", f'[ "$1" != remove ] || {{ {_STOP}; }}'),
        ):
            (control / name).write_text(f"#!/bin/sh\n{line}\n")
            (control / name).chmod(0o755)
        tools.run("dpkg-deb", "--root-owner-group", "--build", tree, package)
    return package


def rpm(root: Path, directory: Path) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(root, Path(scratch, "root"), symlinks=True)
        spec = Path(scratch, "memlego-guest.spec")
        spec.write_text(_SPEC)
        where = (f"--define={macro} {scratch}" for macro in ("_topdir", "_dbpath", "_tmppath"))
        tools.run("rpmbuild", "-bb", "--target=x86_64", *where, spec)
        return Path(shutil.copy(next(Path(scratch).glob("RPMS/*/*.rpm")), directory))
