# SPDX-License-Identifier: Apache-2.0
"""The agent's link to the other agents. Nothing that balances memory waits for it."""

import asyncio
import logging
import threading
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from oslo_config import cfg

from memlego_plugin.api import rpc, server
from memlego_plugin.api.messaging import oslo_messaging
from memlego_plugin.core.announcements import Announcements

LOG = logging.getLogger(__name__)

_ANNOUNCE_S = 300.0
# So a host that has died is reported as silent for a day, and then no longer.
_FORGET_S = 24 * 3600.0
_RETRY_S = 2.0


class Peers:
    def __init__(self, conf: cfg.ConfigOpts, host: str, announcements: Announcements) -> None:
        self._host = host
        self._announcements = announcements
        self._caller = rpc.Caller(conf)
        self._heard_at: dict[str, float] = {}
        self._greet = threading.Event()
        announcements.send_soon = self._greet.set

    def start(self, handlers: Mapping[str, server.Handler]) -> None:
        """`handlers` run on the caller's event loop."""
        endpoint = _Endpoint(self, handlers, asyncio.get_running_loop())
        threading.Thread(target=self._serve, args=(endpoint,), name="peers", daemon=True).start()

    async def call(self, host: str, method: str, timeout_s: float, /, **params: object) -> Any:
        future = rpc.in_thread(lambda: self._caller.call(host, method, timeout_s, **params))
        return await asyncio.wrap_future(future)

    def hosts(self) -> list[str]:
        since = time.monotonic() - _FORGET_S
        return sorted({self._host, *(h for h, at in self._heard_at.copy().items() if at > since)})

    def hear(self, host: str, is_new: bool) -> None:
        self._heard_at[host] = time.monotonic()
        if is_new:
            self._greet.set()

    def hear_bricks(self, host: str, entries: Mapping[str, object]) -> None:
        if host != self._host:
            self._announcements.hear(host, entries)

    def _serve(self, endpoint: "_Endpoint") -> None:
        target = oslo_messaging.Target(topic=rpc.TOPIC, server=self._host)
        rpc_server, is_new = None, True
        while True:
            try:
                if not rpc_server:
                    starting = oslo_messaging.get_rpc_server(
                        self._caller.transport, target, [endpoint]
                    )
                    starting.start()
                    rpc_server = starting
                    LOG.info("Answering other agents as %r", self._host)
                self._caller.announce(self._host, is_new)
                if entries := self._announcements.own:
                    self._caller.announce_bricks(self._host, entries)
            except Exception as error:
                LOG.warning("No message broker, trying again: %s", error)
                time.sleep(_RETRY_S)
                is_new = True
                continue
            is_new = False
            if self._greet.wait(_ANNOUNCE_S):
                # One answer serves all that have just come.
                time.sleep(1)
                self._greet.clear()


class _Endpoint:
    target = oslo_messaging.Target(version=rpc.VERSION)

    def __init__(
        self, peers: Peers, handlers: Mapping[str, server.Handler], loop: asyncio.AbstractEventLoop
    ) -> None:
        self._peers = peers
        self._loop = loop
        for method, handler in handlers.items():
            setattr(self, method, partial(self._handle, handler))

    def announce(self, _: object, host: str, is_new: bool) -> None:
        self._peers.hear(str(host), is_new)

    def announce_bricks(self, _: object, host: str, entries: Mapping[str, object]) -> None:
        self._peers.hear_bricks(str(host), entries)

    def hosts(self, _: object) -> object:
        return {"result": self._peers.hosts()}

    def _handle(self, handler: server.Handler, _: object, /, **params: object) -> object:
        work = handler(server.Request(params, AsyncExitStack()))
        return asyncio.run_coroutine_threadsafe(server.answer(work), self._loop).result()
