# SPDX-License-Identifier: Apache-2.0
"""The vault in a real guest, against a library that reads its caller's stack."""

import errno
import mmap
import os
import subprocess
from contextlib import contextmanager

import pytest

from memlego_plugin.sandbox.load import Load
from tests.guards import building, programs
from tests.guards.programs import LEVELS, Outcome, outcome, outcomes

# See secrets.c.
WAYS = (
    *("direct", "inlined", "chain", "pointer", "looked_up", "trusted_pointer", "sorting"),
    *("registers", "dead_stack", "after_return", "arguments", "kept", "recursion", "callback"),
    *("threads", "thread_exit", "signalled", "in_a_storm", "forking", "closing"),
    *("own_jump", "jump_from_the_spy", "jump_under_a_frame", "jump_within_a_call", "catching"),
)
SECRET = bytes(0x80 | (i * i * 7 + i * 29 + 3) & 0xFF for i in range(32))
STOPPED = os.EX_SOFTWARE


@pytest.fixture
def rig(host):
    host.run("g", "memlego-guest vault add")
    return host


def check_ways(rig, plain, protected):
    in_plain = outcomes(rig, [f"{plain} {way}" for way in WAYS])
    assert {way: o for way, o in in_plain.items() if o.status or o.output == "0"} == {}
    in_protected = outcomes(rig, [f"{protected} {way}" for way in (*WAYS, "heap")])
    assert {way: o for way, o in in_protected.items() if o != Outcome(0, "0", "")} == {}


@pytest.mark.parametrize("level", [pytest.param("O0", marks=pytest.mark.long), "O2"])
def test_the_spy_finds_the_secret_in_a_plain_build_and_not_in_a_protected_one(rig, level):
    check_ways(rig, f"plain-{level}", f"protected-{level}")


@pytest.mark.long
@pytest.mark.parametrize(
    "flags",
    [
        "-O3 -flto -fuse-ld=gold",
        "-Os -fstack-protector-all -fcf-protection -no-pie",
        "-O2 -D_FORTIFY_SOURCE=2 -ffunction-sections -fdata-sections -Wl,--gc-sections",
    ],
)
def test_nor_with_other_flags(rig, built, flags, tmp_path):
    (tmp_path / "libspy.so").write_bytes((built / "libspy.so").read_bytes())
    programs.build_secrets(tmp_path, "protected-otherwise", *flags.split())
    building.deliver(rig, "g", tmp_path)
    check_ways(rig, "plain-O2", "protected-otherwise")


def test_the_same_by_hand(rig):
    assert outcome(rig, "plain-O2 heap").output == "1"
    for level in LEVELS:
        assert outcome(rig, f"plain-{level} by_hand_and_wiped") == Outcome(0, "0", "")


def test_the_spys_own_restore_is_refused(rig):
    assert outcome(rig, "protected-O2 restore") == Outcome(0, str(errno.EPERM), "")


def test_the_module_restores_last_in_first_out_to_one_thread_and_site_within_quotas(rig):
    assert outcome(rig, "vault_tool") == Outcome(0, "", "")


def test_what_cannot_go_on_is_stopped_with_the_reason(rig):
    reasons = {
        "not_kept": "list that function under 'keeps'",
        "jump_loses_a_frame": "has lost a hidden frame",
        "catching_plainly": "left without returning",
        "too_much": "quota_kb",
    }
    for command, found in outcomes(rig, [f"protected-O2 {way}" for way in reasons]).items():
        assert (found.status, found.output) == (STOPPED, ""), command
        assert reasons[command.split()[1]] in found.errors
    child = outcome(rig, "protected-O2 spy_forking")
    assert (child.status, child.output) == (0, str(STOPPED))
    assert "the child of a fork()" in child.errors


def test_it_works_without_root_and_not_without_the_module(rig):
    nobody = "/usr/bin/setpriv --reuid=65534 protected-O2 recursion"
    assert outcome(rig, nobody) == Outcome(0, "0", "")
    rig.run("g", "memlego-guest vault remove")
    missing = outcome(rig, nobody)
    assert (missing.status, missing.output) == (STOPPED, "")
    assert "run 'sudo memlego-guest vault add'" in missing.errors


@contextmanager
def waiting(rig, program):
    """In the spy, which has asked for the stack to be swapped out."""
    command = rig.command("g", [program, "waiting"])
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"waiting\n"
        yield
        assert process.communicate(b"\n")[0] == b"0\n"


def holds_secret(path):
    """Only the data is read, as reading a hole in a window would fill it."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        end = 0
        while True:
            try:
                start = os.lseek(file.fileno(), end, os.SEEK_DATA)
            except OSError:
                return False
            end = os.lseek(file.fileno(), start, os.SEEK_HOLE)
            if data.find(SECRET, start, end) >= 0:
                return True


def test_hidden_bytes_reach_neither_the_window_nor_the_swap_disk(rig):
    rig.until_bricks("g", "balloon", "demand", "swap", "pipe")
    places = rig.window(rig.uuid("g")), rig.paths.guests / "g/swap.raw"

    def swap_and_look(load):
        load.do("touch 1")
        return [holds_secret(place) for place in places]

    # Earlier tests have left plain builds' secrets in free memory, but never in swap.
    with Load(rig, "g") as load:
        with waiting(rig, "protected-O2"):
            load.do(f"resize {rig.meminfo_mb('g', 'MemAvailable') + 30}")
            rig.until(lambda: load.do("touch 1") and rig.swapped_mb("g") > 34)
            assert swap_and_look(load) == [False, False]
        load.do("resize 0")
        with waiting(rig, "plain-O2"):
            assert any(holds_secret(place) for place in places)
