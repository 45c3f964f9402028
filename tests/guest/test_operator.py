# SPDX-License-Identifier: Apache-2.0
"""An operator's day, from watching the host to leaving it. The tests run in order."""

import json
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest
import yaml
from lxml import html

from memlego_plugin.conf.options import DEFAULT_METRICS_PORT
from memlego_plugin.sandbox.load import Load
from tests.guest.rig import BIN, running
from tests.prometheus import ETC, RULES, Prometheus, promtool

pytestmark = pytest.mark.long

RAM_MB, FLOOR_MB, POOL_MB, DATA_MB = 320, 160, 96, 240
BUDGET_MB = 2 * (FLOOR_MB + 64) + RAM_MB - FLOOR_MB + POOL_MB
KEYS = f"ram_mb={RAM_MB},min_mb={FLOOR_MB},pipe=true,trust_group=g,swap_disk_mb=512"
GUESTS = f"db:{KEYS},swap_mb=64,burst_mb=128,cache_mb=16,cache_disks=vda", f"web:{KEYS}"
ALL_BRICKS = ["balloon", "demand", "burst", "swap", "cache", "pipe"]


@pytest.fixture(scope="module")
def rig():
    with running("operator", BUDGET_MB, POOL_MB, *GUESTS) as rig:
        yield rig
        rig.check_logs("db", "web")


@pytest.fixture(scope="module")
def prometheus(rig):
    return Prometheus(rig)


@pytest.fixture(scope="module")
def load(rig, prometheus):
    with Load(rig, "db") as load:
        yield load


def as_json(rig, *words):
    return json.loads(rig.cli(*words, "--json", check=False).stdout)


def sizes(rig):
    return {g["name"]: (g["current_mb"], g["burst_mb"]) for g in rig.status()["guests"]}


def after_decisions(rig, count):
    first = rig.status()["host"]["decisions"]["count"]
    rig.until(lambda: rig.status()["host"]["decisions"]["count"] > first + count)


def test_a_tenant_sees_its_floor_size_and_bricks(rig, prometheus):
    told = json.loads(rig.run("db", "memlego-guest status --json"))
    assert (told["ram_mb"], told["min_mb"], told["bricks"]) == (RAM_MB, FLOOR_MB, ALL_BRICKS)
    ceilings = {key: told.get(f"max_{key}", 0) for key in ("burst_mb", "swap_mb", "cache_mb")}
    assert ceilings == rig.guest("db")["ceilings"]
    assert f"pool, of {ceilings['swap_mb']} at most\n" in rig.run("db", "memlego-guest status")
    script = "setpriv --reuid=65534 memlego-guest status"
    rig.until(lambda: f"{rig.guest('web')['current_mb']} MiB now" in rig.run("web", script))
    assert "bricks  balloon, demand, pipe\n" in rig.run("web", script)


def test_a_pause_holds_sizes_through_a_restart_and_explain_tells_what_that_cost(rig, load):
    def last_growth():
        events = reversed(as_json(rig, "explain", "db")["events"])
        return next((event["inputs"] for event in events if event["text"] == "needs memory"), None)

    with Load(rig, "web") as hoard:
        hoard.do("resize 150")
        rig.until(lambda: hoard.do("touch 1") and rig.guest("db")["current_mb"] < 220)
    rig.cli("pause")
    rig.restart_agent()
    after_decisions(rig, 3)
    before = sizes(rig)
    load.do(f"resize {DATA_MB}")
    rig.until(lambda: load.do("touch 1") and rig.guest("db")["totals"]["unmet_s"] > 1)
    assert sizes(rig) == before
    assert "held still" in rig.cli("status").stdout
    assert "whole host" in rig.cli("resume", "db", check=False).stderr

    rig.cli("resume")
    rig.until(lambda: load.do("touch 1") and rig.guest("db")["current_mb"] > before["db"][0] + 32)
    move = rig.until(last_growth)
    assert move["to_mb"] > move["from_mb"]
    assert move["uses_mb"] > FLOOR_MB
    story = rig.cli("explain", "db", "--since", "10 Minutes ago").stdout
    for told in ("It went short for", "as resizing is paused", "waited for memory", "agent starts"):
        assert told in story, story


