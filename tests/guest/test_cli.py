# SPDX-License-Identifier: Apache-2.0
"""The commands as a new user types them."""

import grp
import json
import os
import signal
import socket
import subprocess

import pytest

from tests.guest.rig import BIN, Rig, run

GUESTS = ["--guest", "web:ram_mb=256,min_mb=160", "--guest", "plain:ram_mb=160"]
UP = ["--budget-mb", "900", "--pool-mb", "32", *GUESTS]


def sandbox(directory, action, *words, **options):
    return run(BIN / "memlego", "sandbox", action, "--dir", directory, *words, **options)


def machine_state():
    return run("ip", "-o", "link").stdout.count("\n"), run("findmnt", "-rno", "TARGET").stdout


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    before = machine_state()
    rig = Rig(tmp_path_factory.mktemp("cli"))
    try:
        sandbox(rig.paths.root, "up", *UP)
        assert machine_state() == before
        members = rig.namespace.members()
        yield rig
    finally:
        sandbox(rig.paths.root, "down")
    assert not any(map(rig.namespace.has, members))
    assert not any(path.exists() for path in rig.paths.removable())


def in_guest(rig, name, *command, **options):
    return sandbox(rig.paths.root, "exec", name, "--", *command, **options)


def define(rig, tmp_path, name, ram_mb, extra=""):
    file = tmp_path / "domain.xml"
    file.write_text(
        f"<domain type='qemu'><name>{name}</name><memory unit='MiB'>{ram_mb}</memory>{extra}"
        "<os><type arch='x86_64' machine='pc'>hvm</type></os></domain>"
    )
    rig.virsh("define", file)


def test_status_has_what_programs_rely_on(rig):
    status = json.loads(rig.cli("status", "--json").stdout)
    assert status["host"].items() >= {"budget_mb": 900, "pool_mb": 32, "pool_granted_mb": 0}.items()
    assert 256 + 160 < status["host"]["used_mb"] < 900
    holdings = {"state": "running", "swap_mb": 0, "burst_mb": 0, "cache_mb": 0}
    plain, web = status["guests"]
    assert web.items() >= (holdings | {"name": "web", "ram_mb": 256, "min_mb": 160}).items()
    assert (web["current_mb"], web["bricks"]) == (256, ["balloon", "demand"])
    assert (plain["min_mb"], plain["bricks"]) == (None, [])
    assert "unmanaged" in rig.cli("status").stdout


def test_exec_passes_on_words_input_output_and_exit_status(rig):
    words = ["a b", "$HOME", "'", "--", "--dir", ""]
    script = 'cat; printf "<%s>" "$@"; echo oops >&2; exit 7'
    result = in_guest(rig, "web", "sh", "-c", script, "sh", *words, input="in", check=False)
    assert result.stdout == "in" + "".join(f"<{word}>" for word in words)
    assert (result.stderr, result.returncode) == ("oops\n", 7)
    assert "did you mean 'web'" in in_guest(rig, "wbe", "true", check=False).stderr


def test_push_keeps_bytes_and_mode(rig, tmp_path):
    file = tmp_path / "a tool"
    file.write_text("#!/bin/sh\necho pushed\n")
    file.chmod(0o750)
    sandbox(rig.paths.root, "push", "web", file, "/root/it's here/")
    assert in_guest(rig, "web", "/root/it's here/a tool").stdout == "pushed\n"
    assert (
        "cannot write" in sandbox(rig.paths.root, "push", "web", file, "/no/x", check=False).stderr
    )


def test_guests_carry_their_programs_and_reach_each_other_by_name(rig):
    rig.run(
        "plain",
        "iperf3 -s -D; memcached -d -u root; redis-server --daemonize yes --protected-mode no",
    )
    script = (
        "until redis-cli -h plain ping; do sleep 0.2; done; iperf3 -c plain -n 1M; "
        "printf 'version\\r\\nquit\\r\\n' | nc plain 11211"
    )
    output = rig.run("web", script)
    assert all(word in output for word in ("PONG", "receiver", "VERSION"))


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["web", "--min-mb", "512"], 2, "min_mb=512 is above the guest's RAM: use 256 or less"),
        (["web", "--swap-mb", "16"], 2, "swap_mb=16 needs a swap disk behind it: attach one"),
        (["web", "--swap-mb", "16", "--swap-disk", "sdz"], 2, "has no disk 'sdz'"),
        (["web", "--min-mb", "4G"], 2, "min_mb='4G' has a unit: give MiB as a plain number, 4096"),
        (["web", "--colour", "red"], 2, "--colour"),
        (["plain", "--shares", "5"], 2, "min_mb is missing"),
        (["webb", "--min-mb", "128"], 1, "no domain 'webb': did you mean 'web'?"),
    ],
)
def test_a_bad_spec_is_refused_and_changes_nothing(rig, words, status, message):
    def everything():
        xml = [
            rig.virsh("dumpxml", n, *f).stdout
            for n in ("web", "plain")
            for f in ([], ["--inactive"])
        ]
        return xml, [file.read_text() for file in rig.paths.state.rglob("*.json")]

    before = everything()
    result = rig.cli("domain", "set", *words, check=False)
    assert (result.returncode, message in result.stderr) == (status, True), result.stderr
    assert everything() == before


def test_a_guest_that_the_budget_cannot_cover_is_refused_however_it_got_its_spec(rig, tmp_path):
    define(rig, tmp_path, "big", 1024)
    before = rig.virsh("dumpxml", "big").stdout
    refused = rig.cli("domain", "set", "big", "--min-mb", "128", check=False)
    assert (refused.returncode, "raise budget_mb to 1568" in refused.stderr) == (3, True)
    assert rig.virsh("dumpxml", "big").stdout == before

    spec = "<spec version='1' min_mb='128'/>"
    rig.virsh("metadata", "big", "urn:memlego:spec", "--key", "memlego", "--set", spec)
    rig.until_missing("big", "balloon", "not admitted")
    assert "raise budget_mb to 1568" in rig.virsh("start", "big", check=False).stderr
    rig.virsh("undefine", "big")
    rig.until(lambda: len(rig.status()["guests"]) == 2)


