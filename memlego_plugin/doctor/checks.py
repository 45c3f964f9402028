# SPDX-License-Identifier: Apache-2.0
"""All the checks, each run if what it needs is there."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from oslo_config import cfg

from memlego_plugin import conf
from memlego_plugin.api.client import Client
from memlego_plugin.doctor import agent, broker, flavors, host, nova_conf, nova_files, paging
from memlego_plugin.doctor.findings import Finding, from_error, ok
from memlego_plugin.errors import MemLegoError, MissingExtraError, needs_extra

_ANSWER_S = 10.0


def examine(
    files: Sequence[Path], nova_paths: Sequence[Path], os_cloud: str | None = None
) -> Iterator[Finding]:
    nova = nova_files.read(nova_paths)
    try:
        options = cfg.ConfigOpts()
        settings = conf.load(files, conf=options)
    except MemLegoError as error:
        yield from_error("config", error)
        return
    read = conf.files_read(options)
    yield ok("config", f"read {', '.join(map(str, read)) or 'no file, so all is at its default'}")

    is_controller = False
    try:
        yield from _this_host(settings, read, under_nova=bool(nova))
    except MissingExtraError as error:
        has_driver = nova is not None and nova.compute_driver == nova_conf.DRIVER
        is_controller = not has_driver and not settings.socket.exists()
        text = "its extra, memlego[agent], is not installed, so this is taken for a controller"
        yield ok("agent", text) if is_controller else from_error("agent", error)
    if is_controller:
        yield from nova_conf.check_controller(nova)
    elif nova:
        yield from nova_conf.check(nova, settings)
    else:
        yield ok("nova", "there is no nova.conf, so this is taken for a plain libvirt host")
    yield from flavors.check(os_cloud)


def _this_host(
    settings: conf.Settings, read: Sequence[Path], under_nova: bool
) -> Iterator[Finding]:
    with needs_extra("agent"):
        from memlego_plugin.doctor import hypervisor, permissions  # noqa: PLC0415

    status = capacity = None
    try:
        client = Client(settings.socket, _ANSWER_S)
        status, capacity = client.call("status"), client.call("capacity")
    except MemLegoError as error:
        yield from_error("agent", error)
    if status:
        yield from agent.check(status, settings)

    qemu = yield from hypervisor.check(settings)
    yield from host.check(settings, status, capacity, under_nova)
    if status and not settings.observes and "cold_mb" in status["host"]:
        yield from paging.check(status["host"]["missing_bricks"].get("cold"))
    yield from permissions.check(settings, read, qemu, under_nova)
    yield from broker.check(settings, read, under_nova)
