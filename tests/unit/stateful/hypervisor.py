# SPDX-License-Identifier: Apache-2.0
"""libvirt, QEMU and the host's kernel, as far as the agent can tell them from the real ones."""

import asyncio
import itertools
import time
from dataclasses import dataclass, field

from lxml import etree

from memlego_plugin.errors import MemLegoError, NotFoundError, UnavailableError
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.elements import child, from_text, remove, set_size_kb, to_text
from memlego_plugin.host.libvirt.events import Event
from memlego_plugin.host.libvirt.hypervisor import Figures, Presence, Qemu, State
from tests.unit.stateful.clock import Delayed, current_process
from tests.unit.stateful.daemon import GuestOs, Port, members

TICK_S = 0.25
_STEP_MB = 96
_SPEC = f"metadata/{{{domain_xml.NAMESPACE}}}spec"


@dataclass(eq=False)
class WindowFile:
    pages: dict[int, int] = field(default_factory=dict)
    """What each backed chunk holds. Zero is a chunk of zeros."""


class FakeWindow:
    back_end = "fake"

    def __init__(self, hypervisor, mount, _link):
        self._hypervisor = hypervisor
        self.path = mount.name
        self.fills_when_read = hypervisor.is_tmpfs

    def _pages(self):
        if not self.exists():
            raise FileNotFoundError(self.path)
        return self._hypervisor.windows[self.path].pages

    def exists(self):
        return self.path in self._hypervisor.windows

    def create(self, _size_mb, _owner):
        self._hypervisor.windows.setdefault(self.path, WindowFile())
        self._hypervisor.after_write()

    def remove(self):
        self._hypervisor.windows.pop(self.path, None)
        self._hypervisor.after_write()

    def backed_count(self):
        return len(self._pages())

    def backed(self):
        return sum(1 << chunk for chunk in self._pages())

    def back(self, wanted):
        for chunk in members(wanted):
            self._pages().setdefault(chunk, 0)
        self._hypervisor.after_write()

    def punch_all_but(self, kept):
        for chunk in members(self.backed() & ~kept):
            del self._pages()[chunk]
        self._hypervisor.after_write()

    def looks_blank(self, among):
        return sum(1 << chunk for chunk in members(among) if not self._pages().get(chunk))

    def map_into(self, _pid, _start, _wanted):
        """That changes no count."""

    def mark(self, _unused):
        pass

    def stray_pages(self):
        return None


@dataclass
class Image:
    xml: str
    os: GuestOs
    current_mb: int
    plugged_mb: int


