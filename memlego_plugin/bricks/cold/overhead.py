# SPDX-License-Identifier: Apache-2.0
"""Charging each QEMU its measured overhead, so that this does not come out of its guest's floor."""

from collections.abc import Sequence
from dataclasses import replace

from memlego_plugin.bricks.cold.guest import GuestCold
from memlego_plugin.core import commitments
from memlego_plugin.core.state import HostState, Paging
from memlego_plugin.policy import admission
from memlego_plugin.policy.shares import Claim, split

# A guest can make its QEMU grow, and must not take the whole host's capacity by that.
_MOST_OF_RAM_ONE_IN = 4


def charge(host: HostState, paging: Paging, running: Sequence[GuestCold]) -> None:
    """Only out of what is promised to nobody, so that the protections never exceed the budget."""
    expected_mb, claims, count, granted = host.settings.overhead_mb, {}, 1, {}
    for own in running:
        run, domain = own.guest.run, own.guest.domain
        if run and domain and own.usage:
            extra_mb = run.own_mb + own.usage.page_tables_mb - expected_mb
            if (most_mb := min(extra_mb, domain.ram_mb // _MOST_OF_RAM_ONE_IN)) > 0:
                claims[own.guest.uuid] = Claim(0, most_mb, 1)
    if claims:
        room = replace(commitments.capacity(host), overhead_mb=expected_mb)
        made = [*commitments.by_guest(host).values()]
        granted = split(max(0, room.budget_mb - admission.needed_mb(room, made)), claims)
        count = max(1, len(made))
    for own in running:
        own.extra_overhead_mb = granted.get(own.guest.uuid, 0)
    paging.extra_overhead_mb = sum(granted.values()) // count