def test_top_follows_the_host_on_a_terminal_and_prints_once_without(rig):
    assert re.search(rf"db +\w+ +{RAM_MB} +{FLOOR_MB}", rig.cli("top").stdout)
    ours, theirs = pty.openpty()
    command = [BIN / "memlego", "--config-file", rig.paths.config, "top"]
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as top:
        os.close(theirs)
        screen = b""
        try:
            for awaited in (b"Running guests: 2", b", held"):
                while awaited not in screen:
                    screen += os.read(ours, 4096)
                rig.cli("pause", "web")
        finally:
            top.terminate()
            rig.cli("resume", "web")
    os.close(ours)
    assert top.returncode == 0


def test_sighup_takes_up_the_pool_and_the_policy_and_a_bad_file_changes_nothing(rig, prometheus):
    def host():
        return rig.status()["host"]

    agent, text = rig.paths.agent_pid.read_text(), rig.paths.config.read_text()
    smaller = text.replace(f"size_mb = {POOL_MB}", "size_mb = 40")
    rig.paths.config.write_text(f"{smaller}[policy]\r\npreset = Dense\r\n")
    rig.reload()
    rig.until(lambda: (host()["pool_mb"], host()["preset"]) == (40, "dense"))
    rig.until(lambda: host()["pool_granted_mb"] <= 40)

    too_large = text.replace(f"size_mb = {POOL_MB}", "size_mb = 400")
    for bad, complaint in ((f"{text}[policy\n", "line "), (too_large, "is too small for")):
        rig.paths.config.write_text(bad)
        rig.reload()
        rig.until(lambda words=complaint: words in (host()["reload_error"] or ""))
        assert (host()["pool_mb"], host()["preset"]) == (40, "dense")
    rig.until(lambda: "MemLegoReloadFailed" in prometheus.alerts())
    assert "its last reload failed" in rig.cli("doctor", check=False).stdout

    rig.paths.config.write_text(text)
    rig.reload()
    rig.until(lambda: (host()["pool_mb"], host()["reload_error"]) == (POOL_MB, None))
    assert rig.paths.agent_pid.read_text() == agent


def test_prometheus_has_data_for_every_rule_and_every_panel(rig, prometheus):
    scrape = rig.fetch(f"http://127.0.0.1:{DEFAULT_METRICS_PORT}/metrics")
    promtool("check", "metrics", feed=scrape)
    assert f'instance_id="{rig.uuid("db")}"' in scrape
    with pytest.raises(OSError, match="refused"):
        rig.fetch(f"http://10.77.0.1:{DEFAULT_METRICS_PORT}/metrics")
    assert "memlego_guest_pipe_transmit_bytes_total{" in scrape
    documented = (ETC.parent / "docs/operator/monitoring.md").read_text()
    for name in re.findall(r"^# TYPE memlego_(\w+)", scrape, re.MULTILINE):
        assert f"`{name}`" in documented

    rules = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
    queries = [re.findall(r"(?:memlego_\w+|up)(?:{.*?})?", rule["expr"]) for rule in rules]
    dashboard = json.loads((ETC / "grafana/memlego.json").read_text())
    queries += [[target["expr"] for target in panel["targets"]] for panel in dashboard["panels"]]
    for variable in dashboard["templating"]["list"][1:]:
        queries += [[re.fullmatch(r"label_values\((.*), \w+\)", variable["query"])[1]]]
    for query in (query for some in queries for query in some):
        filled = re.sub(r"\$\w+", ".*", query.replace("$__rate_interval", "1m"))
        rig.until(lambda each=filled: prometheus.query(each))
    assert {r["health"] for r in prometheus.api("rules")["groups"][0]["rules"]} == {"ok"}


def test_the_doctor_finds_a_sound_host_and_then_what_is_broken(rig, prometheus):
    def findings(status):
        result = rig.cli("doctor", "--json", check=False, inside=True)
        assert result.returncode == status, result.stdout + result.stderr
        found = json.loads(result.stdout)["findings"]
        assert all(bool(each["fix"]) == (each["level"] != "ok") for each in found)
        return {each["check"] for each in found if each["level"] == "fault"}

    assert findings(0) == set()
    pool = rig.namespace.path("/run/memlego/pool")
    pool.chmod(0o700)
    rig.kill(rig.paths.agent_pid)
    assert findings(5) == {"agent", "permissions"}
    rig.until(lambda: "MemLegoAgentDown" in prometheus.alerts())
    assert "went short" in rig.cli("explain", "db").stdout
    pool.chmod(0o711)
    rig.mend()


