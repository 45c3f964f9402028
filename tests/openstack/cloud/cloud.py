# SPDX-License-Identifier: Apache-2.0
"""The test cloud: a controller and two computes, in namespaces of their own."""

import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from memlego_plugin import linux
from memlego_plugin.host import procfs
from memlego_plugin.policy.report import Report
from memlego_plugin.sandbox import cache
from tests import debian
from tests.openstack import images
from tests.openstack.cloud import network, openvswitch, settings
from tests.openstack.cloud.compute import Compute
from tests.openstack.cloud.controller import Controller
from tests.openstack.waiting import until

KEPT_LOGS = Path(__file__).parents[3] / "build/test-logs/openstack"


class Cloud:
    def __init__(self, directory):
        self.dir = directory
        self.controller = Controller(directory)
        self.computes = [Compute(directory, 1), Compute(directory, 2)]

    def join(self):
        """From here on this thread sees only the cloud, as OS_CLOUD."""
        linux.enter_network_namespace(Path(f"/proc/{self.controller.pid}/ns/net"))
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            del os.environ[name]
        os.environ["OS_CLOUD"] = "test"
        os.environ["OS_CLIENT_CONFIG_FILE"] = str(self.dir / "clouds.yaml")
        os.environ["MEMLEGO_CONF"] = str(self.controller.dir / "etc/memlego/memlego.conf")

    def make_roomy(self):
        """For instances of any kind, and not for the tests that need a small budget."""
        for compute in self.computes:
            compute.environment["MEMLEGO_BUDGET_MB"] = str(min(8192, procfs.ram_mb()))
            compute.environment["MEMLEGO_POOL_MB"] = "1024"
            compute.permits_post_copy = False

    def set_up(self, *with_memlego):
        """Give each compute MemLego or take it away, and wait until nova can use them."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(Compute.set_up, self.computes, with_memlego))
        if not (self.dir / "discovered").exists():
            self.controller.run("nova-manage", "cell_v2", "discover_hosts")
            (self.dir / "discovered").touch()
        for compute in self.computes:
            until(lambda each=compute: self._is_known_as_it_is(each), f"{compute.name}'s report")

    @contextmanager
    def with_agent_config(self, compute, change):
        """`change` takes the file's text. The scheduler has seen each restart through."""

        def restart(text):
            with compute.without("memlego-agent"):
                config.write_text(text)
                until(lambda: not self.report(compute.name).agent_up, "the agent to be missed")
            until(lambda: self.report(compute.name).agent_up, "the agent to be reported")

        config = compute.path("/etc/memlego/memlego.conf")
        before = config.read_text()
        restart(change(before))
        try:
            yield
        finally:
            restart(before)

    @contextmanager
    def without_broker(self):
        with self.controller.without("rabbit"):
            yield
        self.controller.wait_for_broker()

    def stats(self, host):
        """What the scheduler has from a host."""
        (compute,) = (each for each in self.computes if each.name == host)
        cell = "nova_cell2" if compute.is_in_second_cell else "nova"
        query = f"SELECT stats FROM {cell}.compute_nodes WHERE host = '{host}'"
        return json.loads(self.controller.sql(query))

    def report(self, host):
        return Report.from_stats(self.stats(host))

    def _is_known_as_it_is(self, compute):
        """A test may need all of the budget, which the last test's report would hide."""
        report = self.report(compute.name)
        if not compute.has_memlego:
            return not report
        return report and report.agent_up and not report.visitors and not report.need.is_starved

    def _bring_up(self):
        linux.enter_network_namespace()
        network.lay_out(self.controller.address)
        clouds = {"clouds": {"test": {"auth": settings.ADMIN}}}
        (self.dir / "clouds.yaml").write_text(json.dumps(clouds))
        for compute in self.computes:
            compute.bring_up()
        self.controller.bring_up()


@contextmanager
def running(full=False, cells=False):
    """A `full` one has Open vSwitch and cinder. With `cells`, each compute is in one of its own.

    The logs are kept under build/test-logs.
    """
    debian.rabbitmq_server()
    cache.package("openssh-server")
    images.kernel()
    with ExitStack() as stack:
        # Not /tmp, which may be in RAM.
        directory = stack.enter_context(tempfile.TemporaryDirectory(".memlego", dir="/var/tmp"))
        cloud = Cloud(Path(directory))
        if cells:
            (cloud.dir / "cells").touch()
        if full:
            openvswitch.packages()
            for name in settings.VOLUME_BACK_ENDS:
                (cloud.dir / "volumes" / name).mkdir(parents=True)
        shutil.rmtree(KEPT_LOGS, ignore_errors=True)
        for machine in (cloud.controller, *cloud.computes):
            stack.callback(_keep_logs, machine)
            stack.callback(machine.power_off)
        # In a thread, so that the caller keeps the network until it joins.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(cloud._bring_up).result()
        yield cloud


def _keep_logs(machine):
    if machine.dir.exists():
        shutil.copytree(machine.dir / "log", KEPT_LOGS / machine.name, dirs_exist_ok=True)
