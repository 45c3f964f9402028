# SPDX-License-Identifier: Apache-2.0
"""memlego-hook: libvirt runs it before it starts a QEMU, and gives up if it fails."""

import argparse
import os
import sys
from contextlib import suppress
from pathlib import Path

from memlego_plugin import conf
from memlego_plugin.errors import InvalidError, MemLegoError, UnavailableError
from memlego_plugin.host import domain_xml
from memlego_plugin.host.domain_xml import Domain
from memlego_plugin.pool.pool import Pool
from memlego_plugin.service import state, windows

_METHODS = {"prepare": "prepare_start", "restore": "prepare_restore", "migrate": "prepare_restore"}


def main() -> int:
    parser = argparse.ArgumentParser(prog="memlego-hook", description=__doc__)
    parser.add_argument("--config-file", type=Path, action="append", default=[])
    parser.add_argument("operation", choices=_METHODS, help="the domain's XML is read from stdin")
    args = parser.parse_args()
    os.umask(state.UMASK)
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
    settings = conf.load(files)

    def stand_in(pool: Pool) -> None:
        if domain.problem:
            raise InvalidError(domain.problem)
        account = pool.load().get(domain.uuid)
        if domain.terms and not (account and account.entry.admitted == domain.terms):
            raise UnavailableError(f"{domain.name!r} is not admitted yet: start memlego-agent")
        if not domain.window_mb:
            return
        if not account or not account.entry.window_mb:
            raise UnavailableError(f"{domain.name!r} has no window yet: start memlego-agent")
        # After 'restore' or 'migrate' comes 'prepare', which must not undo their freeze.
        foreign = operation != "prepare" or account.frozen
        saved = windows.has_saved_image(settings.save_dir, domain.name)
        owner = domain.owner or account.entry.owner
        windows.prepare(account, domain.window_mb, owner, saved, foreign)

    state.ask_or_stand_in(settings, _METHODS[operation], stand_in, xml=xml)


if __name__ == "__main__":
    sys.exit(main())
