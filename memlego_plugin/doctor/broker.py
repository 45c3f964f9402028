# SPDX-License-Identifier: Apache-2.0
"""The message broker, tried by a call to this host's own agent."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from memlego_plugin.conf import Settings
from memlego_plugin.doctor.findings import Finding, from_error, ok, warning
from memlego_plugin.errors import MemLegoError

_ANSWER_S = 5.0


def check(settings: Settings, files: Sequence[Path], under_nova: bool) -> Iterator[Finding]:
    if not settings.transport_url:
        if under_nova:
            text = "none is set, so managed instances cannot live-migrate"
            yield warning("broker", text, "set [DEFAULT] transport_url as in nova.conf")
        else:
            yield ok("broker", "none is set, and a single host needs none")
        return
    from memlego_plugin.api import rpc  # noqa: PLC0415 - slow to import

    # The finding says it once, and shorter.
    logging.disable()
    try:
        hosts = rpc.Caller(rpc.configuration(files)).call(settings.host_name, "hosts", _ANSWER_S)
    except MemLegoError as error:
        yield from_error("broker", error)
    else:
        yield ok("broker", f"the agent answers through it, and knows {len(hosts) - 1} others")
