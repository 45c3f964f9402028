# SPDX-License-Identifier: Apache-2.0
"""How fast guests write to their RAM, which decides how long they take to migrate."""

import asyncio
from collections.abc import Iterable

import async_timeout

from memlego_plugin.core.guest import Guest
from memlego_plugin.errors import MemLegoError
from memlego_plugin.host.libvirt.hypervisor import State

_PERIOD_S = 1
_PATIENCE_S = 6
_POLL_S = 0.1


class DirtyRates:
    """Measured only on request, as that slows a guest's writes meanwhile."""

    def __init__(self) -> None:
        # QEMU takes one measurement at a time.
        self._lock = asyncio.Lock()

    async def measure(self, guests: Iterable[Guest]) -> dict[str, dict[str, object]]:
        """For each that is running, by UUID."""
        running = [guest for guest in guests if guest.state is State.RUNNING]
        async with self._lock:
            rates = await asyncio.gather(*map(_describe, running))
        return {guest.uuid: rate for guest, rate in zip(running, rates, strict=True)}


async def _describe(guest: Guest) -> dict[str, object]:
    try:
        async with async_timeout.timeout(_PATIENCE_S):
            return {"mb_per_second": await _measure(guest), "missing_because": None}
    except asyncio.TimeoutError:
        reason = f"its QEMU gave none in {_PATIENCE_S} s"
    except MemLegoError as error:
        reason = str(error)
    return {"mb_per_second": None, "missing_because": reason}


async def _measure(guest: Guest) -> int:
    assert guest.domain
    # Only KVM logs writes.
    by_sampling = guest.domain.is_emulated
    await guest.call_libvirt(guest.handle.start_dirty_rate, _PERIOD_S, by_sampling)
    await asyncio.sleep(_PERIOD_S)
    while True:
        await asyncio.sleep(_POLL_S)
        if (rate := await guest.call_libvirt(guest.handle.dirty_rate)) is not None:
            return rate
