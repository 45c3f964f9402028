# SPDX-License-Identifier: Apache-2.0
"""The distribution's kernels, unpacked into the cache and never installed."""

from dataclasses import dataclass
from pathlib import Path

from typing_extensions import Self

from memlego_plugin.bundle import sources
from memlego_plugin.bundle.sources import Headers
from memlego_plugin.errors import MemLegoError
from memlego_plugin.sandbox import cache, debug_kernel

SERIES = ("6.1", "6.12")
DEBUG = "debug"
"""In place of a series: the last, with KASAN and lockdep."""


@dataclass(frozen=True)
class Kernel:
    release: str
    root: Path
    """Has the packages' files."""

    @classmethod
    def under(cls, root: Path) -> Self:
        return cls(next(root.glob("boot/vmlinuz-*")).name.removeprefix("vmlinuz-"), root)

    @property
    def vmlinuz(self) -> Path:
        return self.root / "boot" / f"vmlinuz-{self.release}"

    @property
    def modules(self) -> Path:
        return next(self.root.glob(f"**/lib/modules/{self.release}"))

    @property
    def headers(self) -> Headers:
        return Headers(self.root / f"usr/src/linux-headers-{self.release}")


def default_series() -> str:
    """That of the distribution's own kernel."""
    own = _release_behind("linux-image-cloud-amd64") or ""
    return next((series for series in SERIES if own.startswith(f"{series}.")), SERIES[-1])


def fetch(series: str, progress: cache.Progress) -> Kernel:
    def compile_(root: Path) -> None:
        progress("Compiling a kernel with KASAN and lockdep, which takes two cores ten minutes")
        debug_kernel.build(SERIES[-1], root)

    def unpack(root: Path) -> None:
        release = latest_release(series)
        progress(f"Fetching kernel {release}")
        sources.unpack([f"linux-image-{release}", *sources.header_packages(release)], root)

    if series == DEBUG:
        version = cache.fingerprint([], [debug_kernel.CONFIG])
        return Kernel.under(cache.built("kernel-debug", version, compile_))
    return Kernel.under(cache.built(f"kernel-{series}", "1", unpack))


def latest_release(series: str, flavour: str = "cloud-amd64") -> str:
    for package in (f"linux-image-{series}-{flavour}", f"linux-image-{flavour}"):
        release = _release_behind(package)
        if release and release.startswith(f"{series}."):
            return release
    raise MemLegoError(
        f"apt offers no kernel {series}-{flavour}: run 'apt-get update' "
        f"(Debian 12 has all of {SERIES})"
    )


def _release_behind(package: str) -> str | None:
    images = (p for p in sources.depends(package) if p.startswith("linux-image-"))
    return next((image.removeprefix("linux-image-") for image in images), None)
