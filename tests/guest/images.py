# SPDX-License-Identifier: Apache-2.0
"""What has QEMU read or load all of a guest's memory. Each returns with the guest running."""

import os
import uuid
from contextlib import contextmanager
from unittest import mock

from lxml import etree

from memlego_plugin import tools
from memlego_plugin.sandbox import domain, files, layout
from tests import stack
from tests.guest.rig import run, running

_QEMU = "http://libvirt.org/schemas/domain/qemu/1.0"


@contextmanager
def able_to_snapshot_and_migrate():
    """For guests that are made meanwhile. A snapshot takes qcow2 for each disk that is written."""
    build, write_swap_disk = domain.build, files.write_swap_disk

    def in_qcow2(path, size_mb):
        write_swap_disk(path, size_mb)
        tools.run("qemu-img", "convert", "-O", "qcow2", path, path.with_suffix(".qcow2"))
        os.chown(path.with_suffix(".qcow2"), *layout.qemu_ids())
        stack.build_tcg_migration(path.with_name("tcg_migration.so"))
        path.with_name("images").mkdir()
        os.chown(path.with_name("images"), *layout.qemu_ids())

    def built(guest, *arguments):
        root = etree.fromstring(build(guest, *arguments).replace("swap.raw", "swap.qcow2"))
        root.find("devices/disk[serial='swap']/driver").set("type", "qcow2")
        etree.SubElement(root.find("devices/disk[serial='config']"), "readonly")
        preload = {"name": "LD_PRELOAD", "value": f"{_home(guest.name)}/tcg_migration.so"}
        command_line = etree.SubElement(root, f"{{{_QEMU}}}commandline", nsmap={"qemu": _QEMU})
        etree.SubElement(command_line, f"{{{_QEMU}}}env", preload)
        return etree.tostring(root, encoding="unicode")

    with (
        mock.patch.object(domain, "build", built),
        mock.patch.object(files, "write_swap_disk", in_qcow2),
    ):
        yield


@contextmanager
def second_host(rig, *names):
    """With the same budget and pool, and these guests' disks."""
    plan, accel = rig.stored()
    settings = f'{files._LIBVIRTD_CONF}host_uuid = "{uuid.uuid4()}"\n'
    with (
        mock.patch.object(files, "_LIBVIRTD_CONF", settings),
        running("second-host", plan.budget_mb, plan.pool_mb, kind=type(rig), accel=accel) as other,
    ):
        # With the first host's address, it would reset the guests' connections to that.
        run(*other.namespace.enter(), "ip", "address", "flush", "dev", layout.BRIDGE)
        for name in names:
            bind = "mount", "--mkdir", "--bind", rig.paths.guests / name, _home(name)
            run(*other.namespace.enter(), *bind)
        yield other
        other.check_logs()


def _home(name):
    return layout.GUESTS_INSIDE / name


@contextmanager
def _image(rig, name):
    yield f"{_home(name)}/images/memory"
    (rig.paths.guests / name / "images/memory").unlink()


def save_and_restore(rig, name):
    with _image(rig, name) as image:
        rig.virsh("save", name, image)
        rig.virsh("restore", image)


def managedsave_and_start(rig, name):
    rig.virsh("managedsave", name)
    rig.virsh("start", name)


def dump(rig, name):
    for option in ("--live", "--memory-only"):
        with _image(rig, name) as image:
            rig.virsh("dump", option, name, image)


def measure_dirty_rate(rig, name):
    rig.virsh("domdirtyrate-calc", name, "--seconds=1")
    rig.until(lambda: "calc_status=2" in rig.virsh("domstats", "--dirtyrate", name).stdout)


def take_live_snapshot(rig, name):
    no_disks = [f"--diskspec={disk},snapshot=no" for disk in ("vda", "vdb", "vdc")]
    with _image(rig, name) as image:
        options = "--live", "--no-metadata", f"--memspec={image}", *no_disks
        rig.virsh("snapshot-create-as", name, *options)


@contextmanager
def snapshot(rig, name):
    """The guest is back where it was when this ends."""
    rig.virsh("snapshot-create-as", name, "before")
    yield
    rig.virsh("snapshot-revert", name, "before", "--force")
    rig.virsh("snapshot-delete", name, "before")


def migrate(source, destination, name):
    socket = f"--migrateuri=unix://{_home(name)}/images/{uuid.uuid4().hex[:8]}"
    # An emulated guest that swaps hard may never let it converge.
    options = "--live", "--unsafe", "--timeout=5", "--timeout-suspend", socket
    source.virsh("migrate", *options, name, destination.paths.uri)
    destination.virsh("resume", name, check=False)
