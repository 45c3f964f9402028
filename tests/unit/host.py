# SPDX-License-Identifier: Apache-2.0
"""The agent's accounts of a host whose guests are made up."""

import time
from dataclasses import replace
from unittest import mock

from memlego_plugin import conf
from memlego_plugin.core.run import Run
from memlego_plugin.core.sampler import Sampler
from memlego_plugin.core.state import HostState
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import State
from memlego_plugin.pool.ledger import Entry, Ledger
from memlego_plugin.pool.pool import Pool
from memlego_plugin.service.bricks import BRICKS
from memlego_plugin.spec import Spec


def host_in(directory, **settings):
    settings = replace(conf.load([]), state_dir=directory, pool_mb=0, pages_out=False, **settings)
    pool = Pool(0, directory / "pool", Ledger(directory / "ledger"), directory.joinpath)
    host = HostState(settings, pool, BRICKS)
    host.complete.set()
    return host


def define(host, name, ram_mb, min_mb):
    domain = Domain(name, name, ram_mb, ram_mb, Spec(min_mb=min_mb), None, 0, None, None)
    host.pool.open(Entry(uuid=name, name=name, admitted=domain.terms))
    guest = host.add_guest(name, mock.Mock())
    guest.domain, guest.state = domain, State.STOPPED
    return guest


def start(guest, size_mb):
    guest.run = Run(1, Sampler(time.monotonic()), size_mb, seen_at=time.monotonic() + 60)
    guest.run.aim(size_mb)
    guest.state, guest.starting_mb = State.RUNNING, 0
    return guest
