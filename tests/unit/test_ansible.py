# SPDX-License-Identifier: Apache-2.0
"""The role, run on this machine behind an overlay, as for a host that Kolla has set up."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import distribution

NOVA_CONF = """[DEFAULT]
host = compute7
transport_url = rabbit://nova:secret@127.0.0.1:1/
[oslo_messaging_rabbit]
use_queue_manager = true
"""
SCRIPT = """
mount -t tmpfs layers layers
for top in etc opt usr/local var/lib; do
    mkdir -p layers/$top/upper layers/$top/work
    layer=layers/$top
    mount -t overlay overlay -o lowerdir=/$top,upperdir=$layer/upper,workdir=$layer/work /$top
done
rm -rf /var/lib/libvirt
mkdir -p /etc/kolla/nova-compute /var/lib/docker/volumes/libvirtd/_data
cp nova.conf /etc/kolla/nova-compute
for run in first second; do
    "$@" >$run 2>&1 || { cat $run; exit 1; }
done
test -s /var/lib/memlego/bundle/bundle.tar.gz -a -d /var/lib/libvirt/
test -s /etc/systemd/system/memlego-agent.service -a -x /usr/local/bin/memlego-agent
stat -c '%a %g' /etc/memlego/memlego.conf
cat /etc/memlego/memlego.conf
"""


@pytest.mark.long
def test_it_installs_an_agent_with_novas_broker_and_changes_nothing_the_second_time(tmp_path):
    _, wheel = distribution.build(distribution.repository(tmp_path / "repository"))
    (tmp_path / "nova.conf").write_text(NOVA_CONF)
    (tmp_path / "hosts").write_text(
        "[compute]\nlocalhost ansible_connection=local ansible_become=false\n"
    )
    (tmp_path / "layers").mkdir()
    variables = {"memlego_wheel": str(wheel), "memlego_kolla": True}
    variables["ansible_python_interpreter"] = "/usr/bin/python3"
    variables["memlego_settings"] = {"host": {"budget_mb": 900}, "pool": {"size_mb": 64}}
    playbook = [Path(sys.executable).with_name("ansible-playbook"), "--inventory=hosts"]
    playbook += [f"--extra-vars={json.dumps(variables)}", "--skip-tags=packages,service"]
    playbook += [distribution.ROOT / "etc/ansible/memlego.yml"]
    result = subprocess.run(
        ["unshare", "--mount", "sh", "-ec", SCRIPT, "sh", *playbook],
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    wanted = {"640 42436", "name = compute7", "budget_mb = 900", "use_queue_manager = true"}
    assert wanted | {NOVA_CONF.splitlines()[2]} <= set(result.stdout.splitlines())
    assert "changed=0" in (tmp_path / "second").read_text()
    assert "secret" not in (tmp_path / "first").read_text()
