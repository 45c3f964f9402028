# SPDX-License-Identifier: Apache-2.0
"""A cloud to try: make cloud. It lasts until the shell that this opens is left."""

import argparse
import os
import signal
import subprocess
import sys

import openstack

from tests.openstack import images, rig
from tests.openstack.cloud import cloud as clouds

_WELCOME = """
This shell is on compute1, in the cloud's own network, as its administrator. There is a second
host, compute2, a network 'private', and the images 'debian-12' and 'tiny'. Guests are emulated,
and only their consoles can be reached. Try step 3 of docs/operator/install-openstack.md.
Leave the shell to delete the cloud.
"""


def open_shell(cloud, files):
    cloud.join()
    cloud.make_roomy()
    cloud.set_up(True, True)
    with openstack.connect() as admin:
        rig.create_network(admin, "private", is_shared=True)
        for name, file in files.items():
            admin.image.create_image(
                name,
                filename=str(file),
                disk_format="qcow2",
                container_format="bare",
                visibility="public",
                validate_checksum=False,
            )
    compute = cloud.computes[0]
    passed_on = {
        k: os.environ[k] for k in ("OS_CLOUD", "OS_CLIENT_CONFIG_FILE", "TERM") if k in os.environ
    }
    print(_WELCOME, flush=True)
    shell = compute.command("bash", "--norc")
    environment = compute.environment | passed_on | {"PS1": r"\h# "}
    return subprocess.run(shell, env=environment, check=False).returncode


def main():
    parser = argparse.ArgumentParser(prog="make cloud")
    parser.add_argument(
        "--for-tests", action="store_true", help="keep a bare one up, with no shell"
    )
    parser.add_argument("--full", action="store_true", help="give that one Open vSwitch and cinder")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    files = {} if args.for_tests else {"debian-12": images.debian(), "tiny": images.tiny()}
    print("Starting the cloud, which takes about two minutes.", flush=True)
    with clouds.running(full=args.full or not args.for_tests) as cloud:
        if not args.for_tests:
            return open_shell(cloud, files)
        print(f"export MEMLEGO_TEST_CLOUD={cloud.dir}", flush=True)
        return signal.pause()


sys.exit(main())
