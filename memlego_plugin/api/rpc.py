# SPDX-License-Identifier: Apache-2.0
"""The client's side of the agents' RPC, over oslo.messaging.

Versions of the interface:

    1.0  announce, hosts, status, reserve, receive and release
    1.1  status takes dirty_rate
    1.2  survey and advice
    1.3  announce_bricks

nova's driver serves `adopt`, under a topic of its own.
"""

import concurrent.futures
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from oslo_config import cfg

from memlego_plugin.api.client import result_of
from memlego_plugin.api.messaging import oslo_messaging
from memlego_plugin.errors import InvalidError, MemLegoError, UnavailableError

TOPIC = "memlego"
COMPUTE_TOPIC = "memlego-compute"
VERSION = "1.3"
TIMEOUT_S = 20.0
# For reaching the broker, beyond the wait for an answer.
_GRACE_S = 3.0
_MOST_RECONNECT_S = 3
_STATUS_S = 10.0
_ADVICE_S = 120.0
_ADOPT_S = 60.0
_MOST_AT_ONCE = 25


def configuration(files: Sequence[Path]) -> cfg.ConfigOpts:
    """oslo.messaging's own reading of the files. Some releases work only with the global one."""
    oslo_messaging.set_transport_defaults(control_exchange=TOPIC)
    cfg.CONF([], default_config_files=[str(file) for file in files], default_config_dirs=[])
    return cfg.CONF


def in_thread(function: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    """A daemon thread, unlike an executor's: without a broker a call may never return."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="rpc", daemon=True).start()
    return future


class Caller:
    def __init__(
        self, conf: cfg.ConfigOpts, url: str | None = None, exchange: str | None = None
    ) -> None:
        """The last two are for a process whose configuration is another service's."""
        try:
            self.transport = oslo_messaging.get_rpc_transport(conf, url)
        except (oslo_messaging.MessagingException, ValueError) as error:
            raise InvalidError(
                f"[DEFAULT] transport_url cannot be used ({type(error).__name__}): "
                "write rabbit://USER:PASSWORD@HOST/, as in nova.conf"
            ) from None
        # By default it would come back up to half a minute after the broker.
        with suppress(cfg.NoSuchGroupError):
            conf.set_default("rabbit_interval_max", _MOST_RECONNECT_S, "oslo_messaging_rabbit")
        target = oslo_messaging.Target(exchange, TOPIC, version="1.0")
        self._client = oslo_messaging.get_rpc_client(self.transport, target, retry=1)

    def call(self, host: str | None, method: str, timeout_s: float, /, **params: object) -> Any:
        """With no `host`, whichever agent is first answers."""
        client = self._client.prepare(server=host, timeout=timeout_s)
        return self._wait(lambda: client.call({}, method, **params), host, timeout_s)

    def status_of(self, host: str, dirty_rate: bool = False) -> Any:
        """An agent of version 1.0 gives no dirty rates."""
        client = self._client.prepare(server=host, timeout=_STATUS_S)

        def call() -> Any:
            try:
                if dirty_rate:
                    return client.prepare(version="1.1").call({}, "status", dirty_rate=True)
            except oslo_messaging.RemoteError as error:
                if error.exc_type != "UnsupportedVersion":
                    raise
            return client.call({}, "status")

        return self._wait(call, host, _STATUS_S)

    def survey_of(self, host: str, dirty_rate: bool = False) -> Any:
        """Its status, and the report that the scheduler has of it. An older agent gives none."""
        client = self._client.prepare(server=host, timeout=_STATUS_S, version="1.2")

        def call() -> Any:
            try:
                return client.call({}, "survey", dirty_rate=dirty_rate)
            except oslo_messaging.RemoteError as error:
                if error.exc_type != "UnsupportedVersion":
                    raise
            return {"result": {"status": self.status_of(host, dirty_rate), "report": {}}}

        return self._wait(call, host, 2 * _STATUS_S)

    def advice_of(self, host: str, since: float, until: float) -> Any:
        client = self._client.prepare(server=host, timeout=_ADVICE_S, version="1.2")
        period = {"since": max(0, int(since)), "until": max(0, int(until))}
        return self._wait(lambda: client.call({}, "advice", **period), host, _ADVICE_S)

    def adopt(self, host: str, uuid: str, min_mb: int | None, dry_run: bool) -> int | None:
        """Asks that host's nova-compute. Returns the floor that the instance had."""
        client = self._client.prepare(
            exchange=TOPIC, topic=COMPUTE_TOPIC, server=host, timeout=_ADOPT_S
        )

        def call() -> Any:
            try:
                return client.call({}, "adopt", uuid=uuid, min_mb=min_mb, dry_run=dry_run)
            except oslo_messaging.MessagingTimeout:
                raise UnavailableError(
                    f"nova-compute on {host!r} did not answer in {_ADOPT_S:.0f} s: see that it "
                    "runs with this release's driver, and repeat the command"
                ) from None

        before: int | None = self._wait(call, host, _ADOPT_S)
        return before

    def _wait(self, call: Callable[[], Any], host: str | None, timeout_s: float) -> Any:
        future = in_thread(call)
        try:
            return result_of(future.result(timeout_s + _GRACE_S))
        except MemLegoError:
            raise
        except oslo_messaging.MessagingTimeout:
            who = f"the agent of {host!r} did not answer" if host else "no agent answered"
            raise UnavailableError(
                f"{who} in {timeout_s:.0f} s: see that it runs, with this transport_url"
            ) from None
        except oslo_messaging.RemoteError as error:
            raise MemLegoError(f"the agent of {host!r} failed: {error.value}") from None
        except Exception as error:
            raise UnavailableError(
                f"cannot reach the message broker ({type(error).__name__}): "
                "see that it runs, and check [DEFAULT] transport_url"
            ) from None

    def hosts(self) -> list[str]:
        """Those whose agents are known to the others."""
        return list(self.call(None, "hosts", _STATUS_S))

    @staticmethod
    def ask_each(
        hosts: Iterable[str], ask: Callable[[str], Any]
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """The answer of each host that gives one, and the error of each of the others."""
        answers, silent = {}, {}
        with concurrent.futures.ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
            calls = {host: pool.submit(ask, host) for host in hosts}
        for host, call in calls.items():
            try:
                answers[host] = call.result()
            except MemLegoError as error:
                silent[host] = str(error)
        return answers, silent

    def announce(self, host: str, is_new: bool) -> None:
        self._client.prepare(fanout=True).cast({}, "announce", host=host, is_new=is_new)

    def announce_bricks(self, host: str, entries: Mapping[str, object]) -> None:
        client = self._client.prepare(fanout=True, version="1.3")
        client.cast({}, "announce_bricks", host=host, entries=entries)
