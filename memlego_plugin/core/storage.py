# SPDX-License-Identifier: Apache-2.0
"""The pool and its ledger, for whoever holds the agent's lock."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from memlego_plugin import linux
from memlego_plugin.conf import Settings
from memlego_plugin.errors import UnavailableError
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.pool.ledger import Ledger
from memlego_plugin.pool.pool import Pool

# QEMU must be able to reach its window through the directories that we make.
UMASK = 0o022
_LOCK_WAIT_S = 5.0
_POLL_S = 0.1


class LockedError(UnavailableError):
    """An agent, or a hook that stands in for one, has the pool."""


def _lock_path(settings: Settings) -> Path:
    """A directory, which can be locked on a disk that is full or read-only."""
    with suppress(OSError):
        settings.state_dir.mkdir(mode=0o750, parents=True, exist_ok=True)
        return settings.state_dir
    settings.pool_dir.mkdir(mode=0o711, parents=True, exist_ok=True)
    return settings.pool_dir


def open_pool(settings: Settings) -> Pool:
    ledger = Ledger(settings.ledger_dir)
    return Pool(settings.pool_mb, settings.pool_dir, ledger, domain_xml.window_link)


@contextmanager
def agent_lock(settings: Settings, wait_s: float = _LOCK_WAIT_S) -> Iterator[None]:
    """A hook holds it only for a moment, so waiting a little tells one from an agent."""
    deadline = time.monotonic() + wait_s
    while (fd := linux.try_lock(_lock_path(settings))) is None:
        if time.monotonic() >= deadline:
            raise LockedError(f"another agent is using {settings.state_dir}: stop it first")
        time.sleep(_POLL_S)
    try:
        yield
    finally:
        os.close(fd)
