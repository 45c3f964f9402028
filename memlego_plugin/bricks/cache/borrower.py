# SPDX-License-Identifier: Apache-2.0
"""One guest's remote cache: its port, its lender, and the relay between them.

The port is plugged into the running domain. It holds no state, so the guest is saved and moved
with it as it is, and begins a new session afterwards.
"""

import asyncio
import json
import logging
import math
import secrets
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, cast

from memlego_plugin.bricks.cache import relay
from memlego_plugin.bricks.cache.lender import TOPIC, USER, Loan
from memlego_plugin.bricks.cache.messages import Borrowing, Caching, RemoteOffer
from memlego_plugin.chunks import PAGES_PER_MB
from memlego_plugin.core import inactive
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.link import Latest
from memlego_plugin.core.state import HostState
from memlego_plugin.errors import MemLegoError
from memlego_plugin.host.channel.connection import Channel
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.policy import lending

LOG = logging.getLogger(__name__)

# A guest can end its session as often as it likes, and each costs a process.
_GAP_S = 5.0
_REPEAT_S = 1.0
_FIGURES = ("latency_us", "hits", "lost", "bypassed", "timeouts")


@dataclass
class _Session:
    lender: str
    loan: Loan
    offer: RemoteOffer
    task: asyncio.Task[None] = field(init=False)
    has_begun: bool = False


class Borrower:
    def __init__(self, host: HostState, guest: Guest, said: Latest[Caching]) -> None:
        self._host = host
        self._guest = guest
        self._said = said
        self._session: _Session | None = None
        self._not_before = 0.0
        self._sent_at = -math.inf
        self._failure: str | None = None

    def on_message(self, said: Borrowing) -> None:
        if not (session := self._session):
            return
        is_current = said.session == session.offer.session
        if (is_current and said.has_ended) or (session.has_begun and not is_current):
            self._failure = inactive.with_error("the guest has ended its session", said.error)
            self.stop()
        session.has_begun |= is_current

    def send(self, channel: Channel, now: float) -> None:
        session = self._session
        if session and not session.has_begun and now > self._sent_at + _REPEAT_S:
            self._sent_at = now
            channel.send(session.offer)

    def stop(self) -> None:
        if session := self._session:
            self._session = None
            session.task.cancel()
            self._guest.wake.set()

    def is_settled(self) -> bool:
        if not self._slots():
            return not self._port()
        return self._is_current() if self._session else bool(self._obstacle())

    async def reconcile(self) -> None:
        guest, run, now = self._guest, self._guest.run, time.monotonic()
        if self._session and not self._is_current():
            self.stop()
        is_free = run and guest.state is State.RUNNING and not (run.in_job or guest.stale)
        if not is_free or guest.awaits_admission or self.is_settled() or now < self._not_before:
            return
        if self._slots() and (port := self._port()):
            self._not_before = now + _GAP_S
            self._start(port)
            return
        try:
            if self._slots():
                await guest.call_libvirt(guest.handle.plug, domain_xml.REMOTE_PORT)
            else:
                await guest.call_libvirt(guest.handle.ask_to_unplug, domain_xml.REMOTE_ALIAS)
        except MemLegoError as error:
            self._failure, self._not_before = str(error), now + _GAP_S
        guest.invalidate()

    def status(self, now: float) -> dict[str, object] | None:
        if not (self._slots() and self._guest.run):
            return None
        session, said = self._session, (caching := self._said.get(now)) and caching.remote
        if not (session and session.has_begun and said):
            reason = self._obstacle() or self._failure or inactive.NOT_TOLD
            return {"lender": None, "missing_because": reason}
        return {
            "lender": session.lender,
            "missing_because": None,
            "stored_mb": said.stored_blocks // PAGES_PER_MB,
            **{key: getattr(said, key) for key in _FIGURES},
        }

    def _slots(self) -> int:
        cache_mb = self._guest.spec.cache_mb if self._guest.spec else 0
        return cache_mb * self._host.settings.borrow_ratio * PAGES_PER_MB

    def _port(self) -> Path | None:
        return self._guest.domain.remote_port if self._guest.domain and self._guest.run else None

    def _loan_of(self, lender: str) -> Loan | None:
        told = cast(dict[str, Any] | None, self._host.announcements.of(lender, TOPIC))
        return Loan(*(told[each.name] for each in fields(Loan))) if told else None

    def _is_current(self) -> bool:
        """Whether there is a session, and no reason to end it."""
        if not ((session := self._session) and self._port()):
            return False
        return (self._loan_of(session.lender), self._slots()) == (session.loan, session.offer.slots)

    def _obstacle(self) -> str | None:
        if not ((said := self._said.get(time.monotonic())) and said.disks):
            return "it caches no disk"
        if not said.remote:
            return inactive.OLD_DAEMON
        if not any(self._host.announcements.hosts(TOPIC)):
            return "no other host lends memory" + (
                f", and {self._failure}" if self._failure else ""
            )
        return None

    def _start(self, port: Path) -> None:
        hosts = self._host.announcements.hosts(TOPIC)
        if not (loans := {host: loan for host in hosts if (loan := self._loan_of(host))}):
            return
        sizes_mb = {host: loan.size_mb for host, loan in loans.items()}
        lender = lending.choose_lender(self._guest.uuid, sizes_mb)
        offer = RemoteOffer(secrets.randbits(63) + 1, self._slots())
        session = self._session = _Session(lender, loans[lender], offer)
        session.task = asyncio.create_task(self._relay(session, port))
        self._sent_at = -math.inf
        self._guest.wake_link()

    async def _relay(self, session: _Session, port: Path) -> None:
        orders = {"port": str(port), "user": USER, "loan": asdict(session.loan)}
        why = await _run_relay(orders | asdict(session.offer))
        self._failure = why or None
        if why.startswith(relay.LENDER_FAULT):
            LOG.warning("%r has lost its cache on %r: %s", self._guest.name, session.lender, why)
            # It may have announced another server since.
            if self._loan_of(session.lender) == session.loan:
                self._host.announcements.forget(session.lender, TOPIC)
        self._session = None
        self._guest.wake.set()


async def _run_relay(orders: dict[str, object]) -> str:
    """Returns its last words."""
    command, pipe = (sys.executable, "-m", relay.__name__), asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stderr=pipe)
    except OSError as error:
        return f"its relay did not start ({error.strerror})"
    assert process.stdin
    assert process.stderr
    try:
        process.stdin.write(json.dumps(orders).encode() + b"\n")
        said = (await process.stderr.read()).decode(errors="replace")
        return said.strip().rpartition("\n")[2]
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        process.stdin.close()
