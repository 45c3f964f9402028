# SPDX-License-Identifier: Apache-2.0
"""Keep a test cloud up until interrupted, so that tests can be run on it again and again."""

import signal

from tests.openstack.cloud import cloud

signal.signal(signal.SIGTERM, signal.default_int_handler)
with cloud.running() as running:
    print(f"export MEMLEGO_TEST_CLOUD={running.dir}", flush=True)
    signal.pause()
