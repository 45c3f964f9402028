# SPDX-License-Identifier: Apache-2.0
"""Putting back the spec and the channel, if another tool takes them from a running domain.

Whatever sets something else, such as a size or a soft limit, puts that back itself.
"""

import logging

from memlego_plugin.core.guest import Guest
from memlego_plugin.core.state import HostState
from memlego_plugin.errors import MemLegoError
from memlego_plugin.host.channel.protocol import PORT_NAME
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.host.libvirt.hypervisor import Presence, State

LOG = logging.getLogger(__name__)

_CHANNEL = f"<channel type='unix'><target type='virtio' name='{PORT_NAME}'/></channel>"


async def repair(host: HostState, guest: Guest, presence: Presence, now: Domain) -> bool:
    """`now` has just been read. Returns whether the domain's XML has changed by this."""
    run, before, call = guest.run, guest.domain, guest.call_libvirt
    is_same = run and run.id == presence.run_id and presence.state is State.RUNNING
    if not (is_same and before and before.spec) or now.problem:
        return False
    if guest.busy or host.settings.observes:
        return False
    try:
        if not now.spec:
            definition = await call(guest.handle.definition)
            # To take it from the definition as well is to unset it.
            if not definition or not domain_xml.parse(definition).spec:
                return False
            await call(guest.handle.set_live_spec, before.spec)
            lost = "its spec was removed"
        elif before.channel and not now.channel:
            await call(guest.handle.plug, _CHANNEL)
            lost = "its channel was unplugged"
        else:
            return False
    except MemLegoError as error:
        # A domain that has stopped since `presence` was read has lost nothing.
        if (await call(guest.handle.presence)).run_id == presence.run_id:
            LOG.warning("Cannot put back what %r has lost: %s", guest.name, error)
        return False
    host.events.tell(guest, "spec", f"{lost} by another tool, and is put back")
    return True
