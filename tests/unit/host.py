# SPDX-License-Identifier: Apache-2.0
"""The agent's accounts of a host whose guests are made up."""

import time
from dataclasses import replace
from unittest import mock

from memlego_plugin import conf
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.pool.ledger import Entry, Ledger
from memlego_plugin.pool.pool import Pool
from memlego_plugin.service.books import Books
from memlego_plugin.service.guest import Guest, Run
from memlego_plugin.service.sampler import Sampler
from memlego_plugin.spec import Spec


def books_in(directory, **settings):
    settings = replace(conf.load([]), state_dir=directory, pool_mb=0, **settings)
    pool = Pool(0, directory / "pool", Ledger(directory / "ledger"), directory.joinpath)
    books = Books(settings, pool, mock.Mock())
    books.complete.set()
    return books


def define(books, name, ram_mb, min_mb):
    domain = Domain(name, name, ram_mb, ram_mb, Spec(min_mb=min_mb), None, 0, None, None)
    account = books.pool.open(Entry(uuid=name, name=name, admitted=domain.terms))
    books.guests[name] = Guest(name, mock.Mock(), account, domain, State.STOPPED)
    return books.guests[name]


def start(guest, size_mb):
    guest.run = Run(1, Sampler(time.monotonic()), size_mb, seen_at=time.monotonic() + 60)
    guest.run.aim(size_mb)
    guest.state, guest.starting_mb = State.RUNNING, 0
    return guest
