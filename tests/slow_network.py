# SPDX-License-Identifier: Apache-2.0
"""Stands in for a sandbox's lender, and holds its answers back: CONFIG DELAY_FILE LOGIN

It reads the file again on SIGHUP.
"""

import queue
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from memlego_plugin.api import rpc
from memlego_plugin.bricks.cache.lender import TOPIC, Loan
from tests import lending


def _start(function, *args):
    def run():
        with suppress(OSError):
            function(*args)

    threading.Thread(target=run, daemon=True).start()


def _read(source, deliver):
    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while data := source.recv(1 << 16):
        deliver(data)


class Proxy:
    def __init__(self, delay_file):
        self._file = delay_file
        self.reload()

    def reload(self, *_):
        self._delay_s = float(self._file.read_text()) / 1000

    def serve(self, borrower):
        lender, held = socket.create_connection(lending.ADDRESS), queue.SimpleQueue()
        _start(_read, borrower, lender.sendall)
        _start(_read, lender, lambda data: held.put((time.monotonic(), data)))
        print("connected", flush=True)
        while True:
            came_at, data = held.get()
            time.sleep(max(0, came_at + self._delay_s - time.monotonic()))
            borrower.sendall(data)


def _main(config, delay_file, login):
    proxy, server = Proxy(Path(delay_file)), socket.create_server((lending.ADDRESS[0], 0))
    signal.signal(signal.SIGHUP, proxy.reload)
    caller = rpc.Caller(rpc.configuration([config]))
    entries = {TOPIC: asdict(Loan(*server.getsockname(), 1, login))}
    # Under a name of its own, as the lender goes on announcing itself.
    caller.announce_bricks("far", entries)
    caller.announce_bricks(lending.NAME, {})
    while True:
        _start(proxy.serve, server.accept()[0])


if __name__ == "__main__":
    _main(*sys.argv[1:])
