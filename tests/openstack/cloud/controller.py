# SPDX-License-Identifier: Apache-2.0
"""MariaDB, RabbitMQ, keystone, placement, glance, neutron, cinder and nova's control plane."""

import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import openstack

from tests.openstack.cloud import settings
from tests.openstack.cloud.machine import SERVICES, VENV, Machine
from tests.openstack.cloud.settings import PORTS, ini, url
from tests.openstack.waiting import until

_DATABASES = (
    "keystone",
    "placement",
    "glance",
    "neutron",
    "cinder",
    "nova",
    "nova_api",
    "nova_cell0",
)
_CATALOG = {
    "placement": ("placement", ""),
    "glance": ("image", ""),
    "neutron": ("network", ""),
    "nova": ("compute", "/v2.1"),
}
_VOLUMES = {"cinder": ("block-storage", "/v3")}
_NOVA_API = """
try:
    from nova.wsgi.osapi_compute import application
except ImportError:
    from nova.api.openstack.compute.wsgi import init_application
    application = init_application()
"""
_TAP_DRIVER = "[neutron.ml2.mechanism_drivers]\ntap = tap_driver:TapDriver\n"
_MARIADB = "--no-defaults --user=root --datadir=/var/lib/mysql --innodb-flush-method=nosync"


def listens(address, port):
    with suppress(OSError), socket.create_connection((address, port), timeout=5):
        return True
    return False


def _answers(service):
    try:
        return bool(urllib.request.urlopen(url(service), timeout=300))
    except urllib.error.HTTPError as error:
        return error.code < 500
    except OSError:
        return False


