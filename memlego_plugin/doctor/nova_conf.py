# SPDX-License-Identifier: Apache-2.0
"""Whether nova's configuration suits MemLego."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from oslo_config import cfg

from memlego_plugin.bundle import vendordata
from memlego_plugin.conf import Settings
from memlego_plugin.doctor.findings import Finding, fault, ok, warning
from memlego_plugin.errors import InvalidError
from memlego_plugin.host import procfs

DRIVER = "memlego.MemLegoDriver"

_MODULE = "memlego_plugin.nova.scheduler"
_SCHEDULER = "filter_scheduler"


def check(nova: cfg.ConfigOpts, settings: Settings) -> Iterator[Finding]:
    if (driver := nova.compute_driver) == DRIVER:
        yield from list(_compute(nova, settings)) or [ok("driver", "nova-compute uses it")]
        yield _ratio(nova, settings)
        yield _vendor_data(nova)
    elif settings.observes:
        yield ok("driver", "nova-compute needs none of MemLego's while the agent only observes")
        return
    else:
        fix = f"on a compute, set [DEFAULT] compute_driver = {DRIVER}"
        yield (fault if driver else warning)("driver", f"it is {driver or 'not set'}", fix)
    yield from check_controller(nova)


def check_controller(nova: cfg.ConfigOpts | None) -> Iterator[Finding]:
    if nova:
        yield from list(_scheduler(nova)) or [ok("filter", "the filter and the weigher are on")]
    else:
        yield warning("filter", "there is no nova.conf", "give the scheduler's with --nova-conf")


def _compute(nova: cfg.ConfigOpts, settings: Settings) -> Iterator[Finding]:
    if (path := nova.memlego.socket) != str(settings.socket):
        fix = f"set [memlego] socket = {settings.socket} in nova.conf"
        yield fault("driver", f"it looks for the agent at {path}", fix)
    if (host := nova.host) != settings.host_name:
        text = f"nova calls this host {host!r}, and the agent {settings.host_name!r}"
        yield fault("driver", text, f"set [host] name = {host} in memlego.conf")
    if (kind := nova.libvirt.virt_type) not in ("kvm", "qemu"):
        yield fault("driver", f"virt_type {kind} has no balloon", "set [libvirt] virt_type = kvm")
    if _number(nova.libvirt.mem_stats_period_seconds) <= 0:
        fix = "set [libvirt] mem_stats_period_seconds = 10"
        yield fault("driver", "nova leaves the balloon out of instances", fix)
    if _number(nova.libvirt.file_backed_memory) > 0:
        fix = "set [libvirt] file_backed_memory = 0"
        yield fault("driver", "instances' RAM is in files, and out of the budget", fix)
    timeout_s, least_s = nova.memlego.timeout_s, 2 * settings.make_room_timeout_s
    if _number(timeout_s) <= least_s:
        text = f"nova waits {timeout_s} s, and making room may take {least_s}"
        yield warning("driver", text, f"set [memlego] timeout_s above {least_s}")


def _ratio(nova: cfg.ConfigOpts, settings: Settings) -> Finding:
    typed, initial = nova.ram_allocation_ratio, nova.initial_ram_allocation_ratio
    # To nova, zero is the same as unset.
    typed = typed if typed and _number(typed) else initial
    fix = "set [DEFAULT] ram_allocation_ratio; 'memlego report' suggests one"
    if (ratio := _number(typed)) < 0:
        return fault("ratio", f"{typed[:80]!r} is not a number", fix)
    if ratio <= 1:
        return warning("ratio", f"at {ratio:g}, nova sells no more RAM than the host has", fix)
    reserved_mb = _number(nova.reserved_host_memory_mb)
    sold_mb = round((procfs.ram_mb() - reserved_mb) * ratio)
    beyond_mb = sold_mb - (settings.budget_mb - settings.pool_mb)
    if settings.require_swap and beyond_mb > procfs.swap_mb():
        text = f"{ratio:g} lets nova sell {sold_mb} MiB, but the host's swap ends admission sooner"
        fix = f"add {beyond_mb - procfs.swap_mb()} MiB of swap or more, or lower the ratio"
        return warning("ratio", text, fix)
    return ok("ratio", f"{ratio:g} lets nova sell {sold_mb} MiB")


def _vendor_data(nova: cfg.ConfigOpts) -> Finding:
    path = nova.api.vendordata_jsonfile_path or ""
    if "StaticJSON" not in nova.api.vendordata_providers:
        fix = "add StaticJSON to [api] vendordata_providers"
        return warning("vendordata", "nova does not serve its file of vendor data", fix)
    try:
        document = json.loads(Path(path).read_bytes())
        if vendordata.merged(document) == document:
            return ok("vendordata", f"{path} has MemLego's script")
    except (OSError, ValueError, InvalidError):
        pass
    fix = f"memlego vendordata add {path or 'FILE; name it in [api] vendordata_jsonfile_path'}"
    return warning("vendordata", "config drives lack this release's script for cloud-init", fix)


def _scheduler(nova: cfg.ConfigOpts) -> Iterator[Finding]:
    def setting(key: str, value: str) -> str:
        return f"where nova-scheduler runs, add {value} to [{_SCHEDULER}] {key}"

    given = nova[_SCHEDULER]
    enabled, available = given.enabled_filters, given.available_filters
    if not enabled and not available:
        text = f"these files have no [{_SCHEDULER}] filters, as is usual on a compute"
        yield warning("filter", text, "give the scheduler's file with a further --nova-conf")
        return
    if "MemLegoFilter" not in enabled:
        text = "it is not enabled, so hosts get instances that their agents refuse"
        yield fault("filter", text, setting("enabled_filters", "MemLegoFilter"))
    for wanted in (f"{_MODULE}.MemLegoFilter", "nova.scheduler.filters.all_filters"):
        if wanted not in available and (available or wanted.startswith(_MODULE)):
            fix = setting("available_filters", f"a line for {wanted}")
            yield fault("filter", f"nova will not find {wanted}", fix)
    if (weigher := f"{_MODULE}.MemLegoWeigher") not in given.weight_classes:
        yield warning("filter", "the weigher is off", setting("weight_classes", weigher))


def _number(text: str) -> float:
    """Negative for what is none."""
    return float(text) if re.fullmatch(r"[0-9]{1,12}(\.[0-9]*)?", text) else -1
