# SPDX-License-Identifier: Apache-2.0
"""The host's kernel and memory."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from memlego_plugin.bundle import archive
from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.conf import Settings
from memlego_plugin.doctor.findings import Finding, fault, from_error, ok, warning
from memlego_plugin.errors import NoRoomError
from memlego_plugin.host import procfs
from memlego_plugin.host.huge_pages import HugePages
from memlego_plugin.policy import admission
from memlego_plugin.policy.admission import Capacity, Commitment, Load
from memlego_plugin.pool import reserve

Answer = Mapping[str, Any] | None

HOOK = Path("/etc/libvirt/hooks/qemu.d/memlego")
_LEAST_DISK_MB = 16


def check(settings: Settings, status: Answer, told: Answer, under_nova: bool) -> Iterator[Finding]:
    load = Load().plus(Commitment(*pair) for pair in told["promises"].values()) if told else Load()
    if told and not settings.observes:
        yield _budget(Capacity.among(told), load)
    yield _pool(settings, status)
    yield _module(status)
    yield _swap(settings, load)
    yield from _huge_pages(settings, load)
    yield _disk(settings)
    if under_nova:
        yield _bundle(settings)
    elif not settings.observes:
        yield _hook()


def _budget(capacity: Capacity, load: Load) -> Finding:
    try:
        admission.check_budget(capacity, load)
    except NoRoomError as error:
        return from_error("budget", error)
    return ok(
        "budget", f"{admission.needed_mb(capacity, load)} of {capacity.budget_mb} MiB promised"
    )


def _pool(settings: Settings, status: Answer) -> Finding:
    if settings.observes:
        return ok("pool", "none is taken while the agent only observes")
    if settings.pool_mb < CHUNK_MB:
        fix = "set [pool] size_mb; 'memlego report' suggests a size"
        return warning("pool", "there is none, so no swap, burst, cache or pipes", fix)
    granted_mb = (
        status["host"]["pool_granted_mb"] - status["host"]["pool_cache_mb"] if status else 0
    )
    if granted_mb > settings.pool_mb - CHUNK_MB:
        return warning("pool", f"all {settings.pool_mb} MiB are granted", "raise [pool] size_mb")
    return ok("pool", f"{granted_mb} of {settings.pool_mb} MiB granted, besides cache")


def _module(status: Answer) -> Finding:
    if not reserve.is_loaded():
        return warning(
            "module",
            "memlegofs is not loaded, so the pool's memory is not reserved ahead of its grants",
            'dkms install "$(memlego files)/host-module"; modprobe memlegofs; restart the agent',
        )
    if not reserve.keeps_every_write():
        text = "an earlier release's memlegofs is loaded, so new windows are on tmpfs"
        return warning("module", text, 'dkms install "$(memlego files)/host-module"; reboot')
    host = status["host"] if status else {}
    if host.get("pool_back_end") == "tmpfs" and host.get("mode") == "manage":
        text = "memlegofs was loaded after the agent started"
        return warning("module", text, "systemctl restart memlego-agent")
    return ok("module", "memlegofs is loaded")


def _swap(settings: Settings, load: Load) -> Finding:
    swap_mb = procfs.swap_mb()
    if swap_mb < load.gaps_mb:
        text = f"{swap_mb} MiB, and guests could take back {load.gaps_mb} MiB unasked"
        fix = f"add {load.gaps_mb - swap_mb} MiB with mkswap and swapon"
        return (fault if settings.require_swap else warning)("swap", text, fix)
    if not swap_mb:
        admits = settings.require_swap and not settings.observes
        outcome = "no guest can be shrunk" if admits else "nothing backs guests that take RAM back"
        fix = "add as much as the guests' RAM less their floors, with mkswap and swapon"
        return (fault if admits else warning)("swap", f"the host has none, so {outcome}", fix)
    return ok("swap", f"{swap_mb} MiB, of which guests could need {load.gaps_mb}")


def _huge_pages(settings: Settings, load: Load) -> Iterator[Finding]:
    if load.floors_mb and not settings.observes and HugePages(settings.pool_dir).refill_balloons():
        yield warning(
            "huge-pages",
            "khugepaged refills what balloons free",
            "set [host] tune_huge_pages = true, and see the agent's log",
        )
    else:
        yield ok("huge-pages", "khugepaged refills no balloon")
    if (usable_mb := procfs.ram_mb() - procfs.hugetlb_mb()) < settings.budget_mb:
        text = f"hugetlbfs leaves {usable_mb} MiB, under the budget of {settings.budget_mb}"
        yield fault("huge-pages", text, f"set [host] budget_mb below {usable_mb}")


def _disk(settings: Settings) -> Finding:
    place = next(filter(os.path.exists, (settings.state_dir, *settings.state_dir.parents)))
    free_mb = shutil.disk_usage(place).free >> 20
    if os.statvfs(place).f_flag & os.ST_RDONLY:
        text = f"{place} is read-only, and nothing is granted that cannot be recorded"
        return fault("state", text, "remount that disk, or move [host] state_dir")
    if free_mb < _LEAST_DISK_MB:
        text = f"{place} has {free_mb} MiB free, and nothing is granted that cannot be recorded"
        return fault("state", text, "free some of that disk, or move [host] state_dir")
    return ok("state", f"{place} has {free_mb} MiB free")


def _bundle(settings: Settings) -> Finding:
    bundle = settings.bundle_dir / archive.NAME
    with suppress(PermissionError):
        if not bundle.exists():
            fix = "memlego bundle build --kernel RELEASE"
            return warning("bundle", "there is none, so instances get only the balloon", fix)
    return ok("bundle", f"instances install {bundle}")


def _hook() -> Finding:
    if shutil.which(HOOK):
        return ok("hook", "the hook is installed")
    return warning(
        "hook",
        f"{HOOK} is missing or not executable, so no room is made before a start",
        f'install -D "$(memlego files)"{HOOK} {HOOK}; systemctl restart libvirtd',
    )