def test_a_drain_frees_whom_the_budget_allows_and_can_be_cancelled(rig, load):
    def stages(*words):
        return {g["name"]: g["stage"] for g in as_json(rig, "drain", *words)["guests"]}

    assert set(stages("--dry-run").values()) == {"no-room"}
    assert not rig.status()["host"]["draining"]
    result = rig.cli("drain", check=False)
    assert result.returncode == 3
    assert "db stays managed: all of its RAM takes" in result.stdout
    assert "being drained" in rig.cli("domain", "set", "db", "--shares=5", check=False).stderr

    # That is enough only once the pool is given up.
    config = rig.paths.config
    config.write_text(config.read_text().replace(str(BUDGET_MB), str(2 * (RAM_MB + 64) + 48)))
    rig.kill(rig.paths.agent_pid)
    rig.start_agent()
    rig.until(lambda: rig.cli("drain", "--dry-run", check=False).returncode != 4)
    assert stages() == {"db": "plain", "web": "plain"}
    assert sizes(rig) == {"db": (RAM_MB, 0), "web": (RAM_MB, 0)}
    assert rig.status()["host"]["pool_granted_mb"] == 0
    assert not [*rig.paths.state.glob("ledger/*"), *rig.namespace.path("/dev/shm").iterdir()]
    for name in ("db", "web"):
        assert "memlego" not in rig.virsh("dumpxml", "--inactive", name).stdout.replace(
            "memlego0", ""
        )
        assert "<shmem" not in rig.virsh("dumpxml", name).stdout
    assert load.do("verify").count == DATA_MB * 256

    assert "db is managed again. Its window" in rig.cli("drain", "--cancel").stdout
    rig.until_bricks("web", "balloon", "demand", "pipe")
    assert (rig.guest("db")["min_mb"], rig.status()["host"]["pool_mb"]) == (FLOOR_MB, POOL_MB)
    assert stages() == {"db": "plain", "web": "plain"}
    assert load.do("verify").count == DATA_MB * 256


def test_observing_changes_nothing_and_reports_on_guests_with_no_spec(rig, load, tmp_path):
    load.do("resize 0")
    rig.kill(rig.paths.agent_pid)
    for file in (*rig.paths.state.glob("journal.*"), rig.paths.state / "orders.json"):
        file.unlink()
    rig.virsh("dommemstat", "web", "--period=0", "--live")
    rig.virsh("desc", "db", "--live", "--title", "<script>&\x9b2J")
    before = [rig.virsh("dumpxml", name).stdout for name in ("db", "web")]

    def report():
        with suppress(ValueError):
            return {guest["name"]: guest for guest in as_json(rig, "report")["guests"]}
        return {}

    with rig.configured("[host]\nmode = Observe"):
        rig.mend()
        load.do("resize 100")
        rig.until(lambda: (db := report().get("db")) and not db["is_guess"] and db["peak_mb"] > 100)
        refusal = rig.cli("domain", "set", "db", "--min-mb=200", check=False)
        assert (refusal.returncode, "only observes" in refusal.stderr) == (2, True)
        db, web = report().values()
        text = rig.cli("report", "--html", tmp_path / "report.html").stdout
    assert db["peak_mb"] < db["floor_mb"] <= RAM_MB
    assert 0 < db["spare_mb"] < RAM_MB - 100
    assert (web["is_guess"], web["min_mb"]) == (True, None)
    assert "virsh dommemstat" in text
    assert "\x9b" not in text
    page = html.parse(tmp_path / "report.html")
    assert (len(page.xpath("//img")), page.xpath("//script")) == (3, [])
    assert [rig.virsh("dumpxml", name).stdout for name in ("db", "web")] == before
    assert not [*rig.paths.state.glob("ledger/*")]
