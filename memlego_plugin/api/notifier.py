# SPDX-License-Identifier: Apache-2.0
"""Notifications, sent from a thread of their own so that a dead broker holds nothing up."""

import logging
import queue
import threading
from collections.abc import Mapping

from oslo_config import cfg

from memlego_plugin.api.messaging import oslo_messaging

LOG = logging.getLogger(__name__)

VERSION = "1.0"
_MOST_WAITING = 100


class Notifier:
    def __init__(self, conf: cfg.ConfigOpts, host: str) -> None:
        self._host = host
        self._waiting: queue.Queue[tuple[str, Mapping[str, object]]] = queue.Queue(_MOST_WAITING)
        transport = oslo_messaging.get_notification_transport(conf)
        conf.set_default("driver", ["messagingv2"], "oslo_messaging_notifications")
        # -1 should mean for ever, but while a connection is first made it means not at all.
        conf.set_default("retry", 1 << 30, "oslo_messaging_notifications")
        self._notifier = oslo_messaging.Notifier(transport, f"memlego-agent:{host}")
        threading.Thread(target=self._send_all, name="notifier", daemon=True).start()

    def warn(self, event: str, payload: Mapping[str, object]) -> None:
        try:
            self._waiting.put_nowait((event, {"version": VERSION, "host": self._host, **payload}))
        except queue.Full:
            LOG.warning("Dropping %s, as %d wait for the broker already", event, _MOST_WAITING)

    def _send_all(self) -> None:
        while True:
            self._notifier.warn({}, *self._waiting.get())
