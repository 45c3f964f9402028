# SPDX-License-Identifier: Apache-2.0
"""What operators, nova, tenants and faults do to a host, in a seeded order."""

import asyncio
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from uuid import UUID

from memlego_plugin.api.client import AgentDownError
from memlego_plugin.errors import MemLegoError, NoRoomError
from memlego_plugin.host.libvirt import domain_xml
from memlego_plugin.host.libvirt.events import Event
from memlego_plugin.spec import Spec
from tests.unit.stateful.daemon import GuestOs
from tests.unit.stateful.hypervisor import TICK_S, FakeDomain, Image
from tests.unit.stateful.promises import Promises

RAM_MB = 512
SPECS = (
    Spec(128, swap_mb=32),
    Spec(128, swap_mb=16, cache_mb=32),
    Spec(192, swap_mb=32, burst_mb=128),
    Spec(256),
)
BUDGETS_MB = 1130, 1300, 1700, 2240
"""From room for three of those guests' floors, to room for all that they could take."""
POOL_MB = 64
_REST_S = 45
_LONGEST_STEP_S = 200

_XML = """<domain type='qemu'><name>{name}</name><uuid>{uuid}</uuid>
<memory unit='M'>{ram_mb}</memory><devices><memballoon model='virtio'/>
<disk device='disk'><target dev='vdb'/><serial>swap</serial></disk></devices></domain>"""


@dataclass(eq=False)
class Instance(FakeDomain):
    spec: Spec | None = None
    is_in_use: bool = False
    """nova and libvirt each do one thing at a time to an instance."""

    def xml(self, spec):
        return domain_xml.with_any_spec(_XML.format(**vars(self), ram_mb=RAM_MB), spec)

    def claim(self):
        return {"uuid": self.uuid, "ram_mb": RAM_MB, "keys": self.spec.to_keys()}

    @property
    def is_absent(self):
        return not self.definition and not self.qemu

    @property
    def runs(self):
        return bool(self.qemu and not self.qemu.is_paused)


def step(weight, when=lambda instance: True, exclusive=True):
    """Marks what may happen to an instance, how often, and when."""

    def mark(function):
        vars(function).update(weight=weight, when=when, exclusive=exclusive)
        return function

    return mark


def _applies(rule, instance):
    return rule.when(instance) and not (rule.exclusive and instance.is_in_use)


