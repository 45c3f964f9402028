# SPDX-License-Identifier: Apache-2.0
"""The driver's calls to the agent, and what becomes of each when the agent is down."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from memlego_plugin.api.client import Client
from memlego_plugin.errors import InvalidError, MemLegoError, UnavailableError
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.spec import Spec

LOG = logging.getLogger("nova.virt.memlego")

# nova holds its resource tracker's lock during some of these.
_QUICK_S = 10.0
_LIVE_MIGRATION_S = 600
_COLD_MIGRATION_S = 3600
_REBUILD_S = 600


class Agent:
    def __init__(self, socket: Path, timeout_s: float) -> None:
        self._quick = Client(socket, _QUICK_S)
        self._patient = Client(socket, timeout_s)

    def capacity(self) -> Mapping[str, Any]:
        return dict(self._quick.call("capacity"))

    def note_placement(self, has_floors: bool) -> None:
        """So that a drain knows when it is done. The next report tries again."""
        with suppress(MemLegoError):
            self._quick.call("in_placement", floors=has_floors)

    def share_report(self, stats: Mapping[str, str]) -> None:
        """So that the operator's commands can judge by what the scheduler has."""
        with suppress(MemLegoError):
            self._quick.call("keep_report", stats=stats)

    @contextmanager
    def admitting(self, uuid: str, ram_mb: int, spec: Spec | None) -> Iterator[None]:
        """Hold a place for an instance that is new here. Only a managed one needs the agent."""
        with ExitStack() as stack:
            with _optional(uuid, unless=bool(spec)):
                stack.enter_context(self._quick.holding("admit", **_claim(uuid, ram_mb, spec)))
            yield

    @contextmanager
    def keeping(self, uuid: str, ram_mb: int, spec: Spec | None) -> Iterator[bool]:
        """Hold the place of an instance that has one. Yields whether the agent is there."""
        with ExitStack() as stack:
            answered = False
            with _optional(uuid):
                claim = _claim(uuid, ram_mb, spec)
                stack.enter_context(self._quick.holding("admit", resident=True, **claim))
                answered = True
            yield answered

    def expect_rebuild(self, uuid: str, ram_mb: int, spec: Spec | None, is_new: bool) -> None:
        """Keep its place, and what memory it has, until its new QEMU is about to start."""
        with _optional(uuid, unless=is_new and bool(spec)):
            claim = _claim(uuid, ram_mb, spec)
            self._quick.call("reserve", for_s=_REBUILD_S, resident=not is_new, **claim)

    @contextmanager
    def starting(self, xml: str, replacing_qemu: bool = False) -> Iterator[None]:
        """Keep room for a domain to start, and its window ready."""
        domain = domain_xml.parse(xml)
        with self.keeping(domain.uuid, domain.budgeted_mb, domain.spec) as answered:
            try:
                with _optional(domain.uuid):
                    if answered and replacing_qemu:
                        self._patient.call("prepare_reboot", uuid=domain.uuid)
                    elif answered:
                        self._patient.call("prepare_start", xml=xml)
            except MemLegoError as error:
                if domain.spec:
                    raise
                LOG.warning("Instance %s is not managed, and starts anyway: %s", domain.uuid, error)
            yield

    @contextmanager
    def saving(self, xml: str) -> Iterator[None]:
        """libvirt refuses to save a region. A cache would only make the image larger."""
        domain = domain_xml.parse(xml)
        with ExitStack() as stack:
            if domain.window_mb or (domain.spec and domain.spec.group) or domain.region:
                with _optional(domain.uuid, unless=bool(domain.region)):
                    stack.enter_context(self._patient.holding("freeze", name=domain.uuid))
            yield

    def check_arrival(
        self, uuid: str, ram_mb: int, spec: Spec | None, source: str | None, host: str
    ) -> None:
        """Whether an instance could live-migrate to this host, which nova calls `host`.

        `source` is the host whose agent this one must be able to reach, if any.
        """
        with _optional(uuid, unless=bool(spec)):
            told = self.capacity()
            if spec and not told["messaging"]:
                raise InvalidError(f"the agent of {host} needs [DEFAULT] transport_url")
            if spec and told["name"] != host:
                raise InvalidError(
                    f"the agent is called {told['name']!r}: set [host] name = {host}"
                )
            self._patient.call("check_arrival", source=source, **_claim(uuid, ram_mb, spec))

    def check_departure(self, domain: Domain, is_paused: bool) -> None:
        """Changes nothing, as nova may yet find another reason for the instance to stay."""
        if not self.capacity()["messaging"]:
            raise InvalidError("the agent of the source needs [DEFAULT] transport_url")
        if domain.region and is_paused:
            raise InvalidError(
                f"{domain.name!r} must give up its trust group's region for this, "
                "but it is paused: let it run first"
            )

    def expect_unmanaged(self, uuid: str, ram_mb: int, host: str | None = None) -> None:
        with _optional(uuid):
            claim = _claim(uuid, ram_mb, None)
            self._patient.call(
                "reserve", host=host, for_s=_LIVE_MIGRATION_S, arriving=True, **claim
            )

    def reserve(self, uuid: str, ram_mb: int, spec: Spec, host: str) -> bool:
        """Keep a place on `host` during a cold migration. Returns whether it could be asked."""
        try:
            told = self.capacity()
        except UnavailableError:
            # Instances must be able to leave a host whose agent is broken.
            return False
        if not told["messaging"] and told["name"] != host:
            return False
        claim = _claim(uuid, ram_mb, spec)
        self._patient.call("reserve", host=host, for_s=_COLD_MIGRATION_S, **claim)
        return True

    def adopt(self, uuid: str, ram_mb: int, spec: Spec | None) -> None:
        """With no `spec`, it gets all of its RAM back, if there is room for that."""
        if spec:
            self._patient.call("adopt", name=uuid, min_mb=spec.min_mb)
            return
        with ExitStack() as stack:
            # A drain has its own plan for the room. Otherwise even a stopped instance needs some.
            if not self.capacity()["draining"]:
                stack.enter_context(self._quick.holding("admit", **_claim(uuid, ram_mb, None)))
            self._patient.call("unset_spec", name=uuid)

    def hand_over(self, uuid: str, host: str) -> None:
        self._patient.call("hand_over", uuid=uuid, host=host)

    def release(self, uuid: str, host: str | None = None) -> None:
        """Never fails: what is not released runs out by itself."""
        try:
            (self._patient if host else self._quick).call("release", uuid=uuid, host=host)
        except MemLegoError as error:
            LOG.warning("Cannot release instance %s: %s", uuid, error)


def _claim(uuid: str, ram_mb: int, spec: Spec | None) -> dict[str, object]:
    return {"uuid": uuid, "ram_mb": ram_mb, "keys": spec.to_keys() if spec else None}


@contextmanager
def _optional(uuid: str, unless: bool = False) -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        if unless:
            raise
        LOG.warning("Instance %s goes ahead without the MemLego agent: %s", uuid, error)