class FakeQemu:
    def __init__(self, hypervisor, domain, xml, image):
        parsed, self._hypervisor, self._uuid = domain_xml.parse(xml), hypervisor, domain.uuid
        self.id = next(hypervisor.ids)
        self.root = from_text(xml)
        self.os = image.os if image else GuestOs()
        self.ram_mb = parsed.ram_mb
        self.current_mb = self.target_mb = image.current_mb if image else parsed.ram_mb
        self.plugged_mb = image.plugged_mb if image else 0
        self.requested_mb = parsed.virtio_mem.requested_mb if parsed.virtio_mem else 0
        self.is_paused = self.in_job = self.sends_stats = False
        self.is_alive = True
        self.stats = {}
        self.booted_at = time.monotonic() + hypervisor.dice.uniform(0, 3) * (not image)
        # With no window in the pool, QEMU makes one of its own.
        self.window = (
            hypervisor.windows.get(domain.uuid, WindowFile()) if parsed.window_mb else None
        )
        self.loaded = dict(self.os.data)
        if self.window:
            self.window.pages.update(self.os.data)
        self.port, self.server = Port(self, hypervisor.delay_s), None
        self.path = hypervisor.directory / f"{self.id}.port"
        self._reported_at = 0.0

    @property
    def runs(self):
        return self.is_alive and not self.is_paused and time.monotonic() > self.booted_at

    @property
    def free_mb(self):
        return max(8, self.current_mb + self.plugged_mb - self.os.use_mb)

    def xml(self):
        set_size_kb(self.root, "currentMemory", (self.current_mb + self.plugged_mb) << 10)
        for source in self.root.iterfind("devices/channel/source"):
            source.set("path", str(self.path))
        for window in self.root.iterfind("devices/shmem"):
            child(window, "alias").set("name", "shmem0")
        for target in self.root.iterfind("devices/memory/target"):
            set_size_kb(target, "requested", self.requested_mb << 10)
            set_size_kb(target, "current", self.plugged_mb << 10)
        return to_text(self.root)

    def image(self):
        return Image(self.xml(), self.os, self.current_mb, self.plugged_mb)

    def reboot(self):
        self.os, self.current_mb, self.plugged_mb = GuestOs(), self.ram_mb, 0
        self.booted_at = time.monotonic() + self._hypervisor.dice.uniform(0, 3)
        self.port.unread.clear()
        self._hypervisor.tell(self._uuid, Event.REBOOTED)

    def tick(self):
        if not self.runs:
            return
        now, before = time.monotonic(), (self.os.held, self.current_mb, self.plugged_mb)
        self.current_mb = max(self.target_mb, self.current_mb - _STEP_MB)
        if self.plugged_mb != self.requested_mb:
            self.plugged_mb = max(self.requested_mb, self.plugged_mb - _STEP_MB)
            self._hypervisor.tell(self._uuid, Event.CHANGED)
        if self.sends_stats:
            self.stats = {"last_update": int(now), "unused": self.free_mb << 10}
        self.os.give_back(self._hypervisor.dice)
        self.port.read()
        has_news = before != (self.os.held, self.current_mb, self.plugged_mb)
        if self.os.has_daemon and (has_news or now > self._reported_at + 2):
            self._reported_at = now
            self.port.report()

    def unplug_window(self):
        """The guest's module empties it first."""
        if self.runs and self.window:
            self.os.data, self.os.cache, self.window = {}, 0, None
            remove(self.root.find("devices/shmem"))
            self._hypervisor.tell(self._uuid, Event.CHANGED)


@dataclass(eq=False)
class FakeDomain:
    uuid: str
    name: str
    definition: str | None = None
    qemu: FakeQemu | None = None
    image: Image | None = None
    locks: int = 0
    """While libvirt has it locked, or its QEMU hangs, calls about it wait."""

    def set_live_spec(self, element):
        remove(self.qemu.root.find(_SPEC))
        if element:
            attributes = dict(from_text(element).items())
            etree.SubElement(child(self.qemu.root, "metadata"), _SPEC.partition("/")[2], attributes)


class FakeHandle:
    def __init__(self, hypervisor, uuid):
        self._hypervisor = hypervisor
        self.domain = hypervisor.domains[uuid]

    def _found(self):
        if not self._hypervisor.is_up:
            raise UnavailableError("cannot reach libvirt")
        if not self.domain.definition and not self.domain.qemu:
            raise NotFoundError("no such domain")
        return self.domain

    def _running(self):
        if not self._found().qemu:
            raise MemLegoError("libvirt: domain is not running")
        return self.domain.qemu

    def close(self):
        pass

    def presence(self):
        if qemu := self._found().qemu:
            return Presence(
                State.PAUSED if qemu.is_paused else State.RUNNING, qemu.id, qemu.current_mb
            )
        return Presence(State.SAVED if self.domain.image else State.STOPPED, -1, 0)

    def figures(self, with_job=True):
        qemu = self._running()
        return Figures(qemu.current_mb, qemu.stats, with_job and qemu.in_job)

    def xml(self):
        return self._found().qemu.xml() if self.domain.qemu else self.definition()

    def definition(self):
        return self._found().definition

    def disk_mb(self, _target):
        return 1024

    def start_stats(self):
        self._running().sends_stats = True

    def set_size(self, size_mb):
        self._running().target_mb = size_mb

    def update_device(self, xml):
        self._running().requested_mb = int(from_text(xml).findtext("target/requested")) >> 10

    def plug(self, xml):
        assert not self._running(), f"nothing was unplugged, and the agent plugs {xml}"

    def ask_to_unplug(self, _alias):
        self._running().unplug_window()

    def write_spec(self, spec, undo):
        undo.before = self.definition()
        if not undo.before:
            raise NotFoundError("another program has undefined it")
        self.domain.definition = domain_xml.with_any_spec(undo.before, spec)
        self._hypervisor.after_write()
        if self.domain.qemu:
            undo.live_before = self.domain.qemu.xml()
            self.set_live_spec(spec)

    def revert_spec(self, undo):
        if undo.before and self.definition():
            self.domain.definition = undo.before
        if undo.live_before and self.domain.qemu:
            self.domain.set_live_spec(domain_xml.written_spec(undo.live_before))

    def set_live_spec(self, spec):
        self._running()
        self.domain.set_live_spec(spec and domain_xml.spec_element(spec))
        self._hypervisor.tell(self.domain.uuid, Event.CHANGED)


