# SPDX-License-Identifier: Apache-2.0
"""memlego-agent: the compute-node agent's process."""

import argparse
import asyncio
import gc
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from oslo_config import cfg
from oslo_log import log

from memlego_plugin import conf
from memlego_plugin.api import server
from memlego_plugin.core import storage
from memlego_plugin.errors import MemLegoError
from memlego_plugin.service import reloader, upgrade
from memlego_plugin.service.agent import Agent

LOG = log.getLogger(__name__)

_GC_THRESHOLDS = 50_000, 2, 2


def run_until_stopped(
    run: Callable[[], Coroutine[None, None, None]], reload: Callable[[], None]
) -> NoReturn:
    """There is nothing to save or undo at the end, as the agent must survive kill -9 as well.

    Threads that wait for a hung QEMU would hold up an ordinary exit.
    """

    def loop() -> None:
        try:
            asyncio.run(run())
        except BaseException:
            LOG.exception("The agent failed")
        os._exit(1)

    # A signal that comes to another thread is handled only once this one wakes.
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGHUP, lambda *_: reload())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        threading.Thread(target=loop, name="agent", daemon=True).start()
        while True:
            os.read(signals, 1)
    LOG.info("Stopping. Guests keep their sizes and their chunks.")
    os._exit(0)


def main() -> int:
    files = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    files.add_argument("--config-file", type=Path, action="append", default=[])
    args, rest = files.parse_known_args()
    os.umask(storage.UMASK)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # Each guest takes a descriptor, and each hung one three more.
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    options = cfg.ConfigOpts()

    def read_again() -> conf.Settings:
        settings = conf.load(args.config_file, rest)
        options.mutate_config_files()
        return settings

    try:
        _serve(conf.load(args.config_file, rest, options), options, read_again)
    except (MemLegoError, OSError) as error:
        print(f"memlego-agent: {error}", file=sys.stderr)
        return 1
    return 0


def _serve(
    settings: conf.Settings, options: cfg.ConfigOpts, read_again: Callable[[], conf.Settings]
) -> None:
    with storage.agent_lock(settings):
        listener = server.listen(settings.socket, settings.socket_gid)
        # The agent runs on real threads, even where a library has imported eventlet.
        log.setup(options, "memlego", fix_eventlet=False)
        LOG.info("Starting with %s", reloader.summary(settings))
        upgrade.end_save_guard(settings.state_dir)
        agent = Agent(settings, storage.open_pool(settings), conf.files_read(options))

        # A decision makes a few short-lived objects for each guest. By default those would be
        # collected in mid-decision and promoted, until the whole heap is scanned for them.
        gc.freeze()
        gc.set_threshold(*_GC_THRESHOLDS)

        run_until_stopped(lambda: agent.run(listener), lambda: agent.reload(read_again))


if __name__ == "__main__":
    sys.exit(main())
