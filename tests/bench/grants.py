# SPDX-License-Identifier: Apache-2.0
"""The time of one grant on tmpfs, with its ledger on the disk, by how many chunks are held."""

import os
import time
import uuid
from contextlib import ExitStack
from statistics import median

from memlego_plugin.chunks import CHUNK_MB, MAX_CHUNKS
from memlego_plugin.pool.ledger import Entry, Ledger
from memlego_plugin.pool.pool import Pool
from tests.bench import turns

FEW, MANY, GRANTED = 200, 2000, 4
WINDOW_MB = MAX_CHUNKS * CHUNK_MB
ROUNDS, GRANTS = 7, 20


def measure(results, scratch):
    pool = Pool(WINDOW_MB, scratch / "pool", Ledger(scratch / "ledger"), scratch.joinpath)
    pool.load(reserving=False)
    with ExitStack() as stack:
        accounts = {count: pool.open(Entry(str(uuid.uuid4()))) for count in (FEW, MANY)}
        for count, account in accounts.items():
            stack.callback(account.remove)
            account.provide_window(WINDOW_MB, (os.getuid(), os.getgid()))
            account.grant(count)
        for count in turns.shuffled(accounts, ROUNDS):
            ms = median(_time_a_grant(accounts[count]) for _ in range(GRANTS))
            results.record("grant", f"{count} chunks", 0, ms=round(ms, 3))
    few, many = (median(results.values("grant", f"{n} chunks", "ms")) for n in (FEW, MANY))
    results.figure("grant_growth_10x", many / few, [], at_most=1.5)


def _time_a_grant(account):
    began = time.perf_counter()
    granted = account.grant(GRANTED)
    took_s = time.perf_counter() - began
    account.keep(~granted)
    return 1000 * took_s
