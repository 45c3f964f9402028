# SPDX-License-Identifier: Apache-2.0
"""The pool and its ledger, for whoever holds the agent's lock."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from memlego_plugin import linux
from memlego_plugin.conf import Settings
from memlego_plugin.errors import UnavailableError
from memlego_plugin.host import domain_xml
from memlego_plugin.pool.ledger import Ledger
from memlego_plugin.pool.pool import Pool
from memlego_plugin.service.client import TIMEOUT_S, AgentDownError, Client

# QEMU must be able to reach its window through the directories that we make.
UMASK = 0o022
_LOCK_WAIT_S = 5.0
_POLL_S = 0.1


def _lock_path(settings: Settings) -> Path:
    settings.state_dir.mkdir(mode=0o750, parents=True, exist_ok=True)
    return settings.state_dir / "agent.lock"


def open_pool(settings: Settings) -> Pool:
    ledger = Ledger(settings.ledger_dir)
    return Pool(settings.pool_mb, settings.pool_dir, ledger, domain_xml.window_link)


@contextmanager
def agent_lock(settings: Settings, wait_s: float = _LOCK_WAIT_S) -> Iterator[None]:
    """A helper holds it only for a moment, so waiting a little tells one from an agent."""
    deadline = time.monotonic() + wait_s
    while (fd := linux.try_lock(_lock_path(settings))) is None:
        if time.monotonic() >= deadline:
            raise UnavailableError(f"another agent is using {settings.state_dir}: stop it first")
        time.sleep(_POLL_S)
    try:
        yield
    finally:
        os.close(fd)


def ask_or_stand_in(
    settings: Settings, method: str, stand_in: Callable[[Pool], None], **params: object
) -> None:
    """Call the agent. If there is none, do the least that keeps the guest alive."""
    client = Client(settings.socket, settings.make_room_timeout_s + TIMEOUT_S)
    deadline = time.monotonic() + TIMEOUT_S
    while True:
        try:
            client.call(method, **params)
            return
        except AgentDownError:
            if time.monotonic() > deadline:
                raise
        try:
            with agent_lock(settings, wait_s=0):
                stand_in(open_pool(settings))
                return
        except UnavailableError:
            # An agent is starting up, or another helper is standing in.
            time.sleep(_POLL_S)
