# SPDX-License-Identifier: Apache-2.0
"""The agent's parts, joined up on one event loop."""

import asyncio
import logging
import queue
import socket
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from memlego_plugin.api import rpc, server
from memlego_plugin.api.handlers import Handlers
from memlego_plugin.api.notifier import Notifier
from memlego_plugin.api.peers import Peers
from memlego_plugin.conf import Settings
from memlego_plugin.core.log_once import LogOnce
from memlego_plugin.core.loops import balancer
from memlego_plugin.core.loops.enforcer import Enforcer
from memlego_plugin.core.loops.inventory import Inventory
from memlego_plugin.core.loops.trimmer import Trimmer
from memlego_plugin.core.state import HostState
from memlego_plugin.core.tasks import Loop, Tasks
from memlego_plugin.pool.pool import Pool
from memlego_plugin.service import reloader
from memlego_plugin.service.bricks import BRICKS
from memlego_plugin.telemetry import metrics
from memlego_plugin.telemetry.alerts import Alerts, Notify
from memlego_plugin.telemetry.recorder import Recorder

LOG = logging.getLogger(__name__)

_RESTART_S = 1.0
_RESERVE_CHECK_S = 1.0


async def _keep_running(loop: Loop) -> None:
    """A fault in one of the agent's loops does not take the others down."""
    while True:
        try:
            await loop()
        except Exception:
            LOG.exception("One of the agent's loops failed, and starts again")
        await asyncio.sleep(_RESTART_S)


class Agent:
    def __init__(self, settings: Settings, pool: Pool, config_files: Sequence[Path]) -> None:
        self._host = HostState(settings, pool, BRICKS)
        self._reloads: queue.SimpleQueue[Callable[[], Settings]] = queue.SimpleQueue()
        self._peers: Peers | None = None
        self._notify: Notify | None = None
        if settings.transport_url:
            messaging = rpc.configuration(config_files)
            self._peers = Peers(messaging, settings.host_name, self._host.announcements)
            self._notify = Notifier(messaging, settings.host_name).warn

    async def run(self, listener: socket.socket) -> None:
        host, self._loop = self._host, asyncio.get_running_loop()
        tasks = Tasks()
        host.events.add(None, "settings", f"the agent starts: {reloader.summary(host.settings)}")
        inventory, recorder = Inventory(host, tasks), Recorder(host)
        handlers = Handlers(host, self._peers, inventory.guest)
        inventory.start()
        if host.pool.reserve:
            threading.Thread(target=self._keep_reserve, name="reserve", daemon=True).start()
        if self._peers:
            self._peers.start(handlers.remote())
        loops: list[Loop] = [partial(balancer.run, host)]
        loops += [Enforcer(host).run, Trimmer(host).run, handlers.drain.run]
        loops += [Alerts(host, self._notify).run, recorder.keep_sampling, recorder.keep_writing]
        for loop in loops + [loop for brick in host.bricks for loop in brick.loops()]:
            tasks.start(_keep_running(loop))
        tasks.start(metrics.serve(host))
        threading.Thread(target=self._keep_reloading, name="reload", daemon=True).start()
        tasks.start(server.serve(listener, handlers.local()))
        await tasks.wait()

    def reload(self, read: Callable[[], Settings]) -> None:
        """Returns at once, and is safe in a signal's handler."""
        self._reloads.put(read)

    def _keep_reloading(self) -> None:
        while True:
            work = reloader.reload(self._host, self._reloads.get())
            if error := asyncio.run_coroutine_threadsafe(work, self._loop).exception():
                LOG.error("Reading the configuration failed", exc_info=error)

    def _keep_reserve(self) -> None:
        pool = self._host.pool
        log_once = LogOnce(LOG, "Cannot reserve the pool (%s): lower [pool] size_mb")
        while True:
            pool.promised_elsewhere.clear()
            with log_once.trying():
                pool.fit_reserve()
            pool.promised_elsewhere.wait(_RESERVE_CHECK_S)