class Controller(Machine):
    def __init__(self, cloud_dir):
        super().__init__(cloud_dir, "controller", "g-api,n-api,n-cond,n-sch")

    def bring_up(self):
        self.power_on()
        self.write("/etc/keystone/keystone.conf", ini(settings.KEYSTONE))
        self.write("/etc/placement/placement.conf", ini(settings.PLACEMENT))
        self.write("/etc/glance/glance-api.conf", ini(settings.GLANCE))
        self.write("/etc/neutron/neutron.conf", ini(settings.neutron(self)))
        self.write("/etc/neutron/plugins/ml2/ml2_conf.ini", "")
        # Beside the module that gunicorn loads, where neutron finds it as if installed.
        self.write("/run/tap_driver.py", Path(__file__).with_name("tap_driver.py").read_text())
        self.write("/run/tap_driver-1.dist-info/METADATA", "Name: tap_driver\nVersion: 1\n")
        self.write("/run/tap_driver-1.dist-info/entry_points.txt", _TAP_DRIVER)
        self.write("/etc/nova/nova.conf", ini(settings.nova_controller(self)))
        self.write("/etc/nova/api-paste.ini", (VENV / "etc/nova/api-paste.ini").read_text())
        self.devstack("phase", "stack", "post-config")
        self.start_rabbitmq()
        self._start_mariadb()
        steps = (self._keystone, self._neutron, self._nova, self._placement, self._glance)
        steps += (self._cinder,) * self.is_full
        with ThreadPoolExecutor(3) as pool:
            for step in [pool.submit(step) for step in steps]:
                step.result()
        # Until neutron has made some other query, it fails each one for ports.
        with openstack.connect(auth=settings.ADMIN, load_envvars=False) as admin:
            list(admin.network.networks())
        self.wait_for_broker()
        # These two give up if Placement is not there.
        self.start("n-cond", "nova-conductor")
        self.start("n-sch", "nova-scheduler")
        if self.is_full:
            self.start("c-sch", "cinder-scheduler")
            self.start("c-vol", f"env PYTHONPATH=/run {SERVICES}/bin/cinder-volume")

    def restart_nova_api(self):
        with self.without("nova"):
            until(lambda: not listens(self.address, PORTS["nova"]), "its worker to end")
        self.wait_for("nova", lambda: _answers("nova"))

    def wait_for_broker(self):
        self.wait_for("rabbit", lambda: listens(self.address, 5672))

    def sql(self, script):
        client = "mariadb --no-defaults --socket=/run/mysql.sock --raw --skip-column-names"
        return self.run(*client.split(), feed=script).stdout

    def _start_mariadb(self):
        self.run("mariadb-install-db", *_MARIADB.split(), "--skip-test-db")
        self.start(
            "mysql",
            f"mariadbd {_MARIADB} --socket=/run/mysql.sock --skip-grant-tables --skip-name-resolve "
            "--innodb-flush-log-at-trx-commit=0 --innodb-doublewrite=0 --max-connections=500 "
            "--innodb-file-per-table=0 --sync-frm=0 --debug-no-sync",
        )
        self.wait_for("mysql", lambda: listens(self.address, 3306))
        script = "".join(f"CREATE DATABASE {name} CHARACTER SET utf8;" for name in _DATABASES)
        self.sql(script)

    def serve(self, service, script=None, venv=SERVICES):
        # Through Python, as some of them would read gunicorn's command line as their own.
        script = script or f"from {service}.wsgi.api import application"
        self.write(f"/run/serve_{service}.py", f"import sys\ndel sys.argv[1:]\n{script}\n")
        # An older nova turns threads into eventlet's as it loads, and then they never run.
        parallel = "--threads 12" if venv == SERVICES else "--workers 2"
        self.start(
            service,
            f"{venv}/bin/gunicorn --bind 0.0.0.0:{PORTS[service]} {parallel} --keep-alive 0 "
            f"--timeout 600 --chdir /run serve_{service}:application",
        )
        self.wait_for(service, lambda: _answers(service))

    def _keystone(self):
        owner = ("--keystone-user=root", "--keystone-group=root")
        self.run("keystone-manage", "db_sync")
        self.run("keystone-manage", "fernet_setup", *owner)
        self.run(
            "keystone-manage",
            "bootstrap",
            f"--bootstrap-password={settings.PASSWORD}",
            f"--bootstrap-public-url={url('keystone')}/v3",
        )
        self.serve("keystone")
        identity = openstack.connect(auth=settings.ADMIN, load_envvars=False).identity
        for name, (kind, suffix) in (_CATALOG | (_VOLUMES if self.is_full else {})).items():
            service = identity.create_service(name=name, type=kind)
            identity.create_endpoint(
                service_id=service.id, interface="public", url=url(name) + suffix
            )
        project, user = identity.find_project("admin"), identity.find_user("admin")
        identity.assign_project_role_to_user(project, user, identity.find_role("service"))

    def _placement(self):
        self.run("placement-manage", "db", "sync")
        self.serve("placement")

    def _glance(self):
        self.run("glance-manage", "db", "sync")
        self.devstack("phase", "stack", "extra")
        self.serve("glance")

    def _neutron(self):
        self.run("neutron-db-manage", "upgrade", "heads")
        if self.is_full:
            self.start("q-rpc", "neutron-rpc-server")
        self.serve("neutron")

    def _nova(self):
        self.run("nova-manage", "api_db", "sync")
        self.run("nova-manage", "cell_v2", "map_cell0")
        self.run("nova-manage", "cell_v2", "create_cell", "--name=cell1")
        self.run("nova-manage", "db", "sync")
        if self.dir.with_name("cells").exists():
            self._add_second_cell()
        self.serve("nova", _NOVA_API, VENV)

    def _add_second_cell(self):
        self.sql("CREATE DATABASE nova_cell2 CHARACTER SET utf8")
        self.write("/etc/nova/policy.yaml", '"compute:servers:resize:cross_cell": "@"\n')
        self.write("/etc/nova/cell2.conf", ini(settings.SECOND_CELL))
        files = "--config-file=/etc/nova/nova.conf", "--config-file=/etc/nova/cell2.conf"
        self.run("nova-manage", *files, "db", "sync", "--local_cell")
        self.run("nova-manage", *files, "cell_v2", "create_cell", "--name=cell2")

    def _cinder(self):
        self.write("/etc/cinder/cinder.conf", ini(settings.cinder(self)))
        self.write(
            "/run/volume_driver.py", Path(__file__).with_name("volume_driver.py").read_text()
        )
        self.run("mkdir", "-p", "/var/lib/cinder", "/run/cinder")
        self.run("cinder-manage", "db", "sync")
        self.serve("cinder")
