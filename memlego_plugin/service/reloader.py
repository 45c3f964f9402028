# SPDX-License-Identifier: Apache-2.0
"""Taking up a changed configuration file, or refusing all of it."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import fields, replace

from memlego_plugin.conf import Settings
from memlego_plugin.core import accounting, commitments
from memlego_plugin.core.state import HostState
from memlego_plugin.errors import MemLegoError
from memlego_plugin.policy import admission

LOG = logging.getLogger(__name__)

_RELOADED = ("pool_mb", "preset", "tuning", "prefetch")


async def reload(host: HostState, read: Callable[[], Settings]) -> None:
    try:
        found = await asyncio.to_thread(read)
        await host.complete.wait()
        async with host.admissions:
            settings = replace(host.settings, **{key: getattr(found, key) for key in _RELOADED})
            if settings.pool_mb > host.settings.pool_mb:
                room = replace(commitments.capacity(host), pool_mb=settings.pool_mb)
                admission.check_budget(room, list(commitments.by_guest(host).values()))
            host.settings = settings
    except (MemLegoError, OSError) as error:
        host.health.reload_error = str(error)
        LOG.error("The configuration stays as it was: %s", error)
        host.events.add(None, "settings", f"a new configuration was refused: {error}")
        return
    host.health.reload_error = None
    host.health.awaiting_restart = differences(settings, found)
    if names := ", ".join(host.health.awaiting_restart):
        LOG.warning("These settings change only when the agent is restarted: %s", names)
    host.events.tell(None, "settings", f"it has read its configuration again: {summary(settings)}")
    accounting.fit_pool(host)
    host.note_change(urgent=True)


def differences(one: Settings, other: Settings) -> list[str]:
    return [f.name for f in fields(Settings) if getattr(one, f.name) != getattr(other, f.name)]


def summary(settings: Settings) -> str:
    pool = "observing only" if settings.observes else f"pool {settings.pool_mb} MiB"
    return f"budget {settings.budget_mb} MiB, {pool}, preset {settings.preset}"
