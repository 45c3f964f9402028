# SPDX-License-Identifier: Apache-2.0
"""libvirt's view of one domain. Every call can block for as long as its QEMU hangs."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

import libvirt

from memlego_plugin.enums import StrEnum
from memlego_plugin.errors import MemLegoError, NotFoundError, UnavailableError, suggest
from memlego_plugin.host.libvirt import definition, domain_xml, soft_limit, stale_watches
from memlego_plugin.host.libvirt.connections import Connections, Line, is_out_of_reach
from memlego_plugin.host.libvirt.definition import Undo
from memlego_plugin.spec import Spec

# QEMU takes no second request to unplug a device for five seconds.
UNPLUG_AGAIN_S = 5.5
_STATS_PERIOD_S = 1

# Errors are raised; libvirt would print each one as well.
libvirt.registerErrorHandler(lambda _context, _error: None, None)


class State(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    SAVED = "saved"
    STOPPED = "stopped"

    @property
    def active(self) -> bool:
        return self in (State.RUNNING, State.PAUSED)


@dataclass(frozen=True)
class Presence:
    state: State
    run_id: int
    """Differs for each QEMU process."""
    current_mb: int


@dataclass(frozen=True)
class Figures:
    current_mb: int
    stats: Mapping[str, int]
    """As virDomainMemoryStats has them. The guest wrote them."""
    in_job: bool
    """A migration, save or dump is under way."""


@dataclass(frozen=True)
class Qemu:
    """What holds for every QEMU of the host."""

    owner: tuple[int, int]
    has_ivshmem: bool
    has_virtio_mem: bool = True


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except libvirt.libvirtError as error:
        if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN:
            raise NotFoundError(str(error)) from error
        if is_out_of_reach(error):
            raise UnavailableError(f"cannot reach libvirt: {error}") from error
        raise MemLegoError(f"libvirt: {error}") from error


def probe(connection: libvirt.virConnect) -> Qemu:
    def has(device: str, xml: str) -> bool:
        try:
            # Domain capabilities say nothing of these devices.
            connection.domainXMLToNative("qemu-argv", xml)
        except libvirt.libvirtError as error:
            # Any other failure is no evidence, and a start would give its reason.
            return device not in str(error)
        return True

    return Qemu(
        domain_xml.default_owner(connection.getCapabilities()),
        has_ivshmem=has("ivshmem", domain_xml.window_probe()),
        has_virtio_mem=has("virtio-mem", domain_xml.burst_probe()),
    )


def find_uuid(uri: str, name: str) -> str:
    """The domain called `name`, or with that UUID."""
    with translated_errors(), closing(libvirt.open(uri)) as connection:
        with suppress(libvirt.libvirtError, ValueError):
            return str(connection.lookupByName(name).UUIDString())
        # Listing waits for every domain that libvirt has locked, so it comes second.
        names = {domain.UUIDString(): domain.name() for domain in connection.listAllDomains()}
    for uuid, known in names.items():
        if name in (known, uuid):
            return str(uuid)
    fix = suggest(name, names.values()) if 0 < len(names) <= 20 else "see 'virsh list --all'"
    raise NotFoundError(f"libvirt has no domain {name!r}: {fix}")


def set_spec(domain: libvirt.virDomain, spec: Spec | None, flags: int) -> None:
    definition.set_spec_element(domain, domain_xml.spec_element(spec) if spec else None, flags)


class DomainHandle:
    def __init__(self, uri: str, uuid: str, connections: Connections | None = None) -> None:
        """A program with many handles gives them the same `connections` to `uri`."""
        self._uuid = uuid
        self._connections = connections or Connections(uri)
        self._calling = threading.Lock()
        """One call at a time, as each that waits for a hung QEMU takes a worker of libvirtd's."""

    def close(self) -> None:
        self._connections.close_idle()

    def presence(self) -> Presence:
        with self._domain() as domain:
            code, _, current_kb, *_ = domain.info()
            if code == libvirt.VIR_DOMAIN_SHUTOFF:
                state = State.SAVED if domain.hasManagedSaveImage() else State.STOPPED
            elif code in (libvirt.VIR_DOMAIN_RUNNING, libvirt.VIR_DOMAIN_SHUTDOWN):
                state = State.RUNNING
            else:
                state = State.PAUSED
            return Presence(state, domain.ID(), current_kb >> 10)

    def figures(self, with_job: bool = True) -> Figures:
        with self._domain(afresh=False) as domain:
            return _figures(domain, with_job)

    def figures_over(self, line: Line) -> Figures:
        """For `figures_of`."""
        with self._calling:
            return _figures(line.domain(self._uuid, afresh=False), with_job=False)

    def xml(self) -> str:
        with self._domain() as domain:
            return str(domain.XMLDesc())

    def definition(self) -> str | None:
        """What the next start will use, passwords and all. None for a transient domain."""
        with self._domain() as domain:
            return definition.read(domain) if domain.isPersistent() else None

    def disk_mb(self, target: str) -> int:
        with self._domain() as domain:
            return int(domain.blockInfo(target)[0]) >> 20

    def start_stats(self) -> None:
        with self._domain() as domain:
            domain.setMemoryStatsPeriod(_STATS_PERIOD_S, libvirt.VIR_DOMAIN_AFFECT_LIVE)

    def start_dirty_rate(self, period_s: int, by_sampling: bool) -> None:
        with self._domain() as domain:
            if by_sampling:
                mode = libvirt.VIR_DOMAIN_DIRTYRATE_MODE_PAGE_SAMPLING
            elif domain_xml.has_dirty_ring(domain.XMLDesc()):
                mode = libvirt.VIR_DOMAIN_DIRTYRATE_MODE_DIRTY_RING
            else:
                mode = libvirt.VIR_DOMAIN_DIRTYRATE_MODE_DIRTY_BITMAP
            domain.startDirtyRateCalc(period_s, mode)

    def dirty_rate(self) -> int | None:
        """In MiB a second. None until it has been measured."""
        with self._domain() as domain:
            kind = libvirt.VIR_DOMAIN_STATS_DIRTYRATE
            for _, stats in domain.connect().domainListGetStats([domain], kind):
                if stats.get("dirtyrate.calc_status") == libvirt.VIR_DOMAIN_DIRTYRATE_MEASURED:
                    return int(stats["dirtyrate.megabytes_per_second"])
            return None

    def set_size(self, size_mb: int) -> None:
        with self._domain(afresh=False) as domain:
            domain.setMemoryFlags(size_mb << 10, libvirt.VIR_DOMAIN_AFFECT_LIVE)

    def confine(self, mark: soft_limit.Mark | None, share_mb: int, limit_mb: int) -> None:
        with self._domain() as domain:
            soft_limit.impose(domain, mark, share_mb, limit_mb)

    def release(self, mark: soft_limit.Mark) -> None:
        with self._domain() as domain:
            soft_limit.lift(domain, mark)

    def update_device(self, xml: str) -> None:
        with self._domain() as domain:
            domain.updateDeviceFlags(xml, libvirt.VIR_DOMAIN_AFFECT_LIVE)

    def plug(self, xml: str) -> None:
        with self._domain() as domain:
            domain.attachDeviceFlags(xml, libvirt.VIR_DOMAIN_AFFECT_LIVE)

    def ask_to_unplug(self, alias: str) -> None:
        """The device goes when the guest lets go of it."""
        with self._domain() as domain:
            domain.detachDeviceAlias(alias, libvirt.VIR_DOMAIN_AFFECT_LIVE)

    def clear_stale_watches(self) -> None:
        with self._domain() as domain:
            stale_watches.clear(domain)

    def write_spec(self, spec: Spec | None, undo: Undo) -> None:
        with self._domain() as domain:
            definition.write_spec(domain, spec, undo)

    def revert_spec(self, undo: Undo) -> None:
        with self._domain() as domain:
            definition.revert(domain, undo)

    def set_live_spec(self, spec: Spec | None) -> None:
        with self._domain() as domain:
            set_spec(domain, spec, libvirt.VIR_DOMAIN_AFFECT_LIVE)

    @contextmanager
    def _domain(self, afresh: bool = True) -> Iterator[libvirt.virDomain]:
        lent = self._connections.domain(self._uuid, afresh)
        with self._calling, translated_errors(), lent as domain:
            yield domain


def figures_of(handles: Iterable[DomainHandle], connections: Connections) -> Iterator[Figures]:
    """One after another on one connection, and without their jobs. The first error ends it."""
    with translated_errors(), connections.line() as line:
        for handle in handles:
            yield handle.figures_over(line)


def _figures(domain: libvirt.virDomain, with_job: bool) -> Figures:
    in_job = with_job and domain.jobInfo()[0] != libvirt.VIR_DOMAIN_JOB_NONE
    stats = domain.memoryStats()
    current_kb = stats["actual"] if "actual" in stats else domain.info()[2]
    return Figures(-(-current_kb // 1024), stats, in_job)
