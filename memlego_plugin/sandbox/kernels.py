# SPDX-License-Identifier: Apache-2.0
"""The distribution's kernels, unpacked into the cache and never installed."""

import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from memlego_plugin.errors import MemLegoError
from memlego_plugin.sandbox import cache, tools

SERIES = ("6.1", "6.12")
SOURCES = Path(__file__).parents[2] / "agent"


@dataclass(frozen=True)
class Kernel:
    release: str
    root: Path
    """Has the packages' files."""

    @property
    def vmlinuz(self) -> Path:
        return self.root / "boot" / f"vmlinuz-{self.release}"

    @property
    def modules(self) -> Path:
        return next(self.root.glob(f"**/lib/modules/{self.release}"))

    def build_module(self, destination: Path, *make_arguments: str) -> None:
        headers = self.root / "usr/src"
        with tempfile.TemporaryDirectory() as scratch:
            for part in ("kmod", "include"):
                shutil.copytree(SOURCES / part, Path(scratch, part))
            tools.run(
                "make",
                f"--directory={next(headers.glob('linux-headers-*-common'))}",
                f"O={headers}/linux-headers-{self.release}",
                f"M={scratch}/kmod",
                "CONFIG_DEBUG_INFO_BTF_MODULES=",
                *make_arguments,
                "--jobs=2",
                "modules",
            )
            tools.run("strip", "--strip-debug", "-o", destination, f"{scratch}/kmod/memlego.ko")


def default_series() -> str:
    """That of the distribution's own kernel."""
    own = _release_behind("linux-image-cloud-amd64") or ""
    return next((series for series in SERIES if own.startswith(f"{series}.")), SERIES[-1])


def fetch(series: str, progress: cache.Progress) -> Kernel:
    def unpack(root: Path) -> None:
        release = _release(series)
        progress(f"Fetching kernel {release}")
        headers = f"linux-headers-{release}"
        helpers = [p for p in _depends(headers) if p.endswith("-common") or "-kbuild-" in p]
        tools.run("apt-get", "download", f"linux-image-{release}", headers, *helpers, cwd=root)
        for package in root.glob("*.deb"):
            tools.run("dpkg-deb", "--extract", package, root)
            package.unlink()

    root = cache.built(f"kernel-{series}", "1", unpack)
    return Kernel(next(root.glob("boot/vmlinuz-*")).name.removeprefix("vmlinuz-"), root)


def _release(series: str) -> str:
    for package in (f"linux-image-{series}-cloud-amd64", "linux-image-cloud-amd64"):
        release = _release_behind(package)
        if release and release.startswith(f"{series}."):
            return release
    raise MemLegoError(
        f"apt offers no cloud kernel {series}: run 'apt-get update' (Debian 12 has all of {SERIES})"
    )


def _release_behind(package: str) -> str | None:
    images = (p for p in _depends(package) if p.startswith("linux-image-"))
    return next((image.removeprefix("linux-image-") for image in images), None)


def _depends(package: str) -> list[str]:
    try:
        listing = tools.run("apt-cache", "depends", package)
    except MemLegoError:
        return []
    return re.findall(r"Depends: (\S+)", listing)
