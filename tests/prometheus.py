# SPDX-License-Identifier: Apache-2.0
"""A real Prometheus in a sandbox's network, with the shipped configuration."""

import json
import shutil
import urllib.parse
from contextlib import suppress
from pathlib import Path

from memlego_plugin import tools
from memlego_plugin.sandbox import cache

ETC = Path(__file__).parents[1] / "etc"
RULES = ETC / "prometheus/memlego.rules.yml"
_ADDRESS = "127.0.0.1:9090"


def promtool(*words, feed=""):
    return tools.run(str(cache.package("prometheus") / "usr/bin/promtool"), *words, feed=feed)


class Prometheus:
    """It ends with the sandbox."""

    def __init__(self, rig):
        self._rig = rig
        home = shutil.copytree(ETC / "prometheus", rig.paths.root / "prometheus")
        config = home / "prometheus.yml"
        text = config.read_text().replace("15s", "1s")
        config.write_text(f"{text}global:\n  evaluation_interval: 1s\n")
        command = [
            cache.package("prometheus") / "usr/bin/prometheus",
            f"--config.file={config}",
            f"--storage.tsdb.path={home / 'data'}",
            f"--web.listen-address={_ADDRESS}",
        ]
        rig.namespace.spawn(command, rig.paths.logs / "prometheus.log", home / "pid")

    def api(self, path, **params):
        with suppress(OSError):
            url = f"http://{_ADDRESS}/api/v1/{path}?{urllib.parse.urlencode(params)}"
            return json.loads(self._rig.fetch(url))["data"]
        return None

    def query(self, expression):
        return (self.api("query", query=expression) or {}).get("result")

    def alerts(self):
        return {alert["labels"]["alertname"] for alert in self.api("alerts")["alerts"]}
