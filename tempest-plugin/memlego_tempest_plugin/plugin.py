# SPDX-License-Identifier: Apache-2.0
from pathlib import Path

from oslo_config import cfg
from tempest.test_discover import plugins

AVAILABLE = cfg.BoolOpt("memlego", default=True, help="Whether the compute hosts have MemLego.")


class Plugin(plugins.TempestPlugin):
    def load_tests(self):
        package = Path(__file__).parent
        return str(package), str(package.parent)

    def register_opts(self, conf):
        conf.register_opt(AVAILABLE, "service_available")

    def get_opt_lists(self):
        return [("service_available", [AVAILABLE])]
