# SPDX-License-Identifier: Apache-2.0
"""Putting back what other tools take from a running domain, where the agent depends on it.

The balloon's target, the burst that is asked for and the soft limit are each put back by
whatever sets them.
"""

import time

from memlego_plugin.host.channel.protocol import PORT_NAME
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.service.events import Events
from memlego_plugin.service.guest import Guest, Run

_CHANNEL = f"<channel type='unix'><target type='virtio' name='{PORT_NAME}'/></channel>"
# Three periods of the statistics.
_SILENCE_S = 3.0
# For a guest that has no balloon driver.
_ASK_AGAIN_S = 30.0


async def keep_statistics(guest: Guest, run: Run) -> None:
    """As after 'virsh dommemstat --period'."""
    now = time.monotonic()
    silent_s = run.sampler.silent_s(now)
    if silent_s > _SILENCE_S and now - run.stats_asked_at > min(silent_s, _ASK_AGAIN_S):
        run.stats_asked_at = now
        await guest.ask(guest.handle.start_stats)


async def put_back(guest: Guest, before: Domain, now: Domain, events: Events) -> bool:
    """`before` and `now` are of one QEMU. Returns whether its XML has changed by this."""
    if not before.spec or now.problem:
        return False
    if not now.spec:
        definition = await guest.ask(guest.handle.definition)
        # To take it from the definition as well is to unset it.
        if not definition or not domain_xml.parse(definition).spec:
            return False
        await guest.ask(guest.handle.set_live_spec, before.spec)
        events.tell(guest, "spec", "its spec was removed by another tool, and is put back")
        return True
    if before.channel and not now.channel:
        await guest.ask(guest.handle.plug, _CHANNEL)
        events.tell(guest, "spec", "its channel was unplugged by another tool, and is put back")
        return True
    return False
