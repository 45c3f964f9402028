# SPDX-License-Identifier: Apache-2.0
"""The sdist, the wheel, and a controller's install. tests/openstack has those beside nova."""

import re
import tarfile
import zipfile

import pytest

from memlego_plugin import tools
from tests import distribution

# Where each tree of the checkout is in the wheel.
TREES = {
    "agent/": "memlego_plugin/bundle/agent/",
    "etc/": "memlego_plugin/files/etc/",
    "host-module/": "memlego_plugin/files/host-module/",
    "memlego_plugin/": "memlego_plugin/",
}
SHIM = "memlego_plugin/nova/shim/"
EXTRAS = "libvirt-python", "lxml", "matplotlib", "numpy", "oslo-messaging", "prometheus-client"
NO_AGENT = 4, "memlego-agent"
# What each command does on a controller: its exit status, and a part of what it prints.
COMMANDS = {
    "memlego --version": (0, "memlego 0."),
    "memlego files": (0, "site-packages/memlego_plugin/files"),
    "memlego vendordata add vendor_data.json": (0, "is updated"),
    "memlego bundle build --dir=bundle": (0, "bundle.tar.gz"),
    "memlego doctor --nova-conf=nova.conf": (0, "taken for a controller"),
    "memlego flavor set m1 --min-mb=256": (2, "give --os-cloud"),
    "memlego why db": (2, "give --os-cloud"),
    "memlego status": NO_AGENT,
    "memlego top": NO_AGENT,
    "memlego pause": NO_AGENT,
    "memlego resume": NO_AGENT,
    "memlego drain": NO_AGENT,
    "memlego domain set db --min-mb=256": NO_AGENT,
    "memlego group list": NO_AGENT,
    "memlego explain db": (1, "journal"),
    "memlego report": (1, "journal"),
    "memlego report --html=report.html": (1, "'plots' extra"),
    "memlego status --all-hosts": (1, "'agent' extra"),
    "memlego capacity": (1, "'agent' extra"),
    "memlego rebalance": (1, "'agent' extra"),
    "memlego adopt --all --undo": (1, "'agent' extra"),
    "memlego sandbox up --dir=box --budget-mb=512": (1, "'sandbox' extra"),
    "memlego demo": (1, "'sandbox' extra"),
    "memlego-agent": (1, "'agent' extra"),
    "memlego-hook db prepare begin -": (1, "'agent' extra"),
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return distribution.repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def built(repository):
    return distribution.build(repository)


@pytest.fixture(scope="module")
def controller(built, tmp_path_factory):
    environment = distribution.Environment(tmp_path_factory.mktemp("controller"))
    # Whatever needs a compiler comes as an sdist, and is refused.
    environment.pip("install", "--only-binary=:all:", built[1])
    (environment.directory / "nova.conf").touch()
    (environment.directory / "memlego.conf").write_text(
        f"[api]\nsocket = {environment.directory}/s\n[host]\nstate_dir = {environment.directory}\n"
    )
    return environment


def test_the_wheel_and_the_sdist_have_every_source_and_nothing_of_novas(repository, built):
    wanted = {"_memlego_nova.py", "_memlego_nova.pth"}
    for name in tools.run("git", "ls-files", cwd=repository).splitlines():
        tree = next((tree for tree in TREES if name.startswith(tree)), None)
        if tree and not name.startswith(SHIM) and not (repository / name).is_symlink():
            wanted.add(name.replace(tree, TREES[tree], 1))
    with tarfile.open(built[0]) as sdist, zipfile.ZipFile(built[1]) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
        assert not [name for name in wheel.namelist() if name.startswith("nova/")]
        assert any(name.endswith("/docs/operator/install-libvirt.md") for name in sdist.getnames())


def test_a_controller_gets_nothing_that_only_the_agent_or_the_plots_need(controller):
    assert controller.installed() & {"memlego", *EXTRAS} == {"memlego"}


def test_no_command_is_left_out_below(controller):
    listed = re.findall(r"(?m)^    (\w+)", controller.run("memlego", "--help").stdout)
    assert set(listed) == {line.split()[1] for line in COMMANDS if re.match(r"memlego \w", line)}


@pytest.mark.parametrize("line", COMMANDS)
def test_on_a_controller_a_command_works_or_names_what_it_lacks(controller, line):
    program, *words = line.split()
    options = ["--config-file=memlego.conf"] * (program != "memlego-hook")
    result = controller.run(program, *options, *words, check=False)
    status, text = COMMANDS[line]
    assert "Traceback" not in result.stderr
    assert text in result.stdout + result.stderr
    assert result.returncode == status
