# SPDX-License-Identifier: Apache-2.0
"""What goes wrong in a soak. Each lasts while it is entered, and is mended on the way out."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from memlego_plugin import tools
from tests.guest import images
from tests.guest.detached import DetachedLoad
from tests.guest.hibernation import hibernate
from tests.soak import broker

KEPT_MB = 230
# Within a round they begin in this order, as the earlier ones need what the later ones break.
KINDS = (
    "fill_pool",
    "destroy_guest",
    "reboot_guest",
    "dump_guest",
    "save_guest",
    "migrate_guest",
    "revert_guest",
    "hibernate_guest",
    "kill_daemon",
    "freeze_daemon",
    "kill_broker",
    "freeze_broker",
    "fill_disk",
    "truncate_ledger",
    "kill_agent",
    "freeze_agent",
    "kill_libvirtd",
    "freeze_libvirtd",
)


def subject(kind):
    """No two faults with the same one come at once."""
    return {"truncate_ledger": "agent", "fill_pool": "guest"}.get(kind, kind.partition("_")[2])


class Faults:
    def __init__(self, rig, dice):
        self._rig, self._dice = rig, dice
        self._broker_pid = rig.paths.root / "broker.pid"
        self.tenants = []
        """In a round, the first may lose its power and the last its daemon."""
        self.restarted_at = 0.0
        """When the last thing that was broken was there again."""

    @property
    def state(self):
        return self._rig.namespace.path(self._rig.paths.state)

    @contextmanager
    def inflicted(self, kind):
        with getattr(self, f"_{kind}")():
            yield
        self.restarted_at = time.monotonic()

    def start_broker(self):
        broker.start(self._rig, self._broker_pid)

    def seconds_to_answer_through_broker(self):
        path = f"PYTHONPATH={Path(__file__).parents[2]}"
        probe = "env", path, sys.executable, "-m", broker.__name__, self._rig.paths.config
        return float(subprocess.check_output([*self._rig.namespace.enter(), *probe], timeout=180))

    @contextmanager
    def _fill_pool(self):
        def is_full():
            host = self._rig.status()["host"]
            return host["pool_granted_mb"] - host["pool_cache_mb"] >= host["pool_mb"] - 4

        for tenant in self.tenants:
            tenant.greedy = True
        self._rig.until(is_full, 180)
        yield
        for tenant in self.tenants:
            tenant.greedy = False

    @contextmanager
    def _destroy_guest(self):
        tenant = self.tenants[0]
        with tenant.interrupted():
            self._rig.virsh("destroy", tenant.name)
            yield
            self._rig.until(lambda: self._starts("start", tenant.name), 30)

    def _starts(self, *words):
        """It has to be admitted again if its ledger was lost, and libvirtd may be starting."""
        error = self._rig.virsh(*words, check=False).stderr
        assert not error or "still starting" in error or "failed to connect" in error, error
        return not error

    @contextmanager
    def _reboot_guest(self):
        with self.tenants[0].interrupted():
            self._rig.virsh("reset", self.tenants[0].name)
            yield

    def _without_region(self, name, rig=None):
        """libvirt itself refuses to save or move a guest that has one."""
        return (rig or self._rig).agent.holding("freeze", name=name)

    @contextmanager
    def _dump_guest(self):
        tenant = self.tenants[0]
        images.measure_dirty_rate(self._rig, tenant.name)
        with tenant.away(), self._without_region(tenant.name):
            images.dump(self._rig, tenant.name)
            images.take_live_snapshot(self._rig, tenant.name)
        yield

    @contextmanager
    def _save_guest(self):
        tenant = self.tenants[0]
        with tenant.away():
            with self._without_region(tenant.name):
                images.save_and_restore(self._rig, tenant.name)
                self._rig.virsh("managedsave", tenant.name)
            yield
            self._rig.until(lambda: self._starts("start", tenant.name), 30)

    @contextmanager
    def _migrate_guest(self):
        name = self.tenants[0].name
        with self.tenants[0].away(), images.second_host(self._rig, name) as other:
            with self._without_region(name):
                images.migrate(self._rig, other, name)
            other.until(lambda: "pipe" in other.guest(name)["bricks"])
            with self._without_region(name, other):
                images.migrate(other, self._rig, name)
        yield

    @contextmanager
    def _revert_guest(self):
        """No login would outlive this, so its data is in a load that needs none."""
        rig, name = self._rig, self.tenants[0].name
        with self.tenants[0].interrupted(reboots=False), DetachedLoad(rig, name) as load:
            load.do(f"resize {KEPT_MB}")
            load.begin("touch 3")
            with self._without_region(name), images.snapshot(rig, name):
                load.finish()
                load.do("resize 0")
            yield
            load.finish()
            assert load.do("verify").count == KEPT_MB * 256

    @contextmanager
    def _hibernate_guest(self):
        # Linux refuses it to a guest with burst.
        self.tenants.sort(key=lambda tenant: "burst" in self._rig.guest(tenant.name)["bricks"])
        tenant = self.tenants[0]
        with tenant.away():
            hibernate(self._rig, tenant.name)
            yield
            self._rig.until(lambda: self._starts("start", tenant.name), 30)
            self._rig.until(tenant.serves, 180)

    @contextmanager
    def _kill_daemon(self):
        name = self.tenants[-1].name
        self._rig.run(name, "touch /etc/memlego-guestd.off; pkill -9 -x memlego-guestd")
        yield
        self._rig.run(name, "rm /etc/memlego-guestd.off; sync")

    @contextmanager
    def _freeze_daemon(self):
        self._rig.run(self.tenants[-1].name, "pkill -STOP -x memlego-guestd")
        yield
        self._rig.run(self.tenants[-1].name, "pkill -CONT -x memlego-guestd")

    @contextmanager
    def _kill_broker(self):
        self._rig.kill(self._broker_pid)
        yield
        self.start_broker()

    def _freeze_broker(self):
        return self._rig.stopped(int(self._broker_pid.read_text()))

    @contextmanager
    def _fill_disk(self):
        with suppress(OSError), (self.state / "ballast").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        yield
        (self.state / "ballast").unlink()

    @contextmanager
    def _truncate_ledger(self):
        """Only a new agent reads it."""
        with self._kill_agent():
            for file in self.state.glob("ledger/*.json"):
                os.truncate(file, self._dice.randrange(file.stat().st_size or 1))
            yield

    @contextmanager
    def _kill_agent(self):
        self._rig.kill(self._rig.paths.agent_pid)
        yield
        self._rig.start_agent()

    def _freeze_agent(self):
        return self._rig.stopped(int(self._rig.paths.agent_pid.read_text()))

    @contextmanager
    def _kill_libvirtd(self):
        paths = self._rig.paths
        self._rig.kill(paths.libvirtd_pid)
        yield
        command = [tools.find("libvirtd")]
        self._rig.namespace.spawn(command, paths.logs / "libvirtd.log", paths.libvirtd_pid)

    def _freeze_libvirtd(self):
        return self._rig.stopped(int(self._rig.paths.libvirtd_pid.read_text()))
