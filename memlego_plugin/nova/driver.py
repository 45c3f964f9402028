# SPDX-License-Identifier: Apache-2.0
"""nova's libvirt driver, with the agent told of everything that starts, saves or moves a guest.

Wherever nova can take a refusal and leave the instance as it was, that is where we ask.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import libvirt
from nova import exception, objects, version
from nova.compute import power_state, task_states, vm_states
from nova.compute import utils as compute_utils
from nova.network import model as network_model
from nova.virt.libvirt import driver

from memlego_plugin.errors import InvalidError, MemLegoError
from memlego_plugin.host.libvirt import domain_xml, hypervisor
from memlego_plugin.host.libvirt.domain_xml import Domain
from memlego_plugin.nova import (
    adoption,
    compat,
    groups,
    instances,
    manager,
    numa,
    options,
    postcopy,
)
from memlego_plugin.nova.agent import Agent
from memlego_plugin.nova.compat import overrides
from memlego_plugin.nova.inventory import Inventory
from memlego_plugin.nova.refusals import Refused, refusing, rolled_back
from memlego_plugin.policy.report import Report
from memlego_plugin.spec.flavor import FLOOR_CLASS

LOG = logging.getLogger("nova.virt.memlego")
CONF = options.registered()

_PINNING_PORTS = (*network_model.VNIC_TYPES_DIRECT_PASSTHROUGH, network_model.VNIC_TYPE_VDPA)


class MemLegoDriver(driver.LibvirtDriver):
    _live_migration_flags = postcopy.Flags()
    _block_migration_flags = postcopy.Flags()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        with refusing():
            compat.check(MemLegoDriver, driver.LibvirtDriver, version.version_string())
        self._agent = Agent(Path(CONF.memlego.socket), CONF.memlego.timeout_s)
        if reason := _no_balloon():
            LOG.error("This host takes no managed instance: %s", reason)
        self._inventory = Inventory(self._agent, CONF.host, reason)

    @overrides
    def init_host(self, host: str) -> None:
        super().init_host(host)
        manager.count_no_refusals(self.virtapi._compute)
        manager.keep_reporting(self.virtapi._compute, self._inventory.has_news)
        adoption.Endpoint(self._agent, host).serve()

    # What the host offers

    @overrides
    def update_provider_tree(
        self, provider_tree: Any, nodename: str, *args: Any, **kw: Any
    ) -> None:
        earlier = provider_tree.data(nodename).inventory
        super().update_provider_tree(provider_tree, nodename, *args, **kw)
        self._inventory.publish(provider_tree, nodename, earlier)
        node = provider_tree.data(nodename)
        if earlier and node.inventory.get(FLOOR_CLASS) != earlier.get(FLOOR_CLASS):
            manager.refresh_generation(self.virtapi._compute, node.uuid)

    @overrides
    def get_available_resource(self, nodename: str) -> Any:
        resources = super().get_available_resource(nodename)
        resources["stats"] = {**(resources.get("stats") or {}), **self._inventory.stats()}
        return resources

    # Starts

    @overrides
    def spawn(self, context: Any, instance: Any, image_meta: Any, *args: Any, **kw: Any) -> None:
        """For a boot, an unshelve, an evacuation and a rebuild. The last two have a place."""
        booting = instance.vm_state == vm_states.BUILDING
        is_new = booting or instance.vm_state == vm_states.SHELVED_OFFLOADED
        if booting or (not is_new and instance.host == CONF.host):
            groups.note_image(instance, image_meta)
        hold = self._agent.admitting if is_new else self._agent.keeping
        with ExitStack() as stack:
            if booting:
                stack.enter_context(manager.building())
            with refusing(exception.BuildAbortException, instance_uuid=instance.uuid):
                spec = (instances.checked_spec if booting else instances.spec_of)(instance)
                if booting and spec and spec.pipe:
                    groups.name_of(instance)
            # nova reschedules a boot that fails so.
            with refusing(exception.ComputeResourcesUnavailable):
                if booting:
                    numa.check_claim(context, instance)
                stack.enter_context(hold(instance.uuid, instances.budgeted_mb(instance), spec))
            super().spawn(context, instance, image_meta, *args, **kw)

    @overrides
    def instance_on_disk(self, instance: Any) -> bool:
        """nova asks this for an evacuation, and then begins to move its ports and volumes."""
        if instance.task_state == task_states.REBUILDING and instance.host != CONF.host:
            with refusing(exception.ComputeResourcesUnavailable):
                spec = instances.spec_of(instance)
                self._agent.expect_rebuild(
                    instance.uuid, instances.budgeted_mb(instance), spec, True
                )
        return bool(super().instance_on_disk(instance))

    @overrides
    def rebuild(self, context: Any, instance: Any, *args: Any, **kw: Any) -> None:
        """nova's own rebuild follows. It is too late to refuse: the instance has its new image."""
        if instance.host == CONF.host:
            _report_bad_image(context, instance)
            spec = instances.spec_of(instance)
            self._agent.expect_rebuild(instance.uuid, instances.budgeted_mb(instance), spec, False)
        super().rebuild(context, instance, *args, **kw)

    @overrides
    def _get_guest_xml(
        self, context: Any, instance: Any, network_info: Any, *args: Any, **kw: Any
    ) -> str:
        xml: str = super()._get_guest_xml(context, instance, network_info, *args, **kw)
        spec = instances.spec_of(instance)
        spec = spec and groups.with_group(spec, instance, network_info or ())
        booting = instance.vm_state == vm_states.BUILDING
        try:
            return domain_xml.with_spec(xml, spec, is_new=booting) if spec else xml
        except InvalidError as error:
            if booting:
                with refusing(exception.BuildAbortException, instance_uuid=instance.uuid):
                    raise
            LOG.warning("Instance %s is not managed: %s", instance.uuid, error)
            return xml

    @overrides
    def _create_guest(
        self, context: Any, xml: str, instance: Any, power_on: bool = True, *args: Any, **kw: Any
    ) -> Any:
        # nova keeps a running domain's XML to end a rescue with.
        xml = domain_xml.without_region(xml)
        domain = domain_xml.parse(xml)
        hold: AbstractContextManager[object] = (
            self._agent.starting(xml)
            if power_on
            else self._agent.keeping(domain.uuid, domain.budgeted_mb, domain.spec)
        )
        with refusing(), hold:
            return super()._create_guest(context, xml, instance, power_on, *args, **kw)

    @overrides
    def _hard_reboot(self, context: Any, instance: Any, *args: Any, **kw: Any) -> None:
        # nova undefines the domain on the way, which would give its place away.
        spec = instances.spec_of(instance)
        with self._agent.keeping(instance.uuid, instances.budgeted_mb(instance), spec):
            super()._hard_reboot(context, instance, *args, **kw)

    @overrides
    def _soft_reboot(self, instance: Any) -> bool:
        with refusing(), self._agent.starting(self._xml(instance), replacing_qemu=True):
            return bool(super()._soft_reboot(instance))

    @overrides
    def _undefine_domain(self, instance: Any, *args: Any, **kw: Any) -> None:
        super()._undefine_domain(instance, *args, **kw)
        if instance.task_state != task_states.REBUILDING or instance.host != CONF.host:
            self._agent.release(instance.uuid)

    @overrides
    def attach_interface(self, context: Any, instance: Any, image_meta: Any, vif: Any) -> None:
        if vif["vnic_type"] in _PINNING_PORTS and self._domain(instance).spec:
            raise Refused(reason=f"MemLego: a {vif['vnic_type']} port would pin its memory")
        super().attach_interface(context, instance, image_meta, vif)
        domain = self._domain(instance)
        if (spec := domain.spec) and spec.group:
            networks = (*domain.networks.items(), *groups.networks([vif]))
            guest = self._host.get_guest(instance)
            flags = libvirt.VIR_DOMAIN_AFFECT_LIVE * guest.is_active()
            flags |= libvirt.VIR_DOMAIN_AFFECT_CONFIG * guest.has_persistent_configuration()
            hypervisor.set_spec(guest._domain, replace(spec, networks=networks), flags)

    @overrides
    def _swap_volume(self, guest: Any, disk_dev: str, *args: Any, **kw: Any) -> None:
        """nova undefines the domain for this, and then stores its live XML as the definition.

        That has the balloon's size, and whatever burst, region and soft limit it has just now.
        """

        def definition() -> str:
            return str(guest.get_xml_desc(dump_inactive=True, dump_sensitive=True))

        domain = domain_xml.parse(before := definition())
        with self._agent.keeping(domain.uuid, domain.budgeted_mb, domain.spec):
            super()._swap_volume(guest, disk_dev, *args, **kw)
            if _is_handed_over(domain):
                self._host.write_instance_config(
                    domain_xml.with_disk_of(before, definition(), disk_dev)
                )

    # Saves

    @overrides
    def suspend(self, context: Any, instance: Any) -> None:
        with refusing(rolled_back), self._agent.saving(self._xml(instance)):
            super().suspend(context, instance)

    @overrides
    def resume(self, context: Any, instance: Any, *args: Any, **kw: Any) -> None:
        # Before nova begins, as it answers a start that fails by deleting the saved memory.
        with refusing(rolled_back), self._agent.starting(self._xml(instance)):
            super().resume(context, instance, *args, **kw)

    @overrides
    def _resume_guest_after_snapshot(
        self,
        context: Any,
        live_snapshot: bool,
        original_power_state: int,
        instance: Any,
        guest: Any,
    ) -> None:
        with ExitStack() as stack:
            was_on = original_power_state in (power_state.RUNNING, power_state.PAUSED)
            if was_on and not guest.is_active():
                try:
                    stack.enter_context(self._agent.starting(guest.get_xml_desc()))
                except MemLegoError as error:
                    LOG.warning("Instance %s resumes with no room made: %s", instance.uuid, error)
            super()._resume_guest_after_snapshot(
                context, live_snapshot, original_power_state, instance, guest
            )

    # Cold migrations and resizes

    @overrides
    def migrate_disk_and_power_off(
        self, context: Any, instance: Any, dest: str, flavor: Any, *args: Any, **kw: Any
    ) -> Any:
        resizing = flavor.flavorid != instance.flavor.flavorid
        with ExitStack() as on_failure, refusing(rolled_back):
            spec = (instances.checked_spec if resizing else instances.spec_of)(instance, flavor)
            if resizing:
                has_numa = bool(instance.migration_context.new_numa_topology)
                instances.flavor_of(flavor).check_new(has_numa)
            if spec:
                # `dest` is only an address.
                migration_id = instance.migration_context.migration_id
                host = objects.Migration.get_by_id(context.elevated(), migration_id).dest_compute
                if self._agent.reserve(instance.uuid, flavor.memory_mb, spec, host):
                    on_failure.callback(self._agent.release, instance.uuid, host)
            disks = super().migrate_disk_and_power_off(context, instance, dest, flavor, *args, **kw)
            on_failure.pop_all()
            return disks

    # Live migrations

    @overrides
    def check_can_live_migrate_destination(
        self, context: Any, instance: Any, src_compute_info: Any, *args: Any, **kw: Any
    ) -> Any:
        with refusing(exception.MigrationPreCheckError):
            spec, ram_mb = instances.spec_of(instance), instances.budgeted_mb(instance)
            source = instance.host if spec and _hands_over(src_compute_info) else None
            self._agent.check_arrival(instance.uuid, ram_mb, spec, source, CONF.host)
        return super().check_can_live_migrate_destination(
            context, instance, src_compute_info, *args, **kw
        )

    @overrides
    def check_can_live_migrate_source(
        self, context: Any, instance: Any, *args: Any, **kw: Any
    ) -> Any:
        if _is_handed_over(domain := self._domain(instance)):
            with refusing(exception.MigrationPreCheckError):
                self._agent.check_departure(domain, instance.power_state == power_state.PAUSED)
        return super().check_can_live_migrate_source(context, instance, *args, **kw)

    @overrides
    def pre_live_migration(self, context: Any, instance: Any, *args: Any, **kw: Any) -> Any:
        migrate_data = super().pre_live_migration(context, instance, *args, **kw)
        if not instances.spec_of(instance):
            with refusing(exception.MigrationPreCheckError):
                self._agent.expect_unmanaged(instance.uuid, instances.budgeted_mb(instance))
        return migrate_data

    @overrides
    def live_migration(
        self,
        context: Any,
        instance: Any,
        dest: str,
        post_method: Callable[..., None],
        recover_method: Callable[..., None],
        block_migration: bool = False,
        migrate_data: Any = None,
    ) -> None:
        domain = self._domain(instance)
        if not _is_handed_over(domain):
            if instances.spec_of(instance):
                # It has been drained, which the destination cannot tell from its flavor.
                with suppress(MemLegoError):
                    self._agent.expect_unmanaged(
                        instance.uuid, instances.budgeted_mb(instance), dest
                    )
            super().live_migration(
                context, instance, dest, post_method, recover_method, block_migration, migrate_data
            )
            return

        ended = []

        def after_release(method: Callable[..., None]) -> Callable[..., None]:
            # First, as nova may begin the instance's next operation once `method` has run.
            def run(*args: Any, **kw: Any) -> None:
                self._agent.release(instance.uuid)
                self._agent.release(instance.uuid, dest)
                method(*args, **kw)
                ended.append(method)

            return run

        try:
            self._agent.hand_over(instance.uuid, dest)
        except MemLegoError as error:
            LOG.warning("Instance %s cannot move to %s: %s", instance.uuid, dest, error)
            recover_method(context, instance, dest, migrate_data)
            compute_utils.add_instance_fault_from_exc(
                context, instance, Refused(reason=f"MemLego: {error}")
            )
            return
        ends = after_release(post_method), after_release(recover_method)
        try:
            with postcopy.off(domain.uses_pool):
                super().live_migration(
                    context, instance, dest, *ends, block_migration, migrate_data
                )
        except libvirt.libvirtError:
            # nova raises libvirt's error again after it has rolled back, which would put an
            # instance that runs on unharmed in ERROR.
            if ended != [recover_method]:
                raise

    @overrides
    def _live_migration_operation(self, context: Any, instance: Any, *args: Any, **kw: Any) -> None:
        with postcopy.off(self._domain(instance).uses_pool):
            super()._live_migration_operation(context, instance, *args, **kw)

    @overrides
    def post_live_migration_at_destination(
        self, context: Any, instance: Any, *args: Any, **kw: Any
    ) -> None:
        self._agent.release(instance.uuid)
        super().post_live_migration_at_destination(context, instance, *args, **kw)

    def _xml(self, instance: Any) -> str:
        return str(self._host.get_guest(instance).get_xml_desc())

    def _domain(self, instance: Any) -> Domain:
        return domain_xml.parse(self._xml(instance))


