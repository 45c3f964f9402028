# SPDX-License-Identifier: Apache-2.0
"""One host: the fake hypervisor, the real agent on it, and the calls that others make to that."""

import asyncio
import json
import logging
import time
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from functools import partial
from unittest import mock

from memlego_plugin import conf, linux
from memlego_plugin.api import server
from memlego_plugin.api.client import VERSION, AgentDownError, result_of
from memlego_plugin.bricks.demand import guest as demand
from memlego_plugin.core import storage, tasks
from memlego_plugin.core.loops import inventory, trimmer
from memlego_plugin.errors import NoRoomError
from memlego_plugin.hooks import qemu as hook
from memlego_plugin.host import procfs
from memlego_plugin.host.libvirt import domain_xml, hypervisor
from memlego_plugin.pool import pool, reserve
from memlego_plugin.pool.ledger import Ledger
from memlego_plugin.service.agent import Agent
from tests.unit.stateful.clock import Killed, Process, current_process, worker_with
from tests.unit.stateful.hypervisor import FakeFeed, FakeHandle, FakeWindow, Hypervisor

OVERHEAD_MB = 32
_DEFAULTS = conf.load([])


class Host(logging.Handler):
    """It is the agent's only peer too, and hears its log."""

    def __init__(self, dice, directory, budget_mb, pool_mb):
        super().__init__(logging.WARNING)
        self.dice = dice
        self.hypervisor = Hypervisor(dice, directory, self._after_write)
        self.settings = replace(
            _DEFAULTS,
            **{f"{name}_dir": directory / name for name in ("state", "pool", "save", "doorbell")},
            **dict.fromkeys(("require_swap", "tunes_huge_pages", "journal_days"), False),
            pages_out=False,
            budget_mb=budget_mb,
            pool_mb=pool_mb,
            overhead_mb=OVERHEAD_MB,
            make_room_timeout_s=20,
            socket=directory / "socket",
            metrics_port=0,
            transport_url=None,
        )
        for made in (self.settings.save_dir, self.settings.state_dir):
            made.mkdir()
        self.process = self.state = self.remote = None
        self.writes_to_live = None
        """How many more the agent may make before it is killed."""
        self.handed_over = {}
        """The chunks that the other host was last told of."""
        self.records = []
        self._ledger, self._clients = None, []

    def patch(self, monkeypatch, clock):
        fake = self.hypervisor
        worker = worker_with(fake.delay_s, fake.gate)

        async def inline(function, *args):
            return function(*args)

        def write(path, text):
            path.write_text(text)
            self._ledger = None
            self._after_write()

        def remove(ledger, uuid, real=Ledger.remove):
            real(ledger, uuid)
            self._ledger = None

        for name in ("__init__", "__call__", "_call", "close"):
            monkeypatch.setattr(tasks.Worker, name, getattr(worker, name), raising=False)
        for name in ("find_qemu", "resident_mb", "address_of"):
            monkeypatch.setattr(procfs, name, getattr(fake, name))
        for name in ("own_mb", "swapped_mb", "swap_mb"):
            monkeypatch.setattr(procfs, name, lambda *_: 0)
        for owner, name, value in (
            (time, "monotonic", clock),
            (time, "time", clock),
            (asyncio, "to_thread", inline),
            (linux, "write_durably", write),
            (linux, "write_whole", write),
            (Ledger, "remove", remove),
            (reserve, "is_loaded", lambda: False),
            (pool, "Window", partial(FakeWindow, fake)),
            (inventory, "EventFeed", partial(FakeFeed, fake)),
            (inventory, "DomainHandle", lambda _uri, uuid, _connections: FakeHandle(fake, uuid)),
            (hypervisor, "find_uuid", lambda _uri, uuid: uuid),
            (trimmer, "_reclaim_strays", lambda account: account.excess_chunks()),
            (demand, "Priority", mock.Mock()),
            (Agent, "_keep_reloading", lambda _: None),
        ):
            monkeypatch.setattr(owner, name, value)
        pool.Window.back_end = FakeWindow.back_end

    def emit(self, record):
        if not (process := current_process()) or process.is_alive:
            self.records.append(record)

    @property
    def ledger(self):
        """As it is on disk."""
        if self._ledger is None:
            self._ledger = Ledger(self.settings.ledger_dir).read()
        return self._ledger

    @property
    def has_agent(self):
        return bool(self.process and self.process.is_alive)

    def start_agent(self):
        async def main():
            agent = Agent(self.settings, storage.open_pool(self.settings), [])
            agent._peers, self.state = self, agent._host
            with closing(server.listen(self.settings.socket, None)) as listener:
                await agent.run(listener)

        if not self.has_agent:
            self.process, self.writes_to_live = Process(main()), None

    def kill_agent(self):
        if self.has_agent:
            self.process.kill()
            self.settings.socket.unlink(missing_ok=True)
            while self._clients:
                self._clients.pop().close()

    async def power_off(self):
        self.kill_agent()
        for domain in self.hypervisor.domains.values():
            self.hypervisor.destroy(domain)
        await asyncio.sleep(1)

    def _after_write(self):
        if self.writes_to_live is not None and current_process():
            self.writes_to_live -= 1
            if self.writes_to_live < 0:
                self.kill_agent()
                raise Killed

    def start(self, remote):
        self.remote = remote

    async def call(self, _host, method, _timeout_s, **params):
        """The agent calls another host."""
        await asyncio.sleep(self.hypervisor.delay_s())
        if method == "receive":
            if self.dice.random() < 0.1:
                raise NoRoomError("the other host is full")
            self.handed_over[domain_xml.parse(params["xml"]).uuid] = int(params["held"], 16)

    async def ask_as_peer(self, method, **params):
        if not self.has_agent or not self.remote:
            raise AgentDownError("no agent")
        work = self.remote[method](server.Request(params, None))
        task = self.process.context.copy().run(asyncio.create_task, server.answer(work))
        await asyncio.wait([task])
        if task.cancelled():
            raise AgentDownError("the agent stopped before it answered")
        return result_of(task.result())

    @asynccontextmanager
    async def holding(self, method, **params):
        try:
            reader, writer = await asyncio.open_unix_connection(self.settings.socket)
        except OSError:
            raise AgentDownError("no agent") from None
        if not self.has_agent:
            writer.close()
        self._clients.append(writer)
        with closing(writer):
            request, line = {"version": VERSION, "method": method, "params": params}, b""
            writer.write(json.dumps(request).encode() + b"\n")
            with suppress(ConnectionError):
                line = await reader.readline()
            if not line.endswith(b"\n"):
                raise AgentDownError("the agent stopped before it answered")
            yield result_of(json.loads(line))

    async def ask(self, method, **params):
        async with self.holding(method, **params) as result:
            return result

    async def run_hook(self, xml, loads):
        """Returns whether an agent has answered."""
        while self.has_agent:
            with suppress(AgentDownError):
                if loads:
                    await self.ask("prepare_restore", xml=xml)
                await self.ask("prepare_start", xml=xml)
                return True
            await asyncio.sleep(0.1)
        hook._stand_in(self.settings, domain_xml.parse(xml))
        return False
