# SPDX-License-Identifier: Apache-2.0
import re
import subprocess
import sys
from pathlib import Path

import pytest

from memlego_plugin import conf
from memlego_plugin.errors import InvalidError
from memlego_plugin.host import procfs
from memlego_plugin.policy.presets import PRESETS

ROOT = Path(__file__).parents[2]
BROKER = "[DEFAULT]\ntransport_url = rabbit://h/\n"
CLEAN = (
    "[DEFAULT]\ndebug = true\n[host]\nbudget_mb = 900\nrequire_swap = false\n[pool]\nsize_mb = 64\n"
)


@pytest.fixture
def load(tmp_path):
    def load(text):
        file = tmp_path / "memlego.conf"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return conf.load([file])

    return load


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("[host]", "[Host]").replace("false", "No"),
        CLEAN.replace(" = ", "=").replace("900", '"900"  '),
        CLEAN.replace(" = ", ": ").rstrip(),
    ],
)
def test_a_file_works_as_people_type_it(load, typed):
    settings = load(typed)
    assert settings == load(CLEAN)
    assert (settings.budget_mb, settings.pool_mb, settings.require_swap) == (900, 64, False)


def test_donors_have_longer_for_a_larger_guest(load):
    assert [*map(load(CLEAN).room_timeout_s, (255, 128 << 10))] == [120, 632]


def test_kollas_queue_settings_are_taken(load):
    queues = "[oslo_messaging_rabbit]\nuse_queue_manager = true\n"
    assert load(f"{CLEAN}{queues}[oslo_concurrency]\nlock_path = /run/lock\n") == load(CLEAN)


def test_the_default_budget_leaves_static_huge_pages_out(load, monkeypatch):
    monkeypatch.setattr(procfs, "meminfo_kb", lambda: {"MemTotal": 64 << 20, "Hugetlb": 40 << 20})
    assert load("").budget_mb == (64 - 40 - 2) << 10


def test_a_preset_sets_what_the_file_leaves_out(load):
    assert load("[policy]\npreset = Cautious\n").tuning == PRESETS["cautious"]
    tuning = load("[policy]\npreset = cautious\nhold_off_s = 5\ncushion_percent = 24\n").tuning
    assert (tuning.hold_off_s, tuning.cushion_free, tuning.dead_band_mb) == (5, 0.24, 32)
    with pytest.raises(InvalidError, match="cushion_percent=20 is not below warn_percent=20"):
        load("[policy]\npreset = dense\ncushion_percent = 20\n")
    with pytest.raises(InvalidError, match="preset='dens' is not known: did you mean 'dense'"):
        load("[policy]\npreset = dens\n")
    with pytest.raises(InvalidError, match="'localhost:9753' is not an IP address"):
        load("[metrics]\naddress = localhost:9753\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[host]\nbudget_mb = 4G",
            "[host] budget_mb='4G' has a unit: give MiB as a plain number, 4096",
        ),
        ("[host]\nbudget_mb = 900 # all", "ends in '# all', which would count"),
        ("[DEFAULT]\ntransport_url = rabbit://u:p@h/ ; old", "transport_url ends in '; old'"),
        ("[DEFAULT]\ntransport_url = h:5672", "does not start with a scheme"),
        ("[DEFAULT]\nhost = c1", "write name under [host]"),
        ("[host]\nbudget_mb = 0", "budget_mb=0 is out of range"),
        ("[host]\nbudget = 900", "unknown key 'budget' in [host]: did you mean 'budget_mb'?"),
        ("[host]\nBudget_MB = 900", "unknown key 'Budget_MB' in [host]: did you mean 'budget_mb'?"),
        ("[DEFAULT]\nbudget_mb = 900", "write budget_mb under [host]"),
        ("[host]\npool_mb = 64", "write size_mb under [pool]"),
        ("[hots]\nbudget_mb = 900", "unknown section 'hots': did you mean 'host'?"),
        ("[default]\ndebug = true", "did you mean 'DEFAULT'?"),
        ("[host]\nbudget_mb = 900\nbudget_mb = 800", "keep one"),
        ("[host]\nbudget_mb = 900\n  require_swap = no", "remove the indent"),
        ("budget_mb = 900", "line 1"),
        ("[host]\nrequire_swap = perhaps", "'perhaps' is not a switch"),
        ("[host]\nstate_dir = state", "not an absolute path"),
        ("[host]\nbudget_mb = 100\n[pool]\nsize_mb = 64", "a budget of 100 MiB has no room"),
        ("[host]\nbudget_mb = 60000000", "more than the host has"),
        ("[host]\nreserved_mb = 60000000", "leaves nothing"),
        ("[remote_cache]\nborrow_ratio = 2", "set [DEFAULT] transport_url"),
        (f"{BROKER}[remote_cache]\nlend_mb = 8", "lend_mb=8 is too little: use 64"),
        (f"{BROKER}[remote_cache]\nlend_mb = 64", "address='' is not an IP address"),
        (f"{BROKER}[remote_cache]\nlend_mb = 64\naddress = ::", "use this host's own address"),
        ("[api]\ngroup = no-such-group", "create it with groupadd"),
        ("\ufeff" + CLEAN, "byte-order mark"),
        (CLEAN.encode("utf-16"), "byte-order mark"),
        ("# caf\xe9\n".encode("latin-1"), "byte 5 is not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_value_and_the_fix(load, text, message):
    with pytest.raises(InvalidError, match=re.escape(message)):
        load(text)


def test_the_default_budget_is_the_ram_less_the_reserve(load):
    assert load("[host]\nreserved_mb = 100").budget_mb == procfs.ram_mb() - 100


def test_the_sample_is_current_and_shows_the_defaults(tmp_path, load):
    generator = Path(sys.executable).with_name("oslo-config-generator")
    arguments = ["--config-file=etc/config-generator.conf", f"--output-file={tmp_path}/sample"]
    subprocess.run([generator, *arguments], cwd=ROOT, check=True)
    sample = (ROOT / "etc/memlego.conf.sample").read_text()
    assert sample == (tmp_path / "sample").read_text(), "run 'make sample-config'"
    assert load(re.sub(r"(?m)^#(\w+ = [^<])", r"\1", sample)) == load("")
