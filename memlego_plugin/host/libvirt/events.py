# SPDX-License-Identifier: Apache-2.0
"""libvirt's events, over a connection that mends itself."""

import enum
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import libvirt

from memlego_plugin.errors import MemLegoError
from memlego_plugin.host.libvirt.hypervisor import Qemu, probe, translated_errors

LOG = logging.getLogger(__name__)

_RETRY_S = 1.0
_RELIST_S = 30.0


class Event(enum.Enum):
    CHANGED = enum.auto()
    REBOOTED = enum.auto()
    RESIZED = enum.auto()


class EventFeed:
    """Calls back from threads of its own. An event only says where to look.

    `on_listing` gets what the host's QEMU is like, and the UUIDs of the domains to look at: all
    on a new connection, and then any that has come, gone or restarted with no event.
    `on_boot` gets a domain's UUID and ID when its QEMU has started with no image.
    """

    def __init__(
        self,
        uri: str,
        on_event: Callable[[str, Event], object],
        on_listing: Callable[[list[str], Qemu], object],
        on_boot: Callable[[str, int], object],
    ) -> None:
        self._uri = uri
        self._on_event = on_event
        self._on_listing = on_listing
        self._on_boot = on_boot
        self.connected = False

    def start(self) -> None:
        libvirt.virEventRegisterDefaultImpl()
        for target in (self._dispatch, self._stay_connected):
            threading.Thread(target=target, name=target.__name__, daemon=True).start()

    def _dispatch(self) -> None:
        while True:
            libvirt.virEventRunDefaultImpl()

    def _stay_connected(self) -> None:
        last_error = None
        while True:
            try:
                with translated_errors():
                    self._follow()
            except MemLegoError as error:
                if str(error) != last_error:
                    LOG.warning("No events from %s, trying again: %s", self._uri, error)
                last_error = str(error)
            self.connected = False
            time.sleep(_RETRY_S)

    def _follow(self) -> None:
        closed = threading.Event()
        connection = libvirt.open(self._uri)
        try:
            connection.registerCloseCallback(lambda *_: closed.set(), None)
            for kind, event in (
                (libvirt.VIR_DOMAIN_EVENT_ID_REBOOT, Event.REBOOTED),
                (libvirt.VIR_DOMAIN_EVENT_ID_METADATA_CHANGE, Event.CHANGED),
                (libvirt.VIR_DOMAIN_EVENT_ID_DEVICE_ADDED, Event.CHANGED),
                (libvirt.VIR_DOMAIN_EVENT_ID_DEVICE_REMOVED, Event.CHANGED),
                (libvirt.VIR_DOMAIN_EVENT_ID_MEMORY_DEVICE_SIZE_CHANGE, Event.CHANGED),
                (libvirt.VIR_DOMAIN_EVENT_ID_TUNABLE, Event.CHANGED),
                (libvirt.VIR_DOMAIN_EVENT_ID_BALLOON_CHANGE, Event.RESIZED),
            ):
                connection.domainEventRegisterAny(None, kind, self._pass_on, event)
            lifecycle = libvirt.VIR_DOMAIN_EVENT_ID_LIFECYCLE
            connection.domainEventRegisterAny(None, lifecycle, self._lifecycle, None)
            qemu = probe(connection)
            LOG.info("Following the domains of %s", self._uri)
            known: dict[str, int] = {}
            while not closed.is_set():
                ids = {domain.UUIDString(): domain.ID() for domain in connection.listAllDomains()}
                self._on_listing(
                    [key for key in known | ids if known.get(key) != ids.get(key)], qemu
                )
                known = ids
                self.connected = True
                closed.wait(_RELIST_S)
        finally:
            with suppress(libvirt.libvirtError):
                connection.unregisterCloseCallback()
            with suppress(libvirt.libvirtError):
                connection.close()

    def _lifecycle(self, _: object, domain: libvirt.virDomain, *what: object) -> None:
        if what[:2] == (libvirt.VIR_DOMAIN_EVENT_STARTED, libvirt.VIR_DOMAIN_EVENT_STARTED_BOOTED):
            self._on_boot(domain.UUIDString(), domain.ID())
        self._on_event(domain.UUIDString(), Event.CHANGED)

    def _pass_on(self, _: object, domain: libvirt.virDomain, *rest: Event) -> None:
        self._on_event(domain.UUIDString(), rest[-1])