class FakeFeed:
    """Events are late, and those of a libvirtd that is down are lost."""

    def __init__(self, hypervisor, _uri, on_event, on_listing, on_boot):
        self._hypervisor, self._process = hypervisor, current_process()
        self.on_event, self.on_listing, self.on_boot = on_event, on_listing, on_boot
        self._line = Delayed(hypervisor.delay_s)

    @property
    def connected(self):
        return self._hypervisor.is_up

    def start(self):
        self._hypervisor.feed = self
        self.list()

    def list(self):
        domains = self._hypervisor.domains.values()
        uuids = [domain.uuid for domain in domains if domain.definition or domain.qemu]
        self.send(self.on_listing, uuids, Qemu((0, 0), has_ivshmem=True))

    def send(self, callback, *what):
        def deliver():
            if self._process.is_alive:
                callback(*what)

        if self.connected:
            self._line.later(deliver, context=self._process.context.copy())


class Hypervisor:
    def __init__(self, dice, directory, after_write):
        """`after_write` is called wherever the agent could be killed with a step half done."""
        self.dice, self.directory, self.after_write = dice, directory, after_write
        self.is_tmpfs, self.is_up = dice.random() < 0.5, True
        self.domains, self.windows, self.feed = {}, {}, None
        self.ids = itertools.count(1)

    def delay_s(self):
        return self.dice.choices((0, 0.01, 0.1, 0.7), (80, 14, 5, 1))[0] * self.dice.random()

    async def gate(self, function):
        handle = getattr(function, "__self__", None)
        while isinstance(handle, FakeHandle) and handle.domain.locks:  # noqa: ASYNC110
            await asyncio.sleep(TICK_S)

    def tell(self, uuid, event):
        if self.feed:
            self.feed.send(self.feed.on_event, uuid, event)

    async def launch(self, domain, xml, image):
        qemu = FakeQemu(self, domain, xml, image)
        if "<channel" in xml:
            loop = asyncio.get_running_loop()
            qemu.server = await loop.create_unix_server(lambda: qemu.port, qemu.path)
        domain.qemu = qemu
        if self.feed and not image:
            self.feed.send(self.feed.on_boot, domain.uuid, qemu.id)
        self.tell(domain.uuid, Event.CHANGED)

    def destroy(self, domain):
        if qemu := domain.qemu:
            domain.qemu, qemu.is_alive = None, False
            for end in filter(None, (qemu.server, qemu.port.transport)):
                end.close()
            self.tell(domain.uuid, Event.CHANGED)

    def define(self, domain, xml):
        domain.definition = xml
        self.tell(domain.uuid, Event.CHANGED)

    def qemus(self):
        return [domain.qemu for domain in self.domains.values() if domain.qemu]

    def find_qemu(self, uuid):
        qemu = self.domains[uuid].qemu
        return qemu and qemu.id

    def resident_mb(self, pid, _pooled_mb):
        return sum(qemu.current_mb + qemu.plugged_mb for qemu in self.qemus() if qemu.id == pid)

    def address_of(self, pid, path):
        window = self.windows.get(path)
        return any(window and qemu.id == pid and qemu.window is window for qemu in self.qemus())
