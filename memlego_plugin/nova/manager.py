# SPDX-License-Identifier: Apache-2.0
"""What the driver needs of nova's compute manager, and that VirtAPI lacks."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from nova import context, exception

from memlego_plugin.errors import MemLegoError

LOG = logging.getLogger("nova.virt.memlego")

_POLL_S = 2.0
# An update looks at every instance's disks, so it is followed by this many times its length.
_REST_FACTOR = 5

_thread = threading.local()


def keep_reporting(manager: Any, has_news: Callable[[], bool]) -> None:
    """Run nova's periodic update of the host's resources whenever the agent has news, too."""

    def run() -> None:
        while True:
            began = time.monotonic()
            try:
                if has_news():
                    manager.update_available_resource(context.get_admin_context())
            except Exception:
                LOG.exception("The host's report waits for the periodic update")
            time.sleep(_POLL_S + (time.monotonic() - began) * _REST_FACTOR)

    threading.Thread(target=run, name="memlego-report", daemon=True).start()


def refresh_generation(manager: Any, provider: str) -> None:
    """Each allocation outdates nova's copy. It would log an error before it tried again."""
    manager.reportclient._refresh_and_get_inventory(context.get_admin_context(), provider)


def count_no_refusals(manager: Any) -> None:
    """nova shuns a host whose last build has failed. A refusal says nothing of its health.

    nova's own exception for that, GroupAffinityViolation, hides the reason from the instance's
    fault, and leaves its allocation behind if there is no other host to try.
    """
    count = manager._build_failed

    def unless_refused(node: str) -> None:
        if not vars(_thread).pop("has_refused", False):
            count(node)

    manager._build_failed = unless_refused


@contextmanager
def building() -> Iterator[None]:
    """Goes round a boot's spawn, which nova runs in the thread that counts its failure."""
    try:
        yield
    except exception.NovaException as error:
        _thread.has_refused = isinstance(error.__cause__, MemLegoError)
        raise
