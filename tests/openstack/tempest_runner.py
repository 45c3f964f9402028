# SPDX-License-Identifier: Apache-2.0
"""Running tempest on the test cloud."""

import json
import subprocess

from memlego_plugin import tools
from tests.openstack.cloud import settings
from tests.openstack.cloud.machine import SERVICES

# For the environment that has tempest, which need not be this one.
_SUMMARY = """
import json, sys, subunit, testtools
tests = {}
def note(test):
    details = test["details"]
    told = details.get("traceback") or details.get("reason")
    tests[test["id"].partition("[")[0]] = test["status"], told.as_text() if told else ""
with open(sys.argv[1], "rb") as stream:
    result = testtools.StreamToDict(note)
    result.startTestRun()
    subunit.ByteStreamToStreamResult(stream, non_subunit_name="stdout").run(result)
    result.stopTestRun()
print(json.dumps(tests))
"""


def run(rig, directory, flavors, pattern, concurrency=2, has_volumes=False):
    """For each test, its status as subunit has it, and its traceback or why it was skipped."""
    (directory / "etc").mkdir(parents=True)
    config = directory / "etc/tempest.conf"
    config.write_text(settings.ini(_settings(rig, directory, flavors, has_volumes)))
    tempest = SERVICES / "bin/tempest"
    options = "--config-file", config, "--regex", pattern, f"--concurrency={concurrency}"
    tools.run(SERVICES / "bin/stestr", "init", cwd=directory)
    with (directory / "output").open("w") as output:
        command = [tempest, "run", *options]
        subprocess.run(command, cwd=directory, stdout=output, stderr=output, check=False)
    stream = directory / ".stestr/0"
    assert stream.exists(), (directory / "output").read_text()
    v2 = directory / "results.subunit"
    with v2.open("wb") as output:
        command = [SERVICES / "bin/stestr", "last", "--subunit"]
        subprocess.run(command, cwd=directory, stdout=output, check=False)
    return json.loads(tools.run(SERVICES / "bin/python", "-c", _SUMMARY, v2))


def _settings(rig, directory, flavors, has_volumes):
    public = {"endpoint_type": "public"}
    images = [rig.image(public=True, **more).id for more in ({}, {"os_distro": "debian"})]
    return {
        "DEFAULT": {"log_dir": directory, "log_file": "tempest.log"},
        "oslo_concurrency": {"lock_path": directory},
        "auth": {
            "admin_username": "admin",
            "admin_password": settings.PASSWORD,
            "admin_project_name": "admin",
            "admin_domain_name": "Default",
            # neutron has no routers here.
            "create_isolated_networks": False,
        },
        "identity": {"uri_v3": settings.ADMIN["auth_url"], "v3_endpoint_type": "public"},
        "compute": {
            "image_ref": images[0],
            "image_ref_alt": images[1],
            "flavor_ref": flavors[0].id,
            "flavor_ref_alt": flavors[1].id,
            "fixed_network_name": rig.shared_network().name,
            "min_compute_nodes": 2,
            "max_microversion": "latest",
            "build_timeout": 180,
        },
        "compute-feature-enabled": {
            "resize": True,
            "block_migration_for_live_migration": True,
            "live_migrate_back_and_forth": True,
            "stable_rescue": True,
            "swap_volume": False,
            "volume_multiattach": has_volumes,
            "vnc_console": False,
        },
        "network-feature-enabled": {"floating_ips": False, "ipv6": False},
        "placement": public,
        "volume": {"catalog_type": "block-storage", "max_microversion": "latest"},
        # cinder's NFS driver makes none by default.
        "volume-feature-enabled": {"snapshot": False, "backup": False},
        "validation": {"run_validation": False},
        "service_available": {"cinder": has_volumes, "neutron": True, "swift": False},
    }
