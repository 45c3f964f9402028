# SPDX-License-Identifier: Apache-2.0
"""Things that take long to build, kept between sandboxes."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from memlego_plugin.bundle import sources

Progress = Callable[[str], None]


def directory() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("MEMLEGO_CACHE_DIR") or Path(base, "memlego")).absolute()


def fingerprint(words: Iterable[str], files: Iterable[Path] = ()) -> str:
    digest = hashlib.sha256("\0".join(words).encode())
    for file in sorted(files):
        digest.update(file.name.encode() + file.read_bytes())
    return digest.hexdigest()[:12]


def built(name: str, version: str, build: Callable[[Path], None]) -> Path:
    """The directory that `build` filled, now or earlier. Other versions are dropped."""
    versions = directory() / name
    versions.mkdir(parents=True, exist_ok=True)
    with (versions / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        result = versions / version
        if not result.exists():
            for old in versions.iterdir():
                if old.is_dir():
                    shutil.rmtree(old)
            draft = versions / "draft"
            draft.mkdir()
            build(draft)
            draft.rename(result)
        return result


def package(name: str) -> Path:
    """A Debian package's files, unpacked and not installed, as installing would start a server."""
    return built(f"package-{name}", "1", lambda root: sources.unpack([name], root))
