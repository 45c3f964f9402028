# SPDX-License-Identifier: Apache-2.0
"""memlego-agent and memlego-hook, which pip installs with or without their extra."""

import sys
from functools import partial
from importlib import import_module

from memlego_plugin.errors import MissingExtraError, needs_extra


def _launch(program: str, module_name: str) -> int:
    try:
        with needs_extra("agent"):
            module = import_module(module_name)
    except MissingExtraError as error:
        print(f"{program}: {error}", file=sys.stderr)
        return 1
    return int(module.main())


agent = partial(_launch, "memlego-agent", "memlego_plugin.service.main")
hook = partial(_launch, "memlego-hook", "memlego_plugin.hooks.qemu")
