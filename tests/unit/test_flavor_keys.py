# SPDX-License-Identifier: Apache-2.0
"""Misspelt flavor keys, as 'memlego flavor' and the doctor find them in a stand-in for nova."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from memlego_plugin.doctor import flavors
from memlego_plugin.spec import Spec, flavor
from memlego_plugin.spec.flavor import Flavor

FLAVORS = {
    "plain": {"hw:cpu_sockets": "1"},
    "sound": {"memlego:min_mb": "128"},
    "typo": {"memlego_min_mb": "128"},
    "floorless": {"memlego:shares": "5"},
    "tall": {"memlego:min_mb": "1024"},
}


@pytest.mark.parametrize(
    ("key", "fix"),
    [
        *((f"memlego{mark}min_mb", "memlego:min_mb") for mark in ("_", ".", "-", "/", "::", " ")),
        ("MemLego.Swap-MB", "memlego:swap_mb"),
        ("memlgeo:min_mb", "memlego:min_mb"),
        ("mem_lego:burst_mb", "memlego:burst_mb"),
        ("hw:memlego_min_mb", "memlego:min_mb"),
        ("memlego:minmb", "memlego:min_mb"),
        ("min_mb", "memlego:min_mb"),
        ("memlego_agent", "set it on an image"),
    ],
)
def test_a_key_that_is_nearly_ours_is_named_with_its_fix(key, fix):
    (message,) = Flavor(512, 0, {key: "128"}).misspelt_keys()
    assert (repr(key) in message, message.endswith(fix)) == (True, True)


def test_sound_keys_and_those_of_others_are_not():
    keys = flavor.extra_specs(Spec(128, swap_mb=2, burst_mb=128, cache_mb=2, pipe=True))
    others = ("memlego", "aggregate_instance_extra_specs:memlego", "hw:mem_page_size", "shares")
    assert not list(Flavor(512, 0, keys | dict.fromkeys(others, "1")).misspelt_keys())


class Nova(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        link = {"rel": "self", "href": f"http://{self.headers['Host']}/v2.1/"}
        version = {"id": "v2.1", "status": "CURRENT", "links": [link]}
        answer = {"version": version | {"version": "2.61", "min_version": "2.1"}}
        if "/v3" in self.path:
            limit = {"service_id": "nova", "region_id": None, "resource_name": "servers"}
            answer = {
                "version": {"id": "v3.14", "status": "stable", "links": [link | {"href": "/v3/"}]}
            }
            answer |= {"registered_limits": [limit] * self.server.has_limits}
        if "flavors" in self.path:
            listed = ({"id": n, "name": n, "extra_specs": keys} for n, keys in FLAVORS.items())
            answer = {"flavors": [each | {"ram": 512, "swap": ""} for each in listed]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def nova(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("OS_")]:
        monkeypatch.delenv(name)
    with HTTPServer(("127.0.0.1", 0), Nova) as server:
        server.asked, server.has_limits = [], False
        url = f"http://127.0.0.1:{server.server_port}/v2.1"
        urls = {"compute_endpoint_override": url, "identity_endpoint_override": url[:-3] + "3"}
        clouds = {"clouds": {"mock": {"auth_type": "none", **urls}}}
        (tmp_path / "clouds.yaml").write_text(json.dumps(clouds))
        monkeypatch.setenv("OS_CLIENT_CONFIG_FILE", str(tmp_path / "clouds.yaml"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_doctor_checks_flavors_only_with_credentials(nova):
    (finding,) = flavors.check(None)
    assert (finding.level, "not checked" in finding.text, nova.asked) == ("ok", True, [])
    assert {each.text: each.fix for each in flavors.check("mock")} == {
        "in 'typo', the key 'memlego_min_mb' does nothing": "rename it memlego:min_mb",
        "in 'floorless', MemLego's keys do nothing without a floor": "add memlego:min_mb",
        "in 'tall', min_mb=1024 is above the guest's RAM": "use 512 or less",
    }
    (finding,) = flavors.check("mistyped")
    assert (finding.level, "not checked" in finding.text) == ("warning", True)


def test_the_doctor_sees_unified_limits_that_leave_floors_out(nova):
    nova.has_limits = True
    assert "none for class:CUSTOM_MEMLEGO_FLOOR_MB" in [*flavors.check("mock")][-1].text


def test_flavor_set_names_the_key(nova):
    command = [Path(sys.executable).with_name("memlego"), "flavor", "set", "typo"]
    result = subprocess.run([*command, "--os-cloud=mock"], capture_output=True, check=False)
    assert result.returncode == 2
    assert b"'memlego_min_mb' does nothing: rename it memlego:min_mb" in result.stderr
