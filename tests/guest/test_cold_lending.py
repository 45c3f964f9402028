# SPDX-License-Identifier: Apache-2.0
"""A host with the cold brick lends its idle RAM, and takes it back before it pages a guest out."""

import shlex
import sys

import pytest

from memlego_plugin.conf.options import DEFAULT_LEND_PORT
from memlego_plugin.sandbox.load import Load
from tests import debian
from tests.guest.paging import SLOW_S, kills, knob_mb
from tests.guest.rig import running

pytestmark = [pytest.mark.long, pytest.mark.timeout(SLOW_S)]

BUDGET_MB = 640
LENT_MB = 128
DATA_MB = 300
# No other host listens, so the announcements need not leave the agent.
LENDING = f"""
[DEFAULT]
transport_url = fake://
[remote_cache]
lend_mb = {LENT_MB}
address = 127.0.0.1
"""
BORROW = f"""
import sys
from pymemcache.client.base import Client
client = Client(("127.0.0.1", {DEFAULT_LEND_PORT}), default_noreply=False)
client.set("login", sys.argv[1].replace(":", " "))
for key in range({LENT_MB}):
    client.set(str(key), bytes(1000 << 10))
"""
SERVERS = "pidof memcached || true"


@pytest.fixture
def rig():
    guest = "g:ram_mb=512,min_mb=64,daemon=off,kernel=6.12"
    with running("cold-lending", BUDGET_MB, 0, guest, host_swap_mb=512) as rig:
        rig.run(None, f"install {shlex.quote(str(debian.memcached()))} /usr/bin")
        with rig.configured(LENDING):
            rig.restart_agent()
            yield rig


def test_a_guest_that_grows_gets_what_was_lent_and_is_not_paged_out_for_it(rig):
    rig.until(lambda: "lends up to" in (rig.paths.logs / "agent.log").read_text(), 300)
    server = f"/proc/{rig.run(None, SERVERS).strip()}"
    login = f'"$(cat {server}/fd/$(grep -ao "self/fd/[0-9]*" {server}/cmdline | cut -d/ -f3))"'
    rig.run(None, f"{shlex.join([sys.executable, '-c', BORROW])} {login}", SLOW_S)
    held_kb = rig.run(None, f"awk '/^RssAnon/ {{ print $2 }}' {server}/status")
    assert int(held_kb) >> 10 >= 0.9 * LENT_MB

    with Load(rig, "g") as load:
        load.do(f"resize {DATA_MB}")
        rig.until(lambda: not rig.run(None, SERVERS))
        assert rig.status()["host"]["lent_mb"] == 0
        assert (knob_mb(rig, "swap.current", "g"), kills(rig)) == (0, 0)
        assert load.do("verify").count == DATA_MB * 256
