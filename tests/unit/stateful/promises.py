# SPDX-License-Identifier: Apache-2.0
"""What must hold at every moment, and what must come to hold once the host is left alone."""

import logging
import re
import time

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.host.libvirt import domain_xml
from tests.unit.stateful.host import OVERHEAD_MB

# Long enough for every decision that was made before a shock to have been applied.
_CALM_S = 10.0
# No guest here misbehaves, and no repair is impossible.
_NEVER = re.compile("is ignored|Cannot put back what")


class Promises:
    def __init__(self, host, floors_mb):
        self._host = host
        self._floors_mb = floors_mb
        self._shaken_at = -_CALM_S
        self._overfilled_at = -_CALM_S
        self._records_seen = 0
        self.reserved = {}
        """The terms that an agent has agreed to ahead of a domain. They end with that agent."""

    def excuse(self):
        """A guest has taken RAM that no agent has made room for. The host's swap covers that."""
        self._shaken_at = time.monotonic()

    def excuse_pool(self):
        """What an image brings is taken in, whether or not the pool has room."""
        self._overfilled_at = self._shaken_at = time.monotonic()

    def check(self):
        self._check_log()
        for domain in self._host.hypervisor.domains.values():
            if domain.qemu:
                assert domain.qemu.target_mb >= self._floors_mb[domain.uuid], "below its floor"
                self._check_chunks(domain, domain.qemu)
        self._check_budget()
        self._check_admissions()

    def _check_log(self):
        records, self._records_seen = (
            self._host.records[self._records_seen :],
            len(self._host.records),
        )
        for record in records:
            text = record.getMessage()
            is_fault = record.exc_info or record.levelno > logging.WARNING or _NEVER.search(text)
            assert not is_fault or "No new guest" in text, logging.Formatter().format(record)

    def _check_chunks(self, domain, qemu):
        lost = [
            chunk for chunk, data in qemu.os.data.items() if qemu.window.pages.get(chunk) != data
        ]
        assert not lost, f"{domain.name} has lost the data in chunks {lost}"
        if qemu.os.data and qemu.window is self._host.hypervisor.windows.get(domain.uuid):
            # What an image has brought is in the ledger only once the guest has reported it.
            granted = [c for c, data in qemu.os.data.items() if qemu.loaded.get(c) != data]
            unknown = [c for c in granted if not self._host.ledger[domain.uuid].held >> c & 1]
            assert not unknown, f"the ledger lacks chunks {unknown} of {domain.name}"

    def pool_use_mb(self):
        qemus = self._host.hypervisor.qemus()
        return sum(len(qemu.os.data) * CHUNK_MB + qemu.plugged_mb for qemu in qemus)

    def use_mb(self):
        qemus = self._host.hypervisor.qemus()
        return sum(qemu.current_mb + OVERHEAD_MB for qemu in qemus) + self.pool_use_mb()

    def _check_budget(self):
        settings, now = self._host.settings, time.monotonic()
        is_stuck = any(domain.locks for domain in self._host.hypervisor.domains.values())
        is_stuck = is_stuck or not self._host.hypervisor.is_up or not self._host.has_agent
        is_stuck = is_stuck or any(not qemu.runs for qemu in self._host.hypervisor.qemus())
        over_pool = self.pool_use_mb() > settings.pool_mb
        if now < self._overfilled_at + _CALM_S:
            self._overfilled_at = now if over_pool or is_stuck else self._overfilled_at
        else:
            assert not over_pool, f"guests hold {self.pool_use_mb()} MiB of the pool"
        # The pool is set aside whole, so an excuse lasts until there is room for all of it.
        is_tight = self.use_mb() - self.pool_use_mb() + settings.pool_mb > settings.budget_mb
        if now < self._shaken_at + _CALM_S:
            self._shaken_at = now if is_tight or is_stuck else self._shaken_at
        else:
            assert self.use_mb() <= settings.budget_mb, f"guests hold {self.use_mb()} MiB"

    def _check_admissions(self):
        admitted = {key: entry.admitted for key, entry in self._host.ledger.items()}
        admitted |= {key: terms for key, (agent, terms) in self.reserved.items() if agent.is_alive}
        terms = [each for each in admitted.values() if each]
        needed_mb = (
            sum(floor_mb + OVERHEAD_MB for _, floor_mb in terms) + self._host.settings.pool_mb
        )
        needed_mb += max((ram_mb - floor_mb for ram_mb, floor_mb in terms), default=0)
        assert needed_mb <= self._host.settings.budget_mb, f"too much is promised: {admitted}"

    def check_at_rest(self, status, drain):
        """No operation is under way, and every part has been up for a while."""
        host, told = self._host, {guest["uuid"]: guest for guest in status["guests"]}
        assert status["host"]["pool_granted_mb"] <= host.settings.pool_mb
        if drain["draining"]:
            assert not [guest for guest in drain["guests"] if guest["stage"] == "leaving"]
        for uuid, domain in host.hypervisor.domains.items():
            entry, window = host.ledger.get(uuid), host.hypervisor.windows.get(uuid)
            if domain.is_absent:
                assert (entry, window, host.state.guests.get(uuid)) == (None, None, None)
                continue
            guest = host.state.guests[uuid]
            assert (guest.busy, guest.expected, guest.starting_mb) == (False, None, 0)
            if domain.qemu:
                self._check_running(domain.qemu, told[uuid], entry, window)
                continue
            assert told[uuid]["charged_mb"] == 0
            if not domain.image:
                left = entry and (entry.held or entry.burst_mb), window and window.pages
                assert not any(left), f"{domain.name} is stopped, and keeps {left}"

    def _check_running(self, qemu, told, entry, window):
        assert (told["current_mb"], told["burst_mb"]) == (qemu.current_mb, qemu.plugged_mb)
        if qemu.window and qemu.window is window:
            assert entry.held == qemu.os.held, f"{told['name']} and the ledger disagree"
            assert len(window.pages) == entry.held.bit_count()
        if not domain_xml.parse(qemu.xml()).spec:
            assert (qemu.os.data, qemu.plugged_mb) == ({}, 0)
            lacks_mb = qemu.ram_mb - qemu.current_mb
            spare_mb = self._host.settings.budget_mb - self.use_mb() - self._host.settings.pool_mb
            assert not lacks_mb or spare_mb < CHUNK_MB * 16, f"{told['name']} lacks {lacks_mb} MiB"