class Scenario:
    def __init__(self, host):
        self.host, self.dice, self.hypervisor = host, host.dice, host.hypervisor
        for index, spec in enumerate(SPECS):
            uuid = str(UUID(int=index + 1))
            self.hypervisor.domains[uuid] = Instance(uuid, f"g{index}", spec=spec)
        self.instances = list(self.hypervisor.domains.values())
        self.promises = Promises(host, {each.uuid: each.spec.min_mb for each in self.instances})
        self.history = []

    @asynccontextmanager
    async def running(self):
        """Meanwhile guests run, and the promises are checked."""
        self.host.start_agent()
        await asyncio.sleep(0.01)
        async with asyncio.TaskGroup() as background:
            ticking = background.create_task(self._tick())
            yield
            ticking.cancel()

    async def run(self, steps):
        rules = [getattr(self, name) for name, f in vars(Scenario).items() if hasattr(f, "weight")]
        async with self.running():
            async with asyncio.TaskGroup() as under_way:
                for _ in range(steps):
                    await asyncio.sleep(self.dice.choice((0, 0, 0.02, 0.3, 1, 3, 6)))
                    choices = [(r, i) for r in rules for i in self.instances if _applies(r, i)]
                    ((rule, instance),) = self.dice.choices(choices, [r.weight for r, _ in choices])
                    instance.is_in_use |= rule.exclusive
                    under_way.create_task(self._take(rule, instance))
            await self._leave_alone()

    async def _take(self, rule, instance):
        self._note(f"{rule.__name__} {instance.name}")
        try:
            async with asyncio.timeout(_LONGEST_STEP_S):
                await rule(instance)
        except MemLegoError as error:
            self._note(f"{rule.__name__} {instance.name} fails: {error}")
        instance.is_in_use &= not rule.exclusive

    def _note(self, text):
        self.history.append(f"{time.monotonic():8.2f} {text}")

    async def _tick(self):
        while True:
            await asyncio.sleep(TICK_S)
            for qemu in self.hypervisor.qemus():
                qemu.tick()
            self.promises.check()

    async def _leave_alone(self):
        self._note("the host is left alone")
        self.host.writes_to_live = None
        self.host.start_agent()
        await asyncio.sleep(5)
        await self.host.ask("resume")
        for instance in self.instances:
            await self.host.ask("release", uuid=instance.uuid)
        await asyncio.sleep(_REST_S)
        self.promises.check_at_rest(
            await self.host.ask("status"), await self.host.ask("drain_progress")
        )

    async def _wait(self, most_s):
        await asyncio.sleep(self.dice.uniform(0, most_s))

    async def _libvirt(self):
        while not self.hypervisor.is_up:  # noqa: ASYNC110
            await asyncio.sleep(TICK_S)

    # Starts

    async def _start(self, instance, xml, image=None):
        """As libvirt does it: the domain is locked from its hook until its QEMU runs."""
        await self._libvirt()
        entry, terms = self.host.ledger.get(instance.uuid), domain_xml.parse(xml).terms
        instance.locks += 1
        try:
            process, records = self.host.process, len(self.host.records)
            answered = await self.host.run_hook(xml, loads=bool(image))
            await self._wait(1)
            await self.hypervisor.launch(instance, xml, image)
        except NoRoomError:
            assert not entry or entry.admitted != terms, (
                f"{instance.name} was admitted, and is refused"
            )
            raise
        finally:
            instance.locks -= 1
        warned = (record.getMessage() for record in self.host.records[records:])
        if not (answered and process.is_alive) or any("' starts " in text for text in warned):
            self.promises.excuse()

    @asynccontextmanager
    async def _keeping(self, instance):
        """nova's driver goes ahead without the agent, for an instance that lives here."""
        async with AsyncExitStack() as stack:
            with suppress(AgentDownError):
                hold = self.host.holding("admit", resident=True, **instance.claim())
                await stack.enter_async_context(hold)
            yield

    @step(7, lambda instance: instance.is_absent)
    async def spawn(self, instance):
        async with self.host.holding("admit", **instance.claim()), self._reserving(instance):
            await self._wait(3)
            await self._libvirt()
            self.hypervisor.define(instance, instance.xml(instance.spec))
            await self._start(instance, instance.definition)

    @step(2, lambda instance: instance.is_absent)
    async def define(self, instance):
        """With a spec that no agent has been asked about."""
        await self._libvirt()
        self.hypervisor.define(instance, instance.xml(instance.spec))

    @step(14, lambda instance: instance.definition and not instance.qemu)
    async def start(self, instance):
        image = instance.image
        await self._start(instance, image.xml if image else instance.definition, image)
        self._drop_image(instance)

    @step(2, lambda instance: instance.runs)
    async def hard_reboot(self, instance):
        entry = self.host.ledger.get(instance.uuid)
        if not entry or not entry.admitted:
            return
        async with self._keeping(instance):
            await self.stop(instance)
            self.hypervisor.define(instance, None)
            await self._wait(3)
            await self._libvirt()
            self.hypervisor.define(instance, instance.xml(instance.spec))
            await self._start(instance, instance.definition)

    @step(1, lambda instance: instance.runs and instance.definition)
    async def soft_reboot(self, instance):
        await self.host.ask("prepare_reboot", uuid=instance.uuid)
        await self._wait(3)
        await self.stop(instance)
        await self._start(instance, instance.definition)

    @step(2, lambda instance: instance.qemu)
    async def stop(self, instance):
        await self._libvirt()
        self.hypervisor.destroy(instance)

    @step(2, lambda instance: instance.definition)
    async def delete(self, instance):
        await self.stop(instance)
        self.hypervisor.define(instance, None)
        self._drop_image(instance)

    # Saves and moves

    def _save_file(self, instance):
        return self.host.settings.save_dir / f"{instance.name}.save"

    def _drop_image(self, instance):
        instance.image = None
        self._save_file(instance).unlink(missing_ok=True)

    @step(3, lambda instance: instance.runs)
    async def save(self, instance):
        async with AsyncExitStack() as stack:
            if self.dice.random() < 0.5:
                await stack.enter_async_context(self.host.holding("freeze", name=instance.uuid))
            await self._libvirt()
            self._save_file(instance).touch()
            instance.qemu.is_paused = instance.qemu.in_job = True
            self.hypervisor.tell(instance.uuid, Event.CHANGED)
            if self.hypervisor.is_tmpfs and (window := instance.qemu.window):
                # QEMU reads all of it.
                window.pages = dict.fromkeys(range(instance.spec.swap_chunks), 0) | window.pages
            await self._wait(3)
            instance.image = instance.qemu.image()
            self.hypervisor.destroy(instance)

    @step(3, lambda instance: instance.runs and instance.definition)
    async def save_to_file_and_restore(self, instance):
        """To the agent, the guest has stopped. Its image brings chunks that it knows nothing of."""
        await self._libvirt()
        image = instance.qemu.image()
        self.hypervisor.destroy(instance)
        await self._wait(self.dice.choice((0, 0.1, 3)))
        await self._start(instance, image.xml, image)
        self.promises.excuse_pool()

    @asynccontextmanager
    async def _reserving(self, instance):
        self.promises.reserved[instance.uuid] = self.host.process, (RAM_MB, instance.spec.min_mb)
        try:
            yield
        finally:
            del self.promises.reserved[instance.uuid]

    @step(4, lambda instance: instance.is_absent)
    async def reserve_and_release(self, instance):
        await self.host.ask("check_arrival", **instance.claim())
        await self.host.ask(
            "reserve", for_s=60, arriving=self.dice.random() < 0.5, **instance.claim()
        )
        async with self._reserving(instance):
            await self._wait(25)
        await self.host.ask("release", uuid=instance.uuid)

    @step(2, lambda instance: instance.runs)
    async def migrate_away(self, instance):
        qemu = instance.qemu
        try:
            await self.host.ask("hand_over", uuid=instance.uuid, host="other")
            await self._wait(3)
            await self._libvirt()
            qemu.in_job = True
            await self._wait(5)
            swap = sum(1 << chunk for chunk in qemu.os.data)
            assert not swap & ~self.host.handed_over[instance.uuid], "it leaves with untold chunks"
            if self.dice.random() < 0.6:
                await self.delete(instance)
        finally:
            qemu.in_job = False
            await self.host.ask("release", uuid=instance.uuid)

    @step(4, lambda instance: instance.is_absent)
    async def migrate_here(self, instance):
        guest, xml = GuestOs(), instance.xml(instance.spec)
        guest.data = {chunk: -1 - chunk for chunk in range(0, instance.spec.swap_chunks, 3)}
        guest.want = guest.limit = len(guest.data)
        try:
            await self.host.ask_as_peer("receive", xml=xml, held=f"{guest.held:x}")
            await self._wait(3)
            if self.dice.random() < 0.8:
                await self._start(instance, xml, Image(xml, guest, RAM_MB, 0))
                self.promises.excuse_pool()
                self.hypervisor.define(instance, xml)
        finally:
            await self.host.ask("release", uuid=instance.uuid)

    # The operator

    @step(2, lambda instance: instance.definition, exclusive=False)
    async def set_spec(self, instance):
        keys = instance.spec.to_keys() | {"shares": str(self.dice.choice((500, 2000)))}
        await self.host.ask("set_spec", name=instance.uuid, keys=keys)

    @step(1, lambda instance: instance.definition, exclusive=False)
    async def unset_spec(self, instance):
        await self.host.ask("unset_spec", name=instance.uuid)

    @step(0.6, exclusive=False)
    async def drain(self, _):
        await self.host.ask("drain")

    @step(1, exclusive=False)
    async def cancel_drain(self, _):
        await self.host.ask("cancel_drain")

    @step(0.3, exclusive=False)
    async def pause_resizing(self, instance):
        await self.host.ask("pause", name=instance.definition and instance.uuid)
        await self._wait(10)
        await self.host.ask("resume")

    @step(0.5, lambda instance: instance.runs)
    async def remove_live_spec(self, instance):
        """As another tool might."""
        await self._libvirt()
        instance.set_live_spec(None)
        self.hypervisor.tell(instance.uuid, Event.CHANGED)

    # Tenants

    @step(10, lambda instance: instance.qemu, exclusive=False)
    async def change_load(self, instance):
        if qemu := instance.qemu:
            qemu.os.use_mb = self.dice.choice((60, 100, 300, 500, 560))
            qemu.os.want = self.dice.randint(0, instance.spec.swap_chunks)
            qemu.os.cache_want = self.dice.randint(0, instance.spec.cache_chunks)

    @step(1, lambda instance: instance.runs)
    async def reboot(self, instance):
        instance.qemu.reboot()
        self.promises.excuse()

    @step(1, lambda instance: instance.runs)
    async def pause(self, instance):
        for is_paused in (True, False):
            await self._libvirt()
            instance.qemu.is_paused = is_paused
            self.hypervisor.tell(instance.uuid, Event.CHANGED)
            await self._wait(8 * is_paused)

    # Faults

    @step(2, lambda instance: instance.runs, exclusive=False)
    async def kill_daemon(self, instance):
        if qemu := instance.qemu:
            guest, guest.has_daemon = qemu.os, False
            guest.forget()
            await self._wait(8)
            # It may have read these just before it died.
            del qemu.port.unread[: self.dice.randint(0, len(qemu.port.unread))]
            guest.has_daemon = True

    @step(1, lambda instance: instance.runs)
    async def hang_qemu(self, instance):
        instance.locks += 1
        await self._wait(12)
        instance.locks -= 1

    @step(0.8, exclusive=False)
    async def kill_agent(self, _):
        """At once, or in the middle of one of its next writes."""
        if self.dice.random() < 0.6:
            self.host.writes_to_live = self.dice.randrange(4)
            await self._wait(10)
        self.host.kill_agent()
        await asyncio.sleep(0.1 + self.dice.uniform(0, 4))
        self.host.start_agent()

    @step(0.3, exclusive=False)
    async def restart_libvirtd(self, _):
        self.hypervisor.is_up = False
        await self._wait(5)
        self.hypervisor.is_up = True
        if self.hypervisor.feed:
            self.hypervisor.feed.list()
