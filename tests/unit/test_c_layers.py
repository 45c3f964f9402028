# SPDX-License-Identifier: Apache-2.0
"""The layers of the guest's module and daemon, checked on the symbols of their objects.

A part is a folder, or a file at the top. Any folder that is not a shared layer is a brick.
"""

import graphlib
import re
import shutil
from pathlib import Path

import pytest

from memlego_plugin import tools
from memlego_plugin.bundle import sources
from memlego_plugin.bundle.sources import SOURCES
from memlego_plugin.sandbox import kernels

BRICK = "any brick"
LAYERS = ("core", "region", BRICK, "control.c", "main.c")
"""A part may use only those that come before its own."""
COMPAT = ("compat", "features.c")
FRAMES = Path("core/frame.h")
"""The part of the daemon's core that parsers need, which are fuzzed without the rest."""
_MADE = re.compile(r"\.mod|^(probes|features)\.")
"""By Kbuild, or for it."""


def part(file):
    return file.parts[0].replace(".h", ".c")


def level(file):
    return LAYERS.index(part(file) if part(file) in LAYERS else BRICK)


def files(root, pattern):
    return sorted(f.relative_to(root) for f in root.rglob(pattern) if not _MADE.search(f.name))


def references(root):
    """(user, symbol, definer) for each symbol that one file takes from another."""

    def symbols(file, *options):
        return tools.run("nm", "-j", *options, root / file.with_suffix(".o")).split()

    compiled = files(root, "*.c")
    definers = {s: f for f in compiled for s in symbols(f, "--defined-only", "--extern-only")}
    return [(f, s, definers[s]) for f in compiled for s in symbols(f, "-u") if s in definers]


def includes(root):
    """Inline functions and structures leave no symbol."""
    for file in files(root, "*.[ch]"):
        for name in re.findall(r'^#include "(.*)"', (root / file).read_text(), re.MULTILINE):
            beside = (root / file.parent / name).resolve()
            yield file, beside.relative_to(root.resolve()) if beside.exists() else Path(name)


def circles(used):
    sorter = graphlib.TopologicalSorter()
    for user, _, definer in used:
        sorter.add(user, definer)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        yield f"a circle: {', '.join(sorted(set(map(str, error.args[1]))))}"


def violations(root, is_public):
    used = references(root)
    assert used, f"no file in {root} uses another"
    yield from circles(used)
    for user, symbol, definer in used:
        if part(user) == part(definer):
            continue
        if level(definer) >= level(user):
            yield f"{user} uses {symbol} of {definer}, which is not below it"
        elif not is_public(root, symbol, definer):
            yield f"{user} uses {symbol}, which is private to {part(definer)}"
    for user, header in includes(root):
        if part(user) == part(header) or part(header) in COMPAT:
            continue
        if level(header) >= level(user):
            yield f"{user} includes {header}, which is not below it"
        elif header not in (public_header(header), FRAMES):
            yield f"{user} includes {header}, which is private to {part(header)}"


def public_header(file):
    return Path(part(file), f"{part(file)}.h") if file.parent.name else file.with_suffix(".h")


def is_in_public_header(root, symbol, definer):
    return re.search(rf"\b{symbol}\b", (root / public_header(definer)).read_text())


def module_violations(root):
    return set(violations(root, is_in_public_header))


def daemon_violations(root):
    def is_public(_root, symbol, definer):
        return part(definer) == "core" or symbol == f"{part(definer)}_brick"

    for file in files(root, "*.c"):
        flags = "-D_GNU_SOURCE", f"-I{root}", f"-I{SOURCES}/include"
        if not (root / file.with_suffix(".o")).exists():
            tools.run("cc", *flags, "-c", "-o", root / file.with_suffix(".o"), root / file)
    return set(violations(root, is_public))


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    return shutil.copytree(SOURCES / "daemon", tmp_path_factory.mktemp("layers") / "daemon")


def test_the_modules_parts_and_files_call_one_way(tmp_path):
    sources.copy_module(tmp_path)
    root = tmp_path / sources.BRICKS.directory
    kernels.fetch(kernels.SERIES[0], print).headers.build_in_place(root)
    assert module_violations(root) == set()

    started = {symbol for user, symbol, _ in references(root) if user == Path("main.c")}
    parts = {part(file).removesuffix(".c") for file in files(root, "*.c")} - {"main"}
    assert started == {f"memlego_{name}_{step}" for name in parts for step in ("init", "exit")}


def test_the_probes_find_the_same_on_a_kernel_that_silences_warnings(tmp_path):
    def features(name, *flags):
        root = shutil.copytree(SOURCES / "kmod", tmp_path / name)
        kbuild = root / "Kbuild"
        kbuild.write_text(f"{kbuild.read_text()}obj-m :=\nalways-y := features.h\n")
        kernels.fetch(kernels.SERIES[0], print).headers.build_in_place(root, *flags)
        return (root / "features.h").read_text()

    usual = features("usual")
    assert "HAVE_RW_PAGE" in usual
    assert features("silent", "KCFLAGS=-w") == usual


def test_the_daemons_parts_and_files_call_one_way(daemon):
    assert daemon_violations(daemon) == set()

    listed = {symbol for user, symbol, _ in references(daemon) if user == Path("main.c")}
    bricks = {part(file) for file in files(daemon, "*.c") if LAYERS[level(file)] == BRICK}
    assert {f"{name}_brick" for name in bricks} <= listed


def calls(symbol):
    return f'extern char other __asm__("{symbol}"); void *uses_other = &other;'


@pytest.mark.parametrize(
    ("file", "addition", "expected"),
    [
        ("swap/swaps.c", calls("takeover_run"), "a circle: swap/swaps.c, swap/takeover.c"),
        (
            "pipe/pipe.c",
            calls("swaps_read"),
            "pipe/pipe.c uses swaps_read of swap/swaps.c, which is not below it",
        ),
        (
            "core/events.c",
            calls("disk_address"),
            "core/events.c uses disk_address of cache/disk_address.c, which is not below it",
        ),
        ("main.c", calls("swaps_read"), "main.c uses swaps_read, which is private to swap"),
        (
            "pipe/pipe.c",
            '#include "../swap/swap.h"',
            "pipe/pipe.c includes swap/swap.h, which is not below it",
        ),
        (
            "main.c",
            '#include "swap/messages.h"',
            "main.c includes swap/messages.h, which is private to swap",
        ),
    ],
    ids=["circle", "sideways", "upward", "private", "sideways header", "private header"],
)
def test_a_broken_rule_is_found(daemon, tmp_path, file, addition, expected):
    root = shutil.copytree(daemon, tmp_path / "daemon")
    (root / file).write_text(f"{(root / file).read_text()}{addition}\n")
    (root / file).with_suffix(".o").unlink(missing_ok=True)
    assert daemon_violations(root) == {expected}
