# SPDX-License-Identifier: Apache-2.0
"""Why a guest lacks a brick that its spec asks for: the reasons that bricks have in common."""

import errno
import os

from memlego_plugin.chunks import CHUNK_MB
from memlego_plugin.core.guest import Guest
from memlego_plugin.core.run import Run
from memlego_plugin.core.state import OBSERVING, HostState
from memlego_plugin.host.libvirt.hypervisor import State

NOT_TOLD = "the daemon has not been told yet"
LOADING = "the daemon is loading memlego.ko"
OLD_DAEMON = "its daemon is too old: run 'memlego-guest upgrade' in the guest"
OLD_MODULE = "the memlego.ko that is loaded is too old: reboot the guest"
_MODULE_REASONS = {
    errno.EINPROGRESS: "it is being built",
    errno.ENOPKG: "the bundle has none for its kernel, and it could not get DKMS and headers",
    errno.ECANCELED: "it does not build for its kernel",
    errno.EKEYREJECTED: "its kernel takes only signed modules, as under Secure Boot",
    errno.ENOKEY: "its kernel takes only signed modules, as under Secure Boot",
    errno.EPERM: "its kernel is locked against modules",
    errno.ENOEXEC: "it was built for another kernel",
}


def reasons(host: HostState, guest: Guest, now: float) -> dict[str, str | None]:
    """Each brick that it should have, with None for one that works."""
    spec, problem = (guest.domain.spec, guest.domain.problem) if guest.domain else (None, None)
    if not spec or host.settings.observes:
        reason = OBSERVING if spec else problem
        return {brick.name: reason for brick in host.bricks if brick.is_required and reason}
    wanted = [brick for brick in host.bricks if brick.wanted(spec)]
    if not guest.spec:
        reason = f"not admitted: {guest.refusal}" if guest.refusal else "not admitted yet"
    elif guest.starting_mb or guest.state is not State.RUNNING or not (run := guest.run):
        reason = "the guest is not running"
    else:
        return {b.name: b.unavailable() or b.of(guest).inactive_reason(run, now) for b in wanted}
    return {brick.name: reason for brick in wanted}


def no_pool(host: HostState) -> str | None:
    return "the host has no pool: set [pool] size_mb" if host.settings.pool_mb < CHUNK_MB else None


def no_shared_memory(host: HostState) -> str | None:
    return no_pool(host) if host.qemu.has_ivshmem else "the host's QEMU has no ivshmem"


def no_module(error: int) -> str:
    why = _MODULE_REASONS.get(error, "see the daemon's log")
    return f"the guest could not load memlego.ko: {why}"


def with_error(reason: str, error: int) -> str:
    return f"{reason} ({os.strerror(error)})" if error else reason


def no_daemon(guest: Guest, run: Run) -> str | None:
    if not (link := run.link):
        if guest.busy:
            return "the guest is being started or moved"
        return "its QEMU started without the channel: stop and start it"
    if link.fault:
        return f"the guest is ignored for a while, for {link.fault}"
    if not run.report():
        why = f", and it got no bundle, as {link.no_bundle}" if link.no_bundle else ""
        return f"memlego-guestd is not running in the guest{why}"
    return None


def no_hints(guest: Guest, run: Run, now: float) -> str | None:
    if (reason := no_daemon(guest, run)) or not (hints := run.hints.get(now)):
        return reason or OLD_DAEMON
    return None if hints.is_configured else NOT_TOLD
