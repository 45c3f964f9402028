# SPDX-License-Identifier: Apache-2.0
"""The bundle's files as .debs and RPMs, for images that come with them preinstalled."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from memlego_plugin import tools
from memlego_plugin.bundle.archive import GUEST_TREE, VAULT_TREE, VERSION

# In an image that is being built, systemd does not run and there is nothing to start or stop.
_IF_BOOTED = "[ ! -d /run/systemd/system ] || /usr/sbin/memlego-guest"


@dataclass(frozen=True)
class Package:
    name: str
    tree: str
    summary: str
    before_removal: str
    deb_relations: str
    rpm_relations: str


GUEST = Package(
    "memlego-guest",
    GUEST_TREE,
    "MemLego's daemon and kernel module, for memory on demand from the host",
    f"{{ {_IF_BOOTED} stop; }} && /usr/lib/memlego/module forget "
    "&& rm -f /etc/modules-load.d/memlego-vault.conf",
    "Depends: kmod, systemd, udev\nSuggests: dkms, memlego-vault",
    "Requires: kmod, systemd\nSuggests: dkms, memlego-vault",
)
VAULT = Package(
    "memlego-vault",
    VAULT_TREE,
    "MemLego's vault, guarded allocation and dirty-page tracking",
    "/usr/sbin/memlego-guest vault remove",
    # Its files were memlego-guest's in 0.1.0.
    f"Depends: memlego-guest (= {VERSION})\nReplaces: memlego-guest (<< 0.2.0)",
    f"Requires: memlego-guest = {VERSION}",
)


def deb(package: Package, trees: Path, directory: Path) -> Path:
    file = directory / f"{package.name}_{VERSION}_amd64.deb"
    with tempfile.TemporaryDirectory() as scratch:
        tree = shutil.copytree(trees / package.tree, Path(scratch, "root"), symlinks=True)
        control = tree / "DEBIAN"
        control.mkdir()
        control.chmod(0o755)
        (control / "control").write_text(
            f"Package: {package.name}\nVersion: {VERSION}\nDescription: {package.summary}\n"
            "Architecture: amd64\nMaintainer: MemLego\nSection: admin\nPriority: optional\n"
            f"{package.deb_relations}\n"
        )
        for name, line in (
            ("postinst", f'[ "$1" != configure ] || {_IF_BOOTED} start'),
            ("prerm", f'[ "$1" != remove ] || {{ {package.before_removal}; }}'),
        ):
            (control / name).write_text(f"#!/bin/sh\n{line}\n")
            (control / name).chmod(0o755)
        tools.run("dpkg-deb", "--root-owner-group", "--build", tree, file)
    return file


def rpm(package: Package, trees: Path, directory: Path) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        tree = shutil.copytree(trees / package.tree, Path(scratch, "root"), symlinks=True)
        # The directories that are not ours belong to the system.
        files = "\n".join(
            f"{'%dir ' * path.is_dir()}/{name}"
            for path in tree.rglob("*")
            if "memlego" in (name := str(path.relative_to(tree)))
        )
        spec = Path(scratch, "spec")
        spec.write_text(f"""\
%global __os_install_post %{{nil}}
%global _build_id_links none
%global _binary_payload w9.gzdio
Name: {package.name}
Version: {VERSION}
Release: 1
Summary: {package.summary}
License: Apache-2.0 AND GPL-2.0-only
AutoReqProv: no
{package.rpm_relations}
%description
{package.summary}.
%install
cp -a %{{_topdir}}/root/. %{{buildroot}}
%post
{_IF_BOOTED} start
%preun
[ "$1" != 0 ] || {{ {package.before_removal}; }}
%files
{files}
""")
        where = (f"--define={macro} {scratch}" for macro in ("_topdir", "_dbpath", "_tmppath"))
        tools.run("rpmbuild", "-bb", "--target=x86_64", *where, spec)
        return Path(shutil.copy(next(Path(scratch).glob("RPMS/*/*.rpm")), directory))
