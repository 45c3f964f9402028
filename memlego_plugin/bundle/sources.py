# SPDX-License-Identifier: Apache-2.0
"""Compiling the guest's C, which is installed along with this package."""

import hashlib
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import Self

from memlego_plugin import tools
from memlego_plugin.errors import InvalidError, MemLegoError

SOURCES = Path(__file__).with_name("agent").resolve()
RELEASE = re.compile(r"[0-9]+\.[0-9]+[A-Za-z0-9._+~-]{0,60}")


@dataclass(frozen=True)
class Module:
    name: str
    directory: str
    dkms_conf: str
    """Both are relative to SOURCES."""


BRICKS = Module("memlego", "kmod", "install/dkms.conf")
VAULT = Module("memlego_vault", "vault/kmod", "vault/dkms.conf")


def module_files(module: Module = BRICKS) -> list[Path]:
    """Relative to SOURCES. What a build in place has left there is not among them."""
    own = SOURCES / module.directory
    files = [own / "Kbuild", *own.rglob("*.[ch]"), *own.parent.glob("include/*/*.h")]
    sources = (file for file in files if ".mod." not in file.name and file.name != "features.h")
    return sorted(file.relative_to(SOURCES) for file in sources)


def module_id() -> str:
    """Differs whenever a module would."""
    files = *module_files(), *module_files(VAULT)
    return hashlib.sha256(b"".join((SOURCES / f).read_bytes() for f in files)).hexdigest()


def copy_module(destination: Path, module: Module = BRICKS) -> None:
    for file in module_files(module):
        (destination / file.parent).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(SOURCES / file, destination / file)


def build_daemon(directory: Path) -> None:
    # make would split a path that has spaces.
    with tempfile.TemporaryDirectory() as scratch:
        tools.run("make", f"--directory={SOURCES / 'daemon'}", f"O={scratch}")
        shutil.copy(Path(scratch, "memlego-guestd"), directory)


def install_library(root: Path, version: str, part: str = "lib") -> None:
    """`part` is "lib" for libmemlego, or "vault" for the package memlego-vault."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = f"O={scratch}", f"DESTDIR={scratch}/root", f"VERSION={version}"
        tools.run("make", f"--directory={SOURCES / part}", *settings, "--jobs=2", "install")
        shutil.copytree(Path(scratch, "root"), root, symlinks=True, dirs_exist_ok=True)


@dataclass(frozen=True)
class Headers:
    """A kernel's build tree, which need not be installed."""

    directory: Path

    @classmethod
    def find(cls, kernel: str, scratch: Path) -> Self:
        """`kernel` is a build tree, or a release whose headers are installed or in apt."""
        if "/" in kernel:
            return cls(Path(kernel).resolve())
        if not RELEASE.fullmatch(kernel):
            raise InvalidError(
                f"--kernel {kernel[:80]!r} is neither a release nor a directory: "
                "give what 'uname -r' prints in the guest"
            )
        if (installed := Path("/lib/modules", kernel, "build")).exists():
            return cls(installed.resolve())
        try:
            unpack(header_packages(kernel), scratch)
        except MemLegoError:
            raise InvalidError(
                f"there are no headers for kernel {kernel} here or in apt: check it against "
                "'uname -r' in the guest, or give the directory of its headers"
            ) from None
        return cls(scratch / f"usr/src/linux-headers-{kernel}")

    @property
    def release(self) -> str:
        try:
            defined = (self.directory / "include/generated/utsrelease.h").read_text()
        except OSError:
            defined = ""
        if not (found := RELEASE.search(defined)):
            raise InvalidError(
                f"{str(self.directory)!r} has no kernel's headers: "
                "give a directory like /usr/src/linux-headers-RELEASE"
            )
        return found[0]

    def build_module(
        self, destination: Path, *make_arguments: str, module: Module = BRICKS
    ) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            copy_module(Path(scratch), module)
            directory = Path(scratch, module.directory)
            self.build_in_place(directory, *make_arguments)
            tools.run("strip", "--strip-debug", "-o", destination, directory / f"{module.name}.ko")

    def build_in_place(self, directory: Path, *make_arguments: str) -> None:
        # Debian's tree refers to its common part by a path that holds only once installed.
        makefile = (self.directory / "Makefile").read_text(errors="replace")[:1000]
        common = re.search(r"/(linux-headers-[^/\s]+-common[^/\s]*)/", makefile)
        tree = self.directory.with_name(common[1]) if common else self.directory
        where = f"--directory={tree}", *[f"O={self.directory}"] * bool(common)
        tools.run(*self.make_command(directory, *where), *make_arguments)

    @staticmethod
    def make_command(module: Path, *where: str) -> tuple[str, ...]:
        return (
            "make",
            *where,
            f"M={module}",
            "CONFIG_DEBUG_INFO_BTF_MODULES=",
            "--jobs=2",
            "modules",
        )


def depends(package: str) -> list[str]:
    try:
        listing = tools.run("apt-cache", "depends", package)
    except MemLegoError:
        return []
    return re.findall(r"Depends: (\S+)", listing)


def header_packages(release: str) -> list[str]:
    headers = f"linux-headers-{release}"
    return [headers, *(p for p in depends(headers) if p.endswith("-common") or "-kbuild-" in p)]


def unpack(packages: list[str], root: Path) -> None:
    """Debian packages' files, without installing them."""
    tools.run("apt-get", "download", *packages, cwd=root)
    for package in root.glob("*.deb"):
        tools.run("dpkg-deb", "--extract", package, root)
        package.unlink()
