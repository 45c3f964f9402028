# SPDX-License-Identifier: Apache-2.0
"""memlego-hook: libvirt runs it before it starts a QEMU, and gives up if it fails."""

import argparse
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from memlego_plugin import conf
from memlego_plugin.api.client import TIMEOUT_S, AgentDownError, Client
from memlego_plugin.core import storage, windows
from memlego_plugin.errors import InvalidError, MemLegoError, NoRoomError, UnavailableError
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.pool.ledger import Ledger

_POLL_S = 0.1
_METHODS = {"prepare": "prepare_start", "restore": "prepare_restore", "migrate": "prepare_restore"}


def main() -> int:
    parser = argparse.ArgumentParser(prog="memlego-hook", description=__doc__)
    parser.add_argument("--config-file", type=Path, action="append", default=[])
    parser.add_argument("operation", choices=_METHODS, help="the domain's XML is read from stdin")
    args = parser.parse_args()
    os.umask(storage.UMASK)
    xml = sys.stdin.buffer.read().decode(errors="replace")
    try:
        domain = domain_xml.parse(xml)
        if domain.spec or domain.problem or domain.window_mb:
            _prepare(args.config_file, args.operation, domain, xml)
        else:
            # Room is made for an unmanaged guest too, but nothing stops it.
            with suppress(MemLegoError, OSError):
                _prepare(args.config_file, args.operation, domain, xml)
    except (MemLegoError, OSError) as error:
        print(f"memlego: {error}", file=sys.stderr)
        return 1
    return 0


def _prepare(files: list[Path], operation: str, domain: Domain, xml: str) -> None:
    """Only a verdict on the guest stops it: no mistake in the configuration, and no sick agent."""
    try:
        settings = conf.load(files)
    except InvalidError as error:
        print(f"memlego: {error}", file=sys.stderr)
        with suppress(UnavailableError):
            Client(conf.socket_in(files)).call(_METHODS[operation], xml=xml)
        return

    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        try:
            Client(settings.socket).call(_METHODS[operation], xml=xml)
            return
        except AgentDownError:
            pass
        except UnavailableError as error:
            print(f"memlego: {error}", file=sys.stderr)
            break
        with suppress(storage.LockedError), storage.agent_lock(settings, wait_s=0):
            if operation == "prepare":
                _stand_in(settings, domain)
            return
        # An agent is starting up, or another hook is standing in.
        time.sleep(_POLL_S)
    _check_admitted(settings, domain)


def _check_admitted(settings: conf.Settings, domain: Domain) -> None:
    if domain.problem:
        raise InvalidError(domain.problem)
    entry = Ledger(settings.ledger_dir).read().get(domain.uuid)
    if domain.terms and not (entry and entry.admitted == domain.terms):
        raise NoRoomError(
            f"{domain.name!r} is not admitted yet: start memlego-agent, or wait until it is up"
        )


def _stand_in(settings: conf.Settings, domain: Domain) -> None:
    """With no window in the pool, QEMU makes one of its own, and the guest has plain swap."""
    _check_admitted(settings, domain)
    pool = storage.open_pool(settings)
    account = pool.load().get(domain.uuid) if domain.window_mb else None
    if account and account.entry.window_mb:
        saved = windows.has_saved_image(settings.save_dir, domain.name)
        windows.prepare(pool, account, domain.window_mb, domain.owner or account.entry.owner, saved)


if __name__ == "__main__":
    sys.exit(main())
