# SPDX-License-Identifier: Apache-2.0
"""The bundle: one tar archive with a tree of files for each guest package, and their installer."""

import fnmatch
import io
import shlex
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

from memlego_plugin.bundle import sources
from memlego_plugin.bundle.sources import SOURCES, Headers
from memlego_plugin.errors import InvalidError

NAME = "bundle.tar.gz"
MAX_BYTES = 16 << 20
VERSION = version("memlego")
GUEST_TREE, VAULT_TREE = "root", "vault"

_LIB = "usr/lib/memlego"
_UNITS = ("memlego-guestd.service", "memlego-module.service")
_SCRIPTS = {
    "memlego-guest": "usr/sbin",
    "bootstrap": _LIB,
    "module": _LIB,
    "memlego-generator": "usr/lib/systemd/system-generators",
}


def lay_out(
    trees: Path, kernels: Sequence[str], earlier: Path, progress: Callable[[str], None]
) -> list[str]:
    """Put the packages' trees under `trees`, and return the releases that have a module.

    Those in the `earlier` bundle are kept if they were built from the same sources.
    """
    root, vault = trees / GUEST_TREE, trees / VAULT_TREE
    modules, units = root / _LIB / "modules", root / "usr/lib/systemd/system"
    for directory in (modules, units / "multi-user.target.wants"):
        directory.mkdir(parents=True)
    _keep_modules(earlier, modules, progress)
    for kernel in kernels:
        with tempfile.TemporaryDirectory() as scratch:
            headers = Headers.find(kernel.strip(), Path(scratch))
            progress(f"Building the module for {headers.release}")
            headers.build_module(modules / f"{headers.release}.ko")

    for script, directory_name in _SCRIPTS.items():
        (root / directory_name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(SOURCES / "install" / script, root / directory_name / script)
    for unit in _UNITS:
        shutil.copyfile(SOURCES / "install" / unit, units / unit)
        (units / "multi-user.target.wants" / unit).symlink_to(f"../{unit}")
    sources.build_daemon(root / "usr/sbin")
    for tree, library, module in ((root, "lib", sources.BRICKS), (vault, "vault", sources.VAULT)):
        sources.install_library(tree, VERSION, library)
        dkms_tree = tree / f"usr/src/{module.name.replace('_', '-')}-{VERSION}"
        sources.copy_module(dkms_tree, module)
        dkms_conf = (SOURCES / module.dkms_conf).read_text()
        (dkms_tree / "dkms.conf").write_text(dkms_conf.replace("@VERSION@", VERSION))
    (root / _LIB / "version").write_text(f"{VERSION}\n")
    (root / _LIB / "source-id").write_text(f"{sources.module_id()}\n")

    for path in trees.rglob("*"):
        if not path.is_symlink():
            runs = path.is_dir() or path.name in (*_SCRIPTS, "memlego-guestd", "memlego-dirty")
            path.chmod(0o755 if runs else 0o644)
    return sorted(module.stem for module in modules.iterdir())


def write(trees: Path, bundle: Path) -> None:
    """The agent sees the old bundle or the new one, never a part."""
    draft = bundle.with_suffix(".new")
    try:
        with tarfile.open(draft, "w:gz") as archive:
            archive.add(SOURCES / "install/install", "install", filter=_as_root)
            for tree in (GUEST_TREE, VAULT_TREE):
                archive.add(trees / tree, tree, filter=_as_root)
        if (size := draft.stat().st_size) > MAX_BYTES:
            raise InvalidError(
                f"the bundle would have {size} bytes, over the {MAX_BYTES} allowed: "
                f"delete {bundle}, and build it with only the kernels that are in use"
            )
        draft.replace(bundle)
    finally:
        draft.unlink(missing_ok=True)


def refusal(reason: str, final: bool) -> bytes:
    """A bundle that only says why there is none. Unless that is `final`, guests ask again."""
    script = f"echo {shlex.quote(f'memlego: not installed, as {reason}')} >&2\n"
    script += f"exit {int(not final)}\n"
    member, packed = tarfile.TarInfo("install"), io.BytesIO()
    member.size = len(script.encode())
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(script.encode()))
    return packed.getvalue()


def _keep_modules(earlier: Path, modules: Path, progress: Callable[[str], None]) -> None:
    try:
        with tarfile.open(earlier) as archive:
            files = {
                m.name: f.read() for m in archive if m.isfile() and (f := archive.extractfile(m))
            }
    except (OSError, EOFError, tarfile.TarError):
        return
    same = sources.module_id().encode() in files.get(f"{GUEST_TREE}/{_LIB}/source-id", b"")
    for name in fnmatch.filter(files, f"{GUEST_TREE}/{_LIB}/modules/*"):
        if same:
            (modules / Path(name).name).write_bytes(files[name])
        else:
            progress(f"The module for {Path(name).stem} is out of date, and is dropped")


def _as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    return member
