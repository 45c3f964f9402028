# SPDX-License-Identifier: Apache-2.0
"""RabbitMQ in a sandbox. Run in there, this times how soon the agent answers through it."""

import logging
import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from memlego_plugin.errors import MemLegoError
from tests import debian

TRANSPORT_URL = "rabbit://guest:guest@127.0.0.1:5672/"


def start(rig, pid_file):
    # It would hang on the quote in the sandbox's own path.
    home = Path("/run/rabbitmq")
    rig.namespace.path(home).mkdir(exist_ok=True)
    rig.namespace.path(home / "env").touch()
    settings = debian.RABBITMQ_ENVIRONMENT | {
        "HOME": home,
        "RABBITMQ_NODENAME": "rabbit@localhost",
        "RABBITMQ_CONF_ENV_FILE": home / "env",
        "RABBITMQ_CONFIG_FILE": home / "none",
        "RABBITMQ_ENABLED_PLUGINS_FILE": home / "plugins",
        "RABBITMQ_MNESIA_BASE": home / "data",
        "RABBITMQ_LOG_BASE": home / "log",
    }
    command = ["env", *(f"{k}={v}" for k, v in settings.items()), debian.rabbitmq_server()]
    rig.namespace.spawn(command, rig.paths.logs / "rabbitmq.log", pid_file)


def _listens():
    with suppress(OSError), socket.create_connection(("127.0.0.1", 5672)):
        return True
    return False


def _time_an_answer(config):
    from memlego_plugin.api import rpc  # noqa: PLC0415 - only in that process

    logging.disable()
    caller = rpc.Caller(rpc.configuration([config]))
    while not _listens():
        time.sleep(0.1)
    began = time.monotonic()
    while True:
        with suppress(MemLegoError):
            caller.call(None, "hosts", 1)
            print(time.monotonic() - began, flush=True)
            os._exit(0)


if __name__ == "__main__":
    _time_an_answer(Path(sys.argv[1]))