def _report_bad_image(context: Any, instance: Any) -> None:
    """As a failed event of the action that is under way, where its owner can see it."""
    try:
        instances.checked_spec(instance)
    except InvalidError as error:
        event = compute_utils.EventReporter(context, "memlego_image", CONF.host, instance.uuid)
        with suppress(Refused), event:
            raise Refused(reason=f"MemLego gives it only the balloon: {error}") from None


def _is_handed_over(domain: Domain) -> bool:
    """A domain keeps its devices for a while after a drain or an unset has taken its spec."""
    return bool(domain.spec or domain.window_mb or domain.hotplug_mb or domain.region)


def _hands_over(compute_node: Any) -> bool:
    """Whether that host's agent takes part in its managed instances' migrations."""
    with suppress(ValueError):
        told = Report.from_stats(compute_node.get("stats") or {})
        return bool(told and told.capacity and not told.closed)
    return False


def _no_balloon() -> str | None:
    """The setting of nova's that keeps a balloon from working, if there is one."""
    if CONF.libvirt.virt_type not in ("kvm", "qemu"):
        return f"[libvirt] virt_type={CONF.libvirt.virt_type} has no balloon: use kvm"
    if CONF.libvirt.mem_stats_period_seconds <= 0:
        return "[libvirt] mem_stats_period_seconds=0 leaves the balloon out: set it to 10"
    if CONF.libvirt.file_backed_memory:
        return "[libvirt] file_backed_memory keeps guests' RAM out of the budget: set it to 0"
    return None
