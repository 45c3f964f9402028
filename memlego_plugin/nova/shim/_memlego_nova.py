# SPDX-License-Identifier: Apache-2.0
"""Serves nova.virt.memlego, since nova imports compute drivers only from under nova.virt.

nova has no entry point for drivers. A nova/ folder in our wheel would hide an editable nova, and
a link in nova's tree would be a manual step that outlives `pip uninstall`. So a .pth file adds
this finder. It runs as each interpreter starts, and so imports nothing of nova's or of ours.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class DriverFinder:
    """An importlib finder and loader, without importlib.abc, which is slow to import."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name == "nova.virt.memlego":
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        # Where pip has removed MemLego 0.1.0's wheel, it leaves an empty nova/virt behind.
        # That passes for a namespace package, ahead of an editable nova's own finder.
        if name == "nova" and (found := PathFinder.find_spec(name)) and not found.origin:
            later = sys.meta_path[sys.meta_path.index(PathFinder) + 1 :]
            return next(filter(None, (finder.find_spec(name, None) for finder in later)), None)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["MemLegoDriver"] = import_module("memlego_plugin.nova.driver").MemLegoDriver


FINDER = DriverFinder()


def install() -> None:
    # A virtual environment's .pth files are read twice.
    if FINDER not in sys.meta_path:
        sys.meta_path.insert(0, FINDER)