def test_a_domain_name_stays_text(rig, tmp_path):
    define(rig, tmp_path, "[red]&#x9b;2J$(x)", 128)
    rig.cli("domain", "set", "[red]\x9b2J$(x)", "--min-mb", "64")
    assert r"[red]\x9b2J$(x) has no balloon" in rig.cli("status").stdout
    rig.virsh("undefine", "[red]\x9b2J$(x)")
    rig.until(lambda: len(rig.status()["guests"]) == 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("budget_mb = 900", "budget_mb = 4G", "budget_mb='4G' has a unit"),
        ("size_mb", "sizemb", "did you mean 'size_mb'"),
        ("", "", "another agent is using"),
    ],
)
def test_an_agent_with_a_bad_config_says_why_and_disturbs_nothing(rig, tmp_path, old, new, message):
    (tmp_path / "bad.conf").write_text(rig.paths.config.read_text().replace(old, new))
    result = run(BIN / "memlego-agent", "--config-file", tmp_path / "bad.conf", check=False)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr
    assert rig.guest("web")["bricks"] == ["balloon", "demand"]


def test_only_the_agents_user_or_group_can_open_the_socket(rig):
    def connects(gid):
        # Through a descriptor, so that only the socket's own mode decides.
        fd = os.open(rig.paths.agent_socket, os.O_PATH)
        code = f"import socket; socket.socket(socket.AF_UNIX).connect('/proc/self/fd/{fd}')"
        options = {"user": 65534, "group": gid, "extra_groups": [], "pass_fds": [fd], "cwd": "/"}
        result = run("/usr/bin/python3", "-c", code, check=False, **options)
        os.close(fd)
        assert not result.returncode or "PermissionError" in result.stderr
        return not result.returncode

    staff = grp.getgrnam("staff").gr_gid
    assert not connects(staff)
    with rig.paths.config.open("a") as config:
        config.write("group = staff\n")
    rig.kill(rig.paths.agent_pid)
    assert rig.cli("status", check=False).returncode == 4
    sandbox(rig.paths.root, "up", *UP)
    assert (connects(staff), connects(65534)) == (True, False)


@pytest.mark.parametrize(
    "request_line",
    [
        b"\xff\n",
        b"[" * 100_000 + b"\n",
        b'{"version": 2, "method": "status"}\n',
        b'{"version": 1, "method": "nothing"}\n',
        b'{"version": 1, "method": "set_spec", "params": {"name": 1, "keys": []}}\n',
        b'{"version": 1, "method": "prepare_start", "params": {"xml": "<a/>"}}\n',
    ],
    ids=range(6),
)
def test_a_bad_request_gets_an_error(rig, request_line):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(rig.paths.agent_socket))
        connection.sendall(request_line)
        assert json.loads(connection.makefile().readline())["error"]["code"] == "invalid"


def test_the_agent_outlives_sighup_and_ends_on_sigterm(rig):
    pid = int(rig.paths.agent_pid.read_text())
    for count in (1, 2):
        os.kill(pid, signal.SIGHUP)
        rig.until(
            lambda n=count: (rig.paths.logs / "agent.log").read_text().count("has read its") == n
        )
    assert rig.guest("web")["state"] == "running"
    os.kill(pid, signal.SIGTERM)
    rig.until(lambda: not rig.namespace.has(pid))
    rig.mend()


def test_up_again_restarts_what_died_and_refuses_other_settings(rig):
    survivor = rig.qemu("plain")
    os.kill(rig.qemu("web"), signal.SIGKILL)
    rig.kill(rig.paths.libvirtd_pid)
    rig.kill(rig.paths.agent_pid)
    sandbox(rig.paths.root, "up")
    assert (rig.qemu("plain"), rig.guest("web")["bricks"]) == (survivor, ["balloon", "demand"])
    refused = sandbox(rig.paths.root, "up", "--budget-mb", "1000", *GUESTS, check=False)
    assert "has other settings" in refused.stderr


def test_up_again_can_add_a_guest(rig):
    sandbox(rig.paths.root, "up", *UP, "--guest", "late:ram_mb=192,min_mb=160,autodeflate=off")
    rig.run("web", "ping -c 1 late")
    assert "autodeflate='off'" in rig.virsh("dumpxml", "late").stdout


def test_a_bad_sandbox_is_refused_before_anything_is_made(tmp_path):
    small = ["--budget-mb", "300", "--guest", "a:ram_mb=256,min_mb=128"]
    result = sandbox(tmp_path / "new", "up", *small, check=False)
    assert (result.returncode, "raise budget_mb to 320" in result.stderr) == (3, True)
    assert not (tmp_path / "new").exists()

    (tmp_path / "state").write_text("precious")
    assert "in the sandbox's way" in sandbox(tmp_path, "up", *UP, check=False).stderr
    assert "is not a sandbox" in sandbox(tmp_path, "down", check=False).stderr
    assert (tmp_path / "state").read_text() == "precious"


@pytest.mark.long
@pytest.mark.timeout(1500)
def test_the_demo_shows_all_three_arms_and_saves_a_plot(tmp_path):
    output = subprocess.check_output([BIN / "memlego", "demo"], cwd=tmp_path, text=True)
    assert all(words in output for words in ("static", "stock", "MemLego", "Work done"))
    assert (tmp_path / "memlego-demo.png").read_bytes().startswith(b"\x89PNG")
