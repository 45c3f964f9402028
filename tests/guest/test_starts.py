# SPDX-License-Identifier: Apache-2.0
"""A guest that lives here starts, and so does the agent, whatever state the host is in."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from memlego_plugin.host import procfs
from memlego_plugin.sandbox.load import Load
from tests.guest.rig import run, running

RAM_MB, FLOOR_MB, DATA_MB = 320, 128, 200
BUDGET_MB = 2 * (FLOOR_MB + 64) + RAM_MB - FLOOR_MB + 32
KEYS = f"ram_mb={RAM_MB},min_mb={FLOOR_MB}"
STOPPED = "<domain type='qemu'><name>{}</name><memory unit='M'>32</memory><os><type>hvm</type></os>"
STOPPED += "<devices><memballoon model='virtio'/></devices></domain>"


@pytest.fixture(scope="module")
def host():
    with running("starts", BUDGET_MB, 0, f"a:{KEYS}", f"b:{KEYS}") as rig:
        yield rig
        rig.check_logs("a")


@pytest.fixture
def rig(host):
    host.mend()
    return host


def restart(rig, name):
    rig.virsh("destroy", name)
    rig.virsh("start", name)
    rig.until_guest(name, lambda guest: guest["state"] == "running")


@contextmanager
def rewritten(rig, old, new):
    before = rig.paths.config.read_text()
    assert old in before
    rig.paths.config.write_text(before.replace(old, new))
    try:
        yield
    finally:
        rig.paths.config.write_text(before)


def until_explained(rig, name, *phrases):
    rig.until(lambda: all(map(rig.cli("explain", name, check=False).stdout.__contains__, phrases)))


def test_beside_a_neighbour_that_cannot_give_it_starts_and_the_operator_is_told_who(rig):
    rig.virsh("destroy", "b")
    rig.until_guest("a", lambda guest: guest["current_mb"] == RAM_MB)
    with Load(rig, "a") as load:
        load.do(f"resize {DATA_MB}")
        rig.virsh("suspend", "a")
        # Or its own balloon would soon bring the host back within the budget.
        rig.cli("pause", "b")
        rig.virsh("start", "b")
        named = f"'a' has {RAM_MB - FLOOR_MB} MiB above its floor, and is paused"
        until_explained(rig, "b", "starts over the budget", named)
        assert named in rig.cli("status").stdout
        found = json.loads(rig.cli("doctor", "--json", check=False, inside=True).stdout)
        assert named in "".join(finding["text"] for finding in found["findings"])

        rig.virsh("destroy", "b")
        rig.virsh("resume", "a")
        rig.cli("resume")
        rig.until_bricks("a", "balloon", "demand")
        rig.virsh("start", "b")
        until_explained(rig, "b", "and cannot give it up")
        assert load.do("verify").count == DATA_MB * 256
    rig.mend()
    rig.until(lambda: rig.status()["host"]["used_mb"] <= BUDGET_MB)
    assert rig.status()["host"]["shortfall"] is None


def test_what_another_tool_takes_from_a_running_domain_is_put_back(rig, tmp_path):
    def live():
        return rig.virsh("dumpxml", "a").stdout

    rig.virsh("dommemstat", "a", "--period=0", "--live")
    rig.until(lambda: "<stats period='1'/>" in live())
    rig.virsh("metadata", "a", "urn:memlego:spec", "--remove", "--live")
    rig.until(lambda: f'min_mb="{FLOOR_MB}"' in live())
    rig.virsh("detach-device-alias", "a", "channel0", "--live")
    until_explained(rig, "a", "its channel was unplugged")
    assert "org.memlego.agent.0" in live()
    rig.until_bricks("a", "balloon", "demand")


def test_a_qemus_own_memory_is_told_from_its_guests(rig):
    qemu = rig.qemu("a")
    with Load(rig, "a") as load:
        before_mb = procfs.own_mb(qemu)
        load.do("resize 60")
        assert 20 < before_mb < procfs.resident_mb(qemu) - 60
        assert procfs.own_mb(qemu) < before_mb + 30


@pytest.mark.parametrize("typo", ["budgetmb = 1", "[host", "  indented = 1"])
def test_a_typo_in_the_configuration_keeps_no_guest_from_starting(rig, typo):
    def starts():
        return (rig.paths.logs / "agent.log").read_text().count("'b' has waited")

    before = starts()
    with rewritten(rig, "require_swap = false\n", f"require_swap = false\n{typo}\n"):
        assert rig.cli("status", check=False).returncode == 2
        rig.virsh("destroy", "b")
        rig.virsh("start", "b")
    assert starts() == before + 1


def test_the_agent_comes_up_under_a_budget_that_is_too_small_and_can_mend_that(rig):
    with rewritten(rig, f"budget_mb = {BUDGET_MB}", f"budget_mb = {BUDGET_MB - 64}"):
        rig.restart_agent()
        assert "admits no new one" in rig.cli("status").stdout
        restart(rig, "b")
        rig.cli("domain", "set", "b", f"--min-mb={FLOOR_MB}")
    rig.restart_agent()


def test_the_agent_comes_up_on_a_damaged_state_directory_that_is_read_only(rig):
    state, a = rig.paths.state, rig.uuid("a")
    entry = state / f"ledger/{a}.json"
    rig.kill(rig.paths.agent_pid)
    shutil.copy(entry, entry.with_suffix(".bak.json"))
    entry.write_text(entry.read_text().replace(str(RAM_MB), "1e999"))
    (state / f"ledger/{a[::-1].replace('-', '0')}.json").mkdir()
    (state / "orders.json").write_text("[" * 100_000)
    run(*rig.namespace.enter(), "mount", "--bind", "--read-only", state, state)
    try:
        rig.mend()
        assert set(rig.agent.call("capacity")["promises"]) == {a, rig.uuid("b")}
        restart(rig, "b")
    finally:
        run(*rig.namespace.enter(), "umount", "--lazy", state)
    rig.restart_agent()


def test_with_no_agent_the_hook_gives_its_own_reason_for_a_refusal(rig):
    rig.kill(rig.paths.agent_pid)
    spec = "<metadata><m:spec xmlns:m='urn:memlego:spec' version='1' min_mb='32'/></metadata>"
    xml = STOPPED.format("new").replace("<os>", f"{spec}<os>")
    refused = rig.virsh("create", "/dev/stdin", input=xml, check=False)
    assert "'new' is not admitted yet" in refused.stderr


def test_domains_that_are_undefined_during_a_drain_do_not_end_the_agent(rig):
    names = [f"s{index}" for index in range(12)]
    with rewritten(rig, f"budget_mb = {BUDGET_MB}", "budget_mb = 4096"):
        rig.restart_agent()
        for name in names:
            rig.virsh("define", "/dev/stdin", input=STOPPED.format(name))
            rig.agent.call("set_spec", name=name, keys={"min_mb": "32"})
        rig.agent.call("drain")
        rig.virsh("; ".join(f"undefine {name}" for name in names[::2]))
        assert rig.cli("drain").stdout.count("has plain RAM and disk") == 8
    rig.check_logs()


@pytest.mark.long
@pytest.mark.timeout(3000)
def test_thirty_guests_that_are_started_at_once_all_come_back():
    names, ram_mb, floor_mb = [f"g{index}" for index in range(30)], 256, 128
    budget_mb = len(names) * (floor_mb + 64) + ram_mb - floor_mb
    guests = (f"{name}:ram_mb={ram_mb},min_mb={floor_mb},daemon=off" for name in names)
    with running("thirty", budget_mb, 0, *guests) as rig:
        rig.virsh("; ".join(f"destroy {name}" for name in names))
        with rig.configured("[host]\nmake_room_timeout_s = 20"):
            rig.kill(rig.paths.agent_pid)
            rig.start_agent()
            rig.until(lambda: not rig.cli("status", check=False).returncode)
            with ThreadPoolExecutor(len(names)) as threads:
                list(threads.map(lambda name: rig.virsh("start", name), names))
            rig.mend()
        assert [guest["state"] for guest in rig.status()["guests"]] == ["running"] * len(names)
        rig.check_logs()
