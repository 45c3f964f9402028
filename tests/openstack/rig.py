# SPDX-License-Identifier: Apache-2.0
"""A cloud as its administrator and one ordinary tenant see it."""

import base64
import itertools
import json
import os
import secrets
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import openstack

from memlego_plugin import conf
from memlego_plugin.api import rpc
from memlego_plugin.spec.flavor import FLOOR_CLASS
from tests.openstack import images
from tests.openstack.server import Server
from tests.openstack.waiting import until

# A tiny image has the daemon, and leaves it to the user data to start.
DAEMON = "memlego-guestd &\n"
TENANT_NETWORK = "10.79.0.0/24"
_LIBRARY = (images.HERE / "guest.sh").read_text()


class Rig(ExitStack):
    def __init__(self, image_files):
        super().__init__()
        self._files = image_files
        self._images = {}
        self.config = Path(os.environ.get("MEMLEGO_CONF", "/etc/memlego/memlego.conf"))
        conf.load([self.config])
        self._agents = rpc.Caller(rpc.configuration([self.config]))
        self.admin = self.enter_context(openstack.connect())
        identity, name, password = self.admin.identity, _name("tenant"), secrets.token_hex(8)
        project = identity.create_project(name=name)
        self.callback(identity.delete_project, project)
        user = identity.create_user(name=name, password=password)
        self.callback(identity.delete_user, user)
        identity.assign_project_role_to_user(project, user, identity.find_role("member"))
        self.admin.compute.put(
            f"/os-quota-sets/{project.id}", json={"quota_set": {"instances": 20}}
        )
        self.project = project
        self.tenant = self.enter_context(
            self.admin.connect_as(username=name, password=password, project_id=project.id)
        )
        # Only an administrator may choose a host.
        identity.assign_project_role_to_user(
            project, self.admin.current_user_id, identity.find_role("admin")
        )
        self._placer = self.enter_context(self.admin.connect_as(project_id=project.id))

    def command(self, *words):
        return [Path(sys.executable).with_name("memlego"), "--config-file", self.config, *words]

    def memlego(self, *words, check=True):
        result = subprocess.run(self.command(*words), capture_output=True, text=True, check=False)
        assert not (check and result.returncode), result.stderr
        return result

    def ask(self, *words):
        """What a command prints as JSON, even if it then fails."""
        result = self.memlego(*words, "--json", check=False)
        assert result.stdout, result.stderr
        return json.loads(result.stdout)

    def status(self, host):
        return self._agents.call(host, "status", 30)

    def hosts(self):
        return sorted(each.host for each in self.admin.compute.services(binary="nova-compute"))

    def flavor(self, ram_mb, swap_disk_mb=0, disk_gb=1, extra_specs=None, ephemeral_gb=0, **keys):
        compute = self.admin.compute
        flavor = compute.create_flavor(
            name=_name("flavor"),
            ram=ram_mb,
            vcpus=1,
            disk=disk_gb,
            swap=swap_disk_mb,
            ephemeral=ephemeral_gb,
        )
        self.callback(compute.delete_flavor, flavor)
        if keys:
            options = [f"--{key.replace('_', '-')}={value}" for key, value in keys.items()]
            self.memlego("flavor", "set", flavor.name, *options)
        if extra_specs:
            compute.create_flavor_extra_specs(flavor, extra_specs)
        return flavor

    def network(self):
        network = create_network(self.tenant, _name("network"))
        self.callback(self.tenant.network.delete_network, network)
        return network

    def shared_network(self):
        network = create_network(self.admin, _name("network"), is_shared=True)
        self.callback(self.admin.network.delete_network, network)
        return network

    def image(self, kind="tiny", public=False, **properties):
        """The tenant's own, or else a `public` one of the administrator's."""
        key, owner = json.dumps([kind, public, properties]), self.admin if public else self.tenant
        if key not in self._images:
            self._images[key] = owner.image.create_image(
                _name(kind),
                filename=str(self._files[kind].result()),
                disk_format="qcow2",
                container_format="bare",
                meta=properties,
                visibility="public" if public else "private",
                validate_checksum=False,
                allow_duplicates=True,
            )
            self.callback(owner.image.delete_image, self._images[key])
        return self._images[key]

    def create(self, flavor, script="", image=None, host=None, user_data=None, **fields):
        """Returns as soon as nova has the request, which `fields` add to."""
        user_data = user_data or f"{_LIBRARY}say up\n{script}"
        body = {
            "name": _name("server"),
            "flavorRef": flavor.id,
            "imageRef": (image or self.image()).id,
            "networks": "none",
            "config_drive": True,
            "user_data": base64.b64encode(user_data.encode()).decode(),
            **fields,
        } | ({"host": host} if host else {})
        hints = body.pop("hints", {})
        compute = (self._placer if host else self.tenant).compute
        request = {"server": body, "os:scheduler_hints": hints}
        answer = compute.post("/servers", json=request, microversion="2.74")
        assert answer.ok, answer.text
        return Server(self, answer.json()["server"]["id"])

    def boot(self, *args, **kwargs):
        server = self.create(*args, **kwargs)
        server.until("ACTIVE")
        return server

    def delete_servers(self):
        def all_gone():
            servers = list(self.tenant.compute.servers())
            # Again and again, as a broker that has just restarted may lose the request.
            for server in servers if next(looks) % 20 == 0 else ():
                self.tenant.compute.delete_server(server)
            return not servers

        looks = itertools.count()
        until(all_gone, "the servers to go", 240, pause_s=0.5)

    def reserved_mb(self, host):
        return self.placement(host, "inventories")[FLOOR_CLASS]["reserved"]

    def placement(self, host, what):
        placement = self.admin.placement
        node = next(
            h.name
            for h in self.admin.compute.hypervisors(details=True)
            if h.service_details["host"] == host
        )
        provider = next(placement.resource_providers(name=node))
        return placement.get(
            f"/resource_providers/{provider.id}/{what}", microversion="1.26"
        ).json()[what]


def create_network(owner, name, **fields):
    network = owner.network.create_network(name=name, **fields)
    owner.network.create_subnet(
        network_id=network.id, ip_version=4, cidr=TENANT_NETWORK, is_dhcp_enabled=False
    )
    return network


def _name(kind):
    return f"memlego-test-{kind}-{secrets.token_hex(3)}"
