# SPDX-License-Identifier: Apache-2.0
"""The distribution's kernels, unpacked into the cache and never installed."""

import platform
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import Self

from memlego_plugin import tools
from memlego_plugin.bundle import sources
from memlego_plugin.bundle.sources import Headers
from memlego_plugin.errors import MemLegoError
from memlego_plugin.sandbox import cache, debug_kernel

SERIES = ("6.1", "6.12")
"""Those of this machine's own release of Debian."""
OTHER_SUITES = {"5.10": "bullseye", "newest": "trixie-backports"}
"""Each of these comes with its own compiler."""
DEBUG = "debug"
"""In place of a series: the last, with KASAN and lockdep."""
_BUILD_TOOLS = "base-files,bash,binutils,coreutils,dash,diffutils,findutils,grep,make,mawk,sed"
_BUILD_INSIDE = """
mount --bind "$1" "$0/tmp"; mount --rbind /dev "$0/dev"; mount -t proc none "$0/proc"
shift; exec chroot "$0" "$@"
"""


class ChrootHeaders(Headers):
    """Their scripts and compiler need the libraries of the root that they are in."""

    def build_in_place(self, directory: Path, *make_arguments: str) -> None:
        root, inside = self.directory.parents[2], f"/usr/src/{self.directory.name}"
        make = self.make_command(Path("/tmp", directory.name), f"--directory={inside}")
        script = "sh", "-ec", _BUILD_INSIDE, root, directory.parent
        tools.run("unshare", "--mount", *script, *make, *make_arguments)


@dataclass(frozen=True)
class Kernel:
    release: str
    root: Path
    """Has the packages' files."""

    @classmethod
    def under(cls, root: Path) -> Self:
        return cls(_modules_under(root).name, root)

    @property
    def vmlinuz(self) -> Path:
        in_boot = self.root / "boot" / f"vmlinuz-{self.release}"
        return in_boot if in_boot.exists() else self.modules / "vmlinuz"

    @property
    def modules(self) -> Path:
        return _modules_under(self.root)

    @property
    def headers(self) -> Headers:
        kind = ChrootHeaders if (self.root / "usr/bin/make").exists() else Headers
        return kind(self.root / f"usr/src/linux-headers-{self.release}")


def _modules_under(root: Path) -> Path:
    found = [
        *root.glob("lib/modules/*/modules.order"),
        *root.glob("usr/lib/modules/*/modules.order"),
    ]
    return found[0].parent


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
    if series in OTHER_SUITES:
        return fetch_from_suite(series, "cloud-amd64", progress)
    return Kernel.under(cache.built(f"kernel-{series}", "1", unpack))


def fetch_from_suite(series: str, flavour: str, progress: cache.Progress) -> Kernel:
    def extract(root: Path) -> None:
        suite = OTHER_SUITES[series]
        progress(f"Fetching the kernel of Debian's {suite}, and its compiler")
        own = "Origin: Debian", f"Codename: {platform.freedesktop_os_release()['VERSION_CODENAME']}"
        mirror = tools.run("apt-get", "indextargets", "--format", "$(REPO_URI)", *own).split()[0]
        base = suite.removesuffix("-backports")
        tools.run(
            *("unshare", "--mount", "mmdebstrap", "--variant=extract"),
            f'--aptopt=APT::Default-Release "{suite}"',
            f"--include={_BUILD_TOOLS},linux-image-{flavour},linux-headers-{flavour}",
            base,
            root,
            *(f"deb {mirror} {each} main" for each in {base, suite}),
        )
        (root / "usr/bin/awk").symlink_to("mawk")

    return Kernel.under(cache.built(f"kernel-{series}-{flavour}", "1", extract))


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
