# SPDX-License-Identifier: Apache-2.0
"""The files under etc/, each judged by the program that reads it."""

import re
import subprocess

import yaml

from memlego_plugin import tools
from memlego_plugin.sandbox import cache
from tests.prometheus import ETC, RULES, promtool

GUEST = '{instance="h", instance_id="u", project_id="p", domain="d"}'
FULL_POOL = {"memlego_pool_granted_bytes": "99x120", "memlego_pool_size_bytes": "100x120"}
# For each alert: series with which it must fire within two hours, and with which it must not.
CASES = {
    "AgentDown": ({'up{job="memlego"}': "0x120"}, {'up{job="memlego"}': "1 0 1x120"}),
    "LibvirtDown": ({"memlego_libvirt_up": "0x120"}, {"memlego_libvirt_up": "1 0 1x120"}),
    "OverBudget": (
        {"memlego_used_bytes": "110x120", "memlego_budget_bytes": "100x120"},
        {"memlego_used_bytes": "101x120", "memlego_budget_bytes": "100x120"},
    ),
    "OutOfDonors": (
        {f"memlego_guest_starved{GUEST}": "1 1 0 " * 41},
        {f"memlego_guest_starved{GUEST}": "0 0 0 0 1 " * 25},
    ),
    "GuestStalls": (
        {f"memlego_guest_stalled_seconds_total{GUEST}": "0+12x120"},
        {f"memlego_guest_stalled_seconds_total{GUEST}": "0+3x120"},
    ),
    "GuestConfined": (
        {f"memlego_guest_confined{GUEST}": "1x120"},
        {f"memlego_guest_confined{GUEST}": "0x120"},
    ),
    "BalloonDown": (
        {'memlego_guest_brick_up{brick="balloon"}': "0x120"},
        {'memlego_guest_brick_up{brick="balloon"}': "0x10 1x110"},
    ),
    "PoolFull": (
        FULL_POOL | {"memlego_pool_cache_bytes": "0x120"},
        FULL_POOL | {"memlego_pool_cache_bytes": "50x120"},
    ),
    "Paused": ({"memlego_paused": "1x120"}, {"memlego_paused": "1x30 0x90"}),
    "ReloadFailed": (
        {"memlego_config_last_reload_successful": "0x120"},
        {"memlego_config_last_reload_successful": "1x120"},
    ),
    "JournalDown": ({"memlego_journal_up": "0x120"}, {"memlego_journal_up": "1 0 1x120"}),
}


def test_each_alert_fires_for_its_trouble_and_not_for_less(tmp_path):
    promtool("check", "config", ETC / "prometheus/prometheus.yml")
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == [f"MemLego{name}" for name in CASES]
    tests = []
    for name, (trouble, less) in CASES.items():
        fired = (
            f'count(count_over_time(ALERTS{{alertname="MemLego{name}",alertstate="firing"}}[2h]))'
        )
        for series, samples in ((trouble, [{"labels": "{}", "value": 1}]), (less, [])):
            tests.append(
                {
                    "interval": "1m",
                    "input_series": [{"series": k, "values": v.strip()} for k, v in series.items()],
                    "promql_expr_test": [
                        {"expr": fired, "eval_time": "2h", "exp_samples": samples}
                    ],
                }
            )
    (tmp_path / "t.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    assert "SUCCESS" in promtool("test", "rules", tmp_path / "t.yml")


def test_systemd_accepts_the_units(tmp_path):
    for unit in (ETC / "systemd").iterdir():
        text = re.sub("ExecStart=memlego[-a-z]*", "ExecStart=true", unit.read_text())
        (tmp_path / unit.name).write_text(text)
    command = [
        tools.find("systemd-analyze"),
        "verify",
        "--recursive-errors=no",
        *tmp_path.iterdir(),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")


def test_logrotate_rotates_the_log(tmp_path):
    config, log = tmp_path / "memlego", tmp_path / "agent.log"
    text = (ETC / "logrotate.d/memlego").read_text()
    config.write_text(text.replace("/var/log/memlego", str(tmp_path)))
    log.write_text("a line\n")
    tools.run(
        str(cache.package("logrotate") / "usr/sbin/logrotate"),
        "--force",
        f"--state={tmp_path / 'state'}",
        config,
    )
    assert (log.read_text(), (tmp_path / "agent.log.1").read_text()) == ("", "a line\n")
