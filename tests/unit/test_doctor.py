# SPDX-License-Identifier: Apache-2.0
"""The checks of nova.conf and of the host's kernel. Others run on real hosts."""

import pytest

from memlego_plugin import conf
from memlego_plugin.bundle import vendordata
from memlego_plugin.doctor import host, nova_conf, nova_files
from memlego_plugin.doctor.findings import Level
from memlego_plugin.errors import InvalidError
from memlego_plugin.host import procfs

SOUND = """[DEFAULT]
host = h
compute_driver = memlego.MemLegoDriver
ram_allocation_ratio = 1.5
[filter_scheduler]
available_filters = nova.scheduler.filters.all_filters
available_filters = memlego_plugin.nova.scheduler.MemLegoFilter
enabled_filters = ComputeFilter, MemLegoFilter
weight_classes = nova.scheduler.weights.all_weighers,memlego_plugin.nova.scheduler.MemLegoWeigher
"""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setattr(procfs, "ram_mb", lambda: 16384)
    monkeypatch.setattr(procfs, "swap_mb", lambda: 16384)
    (tmp_path / "conf").write_text(f"[host]\nname = h\nstate_dir = {tmp_path}\n")
    return conf.load([tmp_path / "conf"])


@pytest.fixture
def troubles(tmp_path, settings):
    def examine(text):
        vendordata.update(tmp_path / "vd")
        (tmp_path / "nova").write_text(f"[api]\nvendordata_jsonfile_path = {tmp_path}/vd\n{text}")
        found = nova_conf.check(nova_files.read([tmp_path / "nova"]), settings)
        return [each for each in found if each.level is not Level.OK]

    return examine


def test_a_sound_file_has_no_finding(troubles):
    assert troubles(SOUND) == troubles(SOUND.replace("\n", "\r\n")) == []


@pytest.mark.parametrize(
    ("old", "new", "level", "fix"),
    [
        ("memlego.MemLegoDriver", "libvirt.LibvirtDriver", "fault", "compute_driver = memlego."),
        ("host = h", "host = other", "fault", "[host] name = other"),
        ("ratio = 1.5", "ratio = 1.0", "warning", "set [DEFAULT] ram_allocation_ratio"),
        ("ratio = 1.5", "ratio = 1,5", "fault", "set [DEFAULT] ram_allocation_ratio"),
        ("ratio = 1.5", "ratio = 4", "warning", "add 32768 MiB of swap"),
        (", MemLegoFilter", "", "fault", "add MemLegoFilter to"),
        ("available_filters = nova", "#", "fault", "all_filters"),
        ("available_filters = memlego", "#", "fault", "scheduler.MemLegoFilter"),
        ("weight_classes", "#", "warning", "MemLegoWeigher"),
        ("[filter_scheduler]", "[other]", "warning", "--nova-conf"),
        ("[DEFAULT]", "[libvirt]\nmem_stats_period_seconds=0\n[DEFAULT]", "fault", "seconds = 10"),
        ("[DEFAULT]", "[memlego]\nsocket=/x\n[DEFAULT]", "fault", "socket = /run/memlego"),
        ("[DEFAULT]", "vendordata_providers=DynamicJSON\n[DEFAULT]", "warning", "add StaticJSON"),
        ("[DEFAULT]", "vendordata_jsonfile_path=/x\n[DEFAULT]", "warning", "vendordata add /x"),
    ],
)
def test_each_mistake_gets_its_fix(troubles, old, new, level, fix):
    (finding,) = troubles(SOUND.replace(old, new))
    assert (finding.level, fix in finding.fix) == (level, True), finding


def test_values_are_expanded_and_unquoted_as_nova_does_it(tmp_path, troubles):
    text = SOUND.replace("host = h", f'host = "h"\nstate_path = {tmp_path}')
    assert troubles(f"vendordata_jsonfile_path = $state_path/vd\n{text}") == []


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("[DEFAULT]", "[default]", r"ignores all that is under \[default\]"),
        ("= h", "= $x", r"expand nova's \[DEFAULT\] host"),
    ],
)
def test_what_nova_would_ignore_or_refuse_is_an_error(troubles, old, new, complaint):
    with pytest.raises(InvalidError, match=complaint):
        troubles(SOUND.replace(old, new))


def test_the_files_of_both_services_and_their_directories_are_found(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    files = {
        "nova.conf": "[DEFAULT]\nhost = first\ncompute_driver = other",
        "nova-compute.conf": "[DEFAULT]\ncompute_driver = ours",
        "nova.conf.d/10.conf": "[DEFAULT]\nhost = last",
        "nova-scheduler.conf.d/10.conf": "[filter_scheduler]\nenabled_filters = A, B",
    }
    for name, text in files.items():
        (path := tmp_path / ".nova" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    nova = nova_files.read([])
    assert (nova.host, nova.compute_driver) == ("last", "ours")
    assert nova.filter_scheduler.enabled_filters == ["A", "B"]
    assert nova_files.read([tmp_path / ".nova/nova-scheduler.conf.d"]).compute_driver is None


def test_a_file_that_nova_could_not_read_is_named(tmp_path):
    with pytest.raises(InvalidError, match=r"missing: No such file.*--nova-conf"):
        nova_files.read([tmp_path / "missing"])


def test_too_little_swap_and_huge_pages_in_the_budget_are_faults(settings, monkeypatch):
    monkeypatch.setattr(procfs, "hugetlb_mb", lambda: 4096)
    told = {"budget_mb": 14336, "pool_mb": 0, "overhead_mb": 64, "backstop_mb": 16384}
    told["promises"] = {str(n): [8192, 1024] for n in range(3)}
    found = host.check(settings, None, told, under_nova=False)
    assert {each.check: each.fix for each in found if each.level is Level.FAULT} == {
        "swap": "add 5120 MiB with mkswap and swapon",
        "huge-pages": "set [host] budget_mb below 12288",
    }
