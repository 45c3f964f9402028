# SPDX-License-Identifier: Apache-2.0
"""Lending idle RAM to other hosts' guests, in a memcached that is killed to take it back.

The budget does not count it, so no guest of this host ever gives way to it.
"""

import asyncio
import logging
import os
import pwd
import secrets
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from memlego_plugin import tools
from memlego_plugin.core import accounting
from memlego_plugin.core.log_once import LogOnce
from memlego_plugin.core.state import HostState
from memlego_plugin.errors import MemLegoError
from memlego_plugin.policy import lending

LOG = logging.getLogger(__name__)

TOPIC = "cache"
USER = "nobody"
_TICK_S = 0.2
_HOLD_OFF_S = 60.0
_RETRY_S = 5.0
# Its smallest slots then just hold an encrypted block and its key.
_ITEM_BYTES = 4160


@dataclass(frozen=True)
class Loan:
    """What a lender announces."""

    address: str
    port: int
    size_mb: int
    login: str = field(repr=False)
    """A name and a password, with a space between."""


class Lender:
    def __init__(self, host: HostState) -> None:
        self._host = host
        self._server: asyncio.subprocess.Process | None = None
        self._not_before = 0.0
        self.size_mb = 0
        self.failures = LogOnce(LOG, "This host lends no memory: %s")

    async def run(self) -> None:
        await self._host.complete.wait()
        while True:
            if time.monotonic() >= self._not_before and (size_mb := self._due_mb()):
                with self.failures.trying():
                    await self._lend(size_mb)
            await asyncio.sleep(_RETRY_S if self.failures.error else _TICK_S)

    def take_back_if_due(self) -> None:
        if self.size_mb and (due_mb := self._due_mb()) != self.size_mb:
            self._not_before = time.monotonic() + _HOLD_OFF_S * (not due_mb)
            self._take_back()

    def _due_mb(self) -> int:
        host = self._host
        spare_mb = accounting.free_mb(host) - 2 * (host.paging.headroom_mb if host.paging else 0)
        is_able = host.up_to_date and not (host.starved or host.admin.draining)
        return lending.lent_mb(spare_mb * is_able, self.size_mb, host.settings.lend_mb)

    async def _lend(self, size_mb: int) -> None:
        """Until it is taken back. Raises if the server ends by itself."""
        settings, login = self._host.settings, f"memlego {secrets.token_hex(16)}"
        loan = Loan(settings.lend_address, settings.lend_port, size_mb, login)
        server = self._server = await _start_server(loan)
        self.size_mb, is_announced = size_mb, False
        try:
            while self.size_mb and server.returncode is None:
                if not is_announced and (is_announced := await _listens(loan)):
                    self.failures.error = None
                    self._host.events.tell(None, TOPIC, f"lends up to {size_mb} MiB to other hosts")
                    self._host.announcements.announce(TOPIC, asdict(loan))
                await asyncio.sleep(_TICK_S)
                self.take_back_if_due()
            has_failed = bool(self.size_mb)
        finally:
            self._take_back()
            if is_announced:
                self._host.events.tell(None, TOPIC, "has taken back what it lent to other hosts")
                self._host.announcements.announce(TOPIC, None)
        _, said = await server.communicate()
        if has_failed:
            why = said.decode(errors="replace").strip()[-200:] or f"status {server.returncode}"
            raise MemLegoError(
                f"memcached has ended ({why}): check [remote_cache] address and port"
            )

    def _take_back(self) -> None:
        if self._server:
            with suppress(ProcessLookupError):
                self._server.kill()
        self._server, self.size_mb = None, 0


async def _start_server(loan: Loan) -> asyncio.subprocess.Process:
    """It dies with the agent, and is the first that the kernel kills for memory."""
    user = pwd.getpwnam(USER)
    with os.fdopen(os.memfd_create("login"), "w") as logins:
        print(loan.login.replace(" ", ":"), file=logins, flush=True)
        return await asyncio.create_subprocess_exec(
            *(tools.find("choom"), "--adjust=1000", "--"),
            *(tools.find("setpriv"), f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}"),
            *("--clear-groups", "--no-new-privs", "--pdeathsig=KILL", "--"),
            *(tools.find("memcached"), f"--listen={loan.address}", f"--port={loan.port}"),
            *(f"--memory-limit={loan.size_mb}", f"--slab-min-size={_ITEM_BYTES}"),
            *(f"--auth-file=/proc/self/fd/{logins.fileno()}", "--udp-port=0"),
            *("--disable-flush-all", "--disable-dumping"),
            pass_fds=[logins.fileno()],
            stdin=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
        )


async def _listens(loan: Loan) -> bool:
    try:
        _, writer = await asyncio.wait_for(
            asyncio.open_connection(loan.address, loan.port), _TICK_S
        )
    except (OSError, asyncio.TimeoutError):
        return False
    writer.close()
    return True
