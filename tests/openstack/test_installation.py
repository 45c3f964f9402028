# SPDX-License-Identifier: Apache-2.0
"""MemLego's wheel beside nova, as an operator installs and removes it. No cloud is needed."""

import shutil
from importlib.metadata import version
from pathlib import Path

import nova
import pytest

from tests import distribution

NOVA = version("nova")
CONSTRAINTS = Path(__file__).with_name("cloud") / f"constraints-{NOVA}.txt"
PRELUDE = """
import nova.conf, nova.objects
nova.objects.register_all()
nova.conf.CONF([], default_config_files=[])
"""
SCHEDULE = f"""
import importlib.util, sys
from nova import exception
from nova.api.validation.extra_specs import validators
from nova.scheduler import filters, weights

assert not importlib.util.find_spec("libvirt") and not importlib.util.find_spec("matplotlib")
MODULE = "memlego_plugin.nova.scheduler"
[Filter] = filters.HostFilterHandler().get_matching_classes([MODULE + ".MemLegoFilter"])
[Weigher] = weights.HostWeightHandler().get_matching_classes([MODULE + ".MemLegoWeigher"])
# After MemLego, which must be the installed one.
sys.path.append({str(distribution.ROOT)!r})
from tests.openstack.hosts import flavor, host, request

hosts = [host("small", [], 300, pressure=0.5), host("large", [], 3000)]
wanted = request(flavor(400, min_mb=200))
print(*(Filter().host_passes(each, wanted) for each in hosts))
print(weights.HostWeightHandler().get_weighed_objects([Weigher()], hosts, wanted)[0].obj.host)
validators.load_validators()
validators.validate("memlego:min_mb", "256")
try:
    validators.validate("memlego:min_mb", "plenty")
except exception.ValidationError:
    print("refused")
"""
LOAD_DRIVER = """
from nova.virt import driver
print(type(driver.load_compute_driver(None, {!r})).__module__, driver.__file__)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return distribution.build(distribution.repository(tmp_path_factory.mktemp("repository")))[1]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The tests share it for its byte code, and each says exactly what it holds."""
    return distribution.Environment(tmp_path_factory.mktemp("nova"))


def install_exactly(environment, *packages):
    environment.pip("install", "--exact", f"--constraint={CONSTRAINTS}", f"nova=={NOVA}", *packages)


def python(environment, script):
    return environment.run("python", "-c", PRELUDE + script).stdout.split()


def checkout_of_nova(directory):
    """setuptools serves an editable project of this layout, which is nova's, through a finder."""
    shutil.copytree(Path(nova.__file__).parent, directory / "nova")
    (directory / "pyproject.toml").write_text(
        f'[project]\nname = "nova"\nversion = "{NOVA}"\n[tool.setuptools]\npackages = ["nova"]\n'
    )
    return directory


def test_a_controller_filters_weighs_and_validates_with_no_extra(environment, wheel):
    install_exactly(environment, wheel)
    assert python(environment, SCHEDULE) == ["False", "True", "large", "refused"]
    # That gets as far as the settings, with the oslo.messaging that nova has brought.
    words = "--config-file=/dev/null", "status", "--all-hosts"
    assert "transport_url" in environment.run("memlego", *words, check=False).stderr


def test_installing_it_upgrades_none_of_novas_packages(environment, wheel):
    install_exactly(environment)
    before = set(environment.pip("freeze").splitlines())
    environment.pip("install", f"{wheel}[agent,plots]")
    assert before < set(environment.pip("freeze").splitlines())


@pytest.mark.parametrize("source", ["wheel", pytest.param("checkout", marks=pytest.mark.long)])
def test_nova_loads_the_driver_and_works_when_memlego_has_gone(
    environment, wheel, tmp_path, source
):
    install_exactly(environment, f"{wheel}[agent]")
    if source == "checkout":
        environment.pip("install", "--no-deps", "--editable", checkout_of_nova(tmp_path))
    home = tmp_path if source == "checkout" else environment.directory

    module, file = python(environment, LOAD_DRIVER.format("memlego.MemLegoDriver"))
    assert (module, Path(file).is_relative_to(home)) == ("memlego_plugin.nova.driver", True)
    environment.pip("uninstall", "memlego")
    module, file = python(environment, LOAD_DRIVER.format("libvirt.LibvirtDriver"))
    assert (module, Path(file).is_relative_to(home)) == ("nova.virt.libvirt.driver", True)
    assert not list(environment.directory.glob("lib/*/site-packages/*memlego*"))
