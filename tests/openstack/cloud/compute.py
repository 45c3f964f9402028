# SPDX-License-Identifier: Apache-2.0
"""A compute node: libvirtd, sshd and nova-compute, with MemLego or without."""

import json
import shutil
import uuid
from contextlib import contextmanager

from memlego_plugin import tools
from memlego_plugin.sandbox import cache, layout
from tests import stack
from tests.openstack import images
from tests.openstack.cloud import containers, network, openvswitch, settings
from tests.openstack.cloud.machine import Machine

_QEMU = "/usr/bin/qemu-system-x86_64"
_STARTED = "Creating RPC server for service"
OPERATOR_VENDOR_DATA = "#!/bin/sh\ntouch /run/the-operator-was-here\n"


class Compute(Machine):
    namespaces = (*Machine.namespaces, "--net")
    permits_post_copy = True
    """So that the tests show that it is off for a guest with a window. QEMU cannot use it here."""

    def __init__(self, cloud_dir, number):
        super().__init__(cloud_dir, f"compute{number}", "n-cpu")
        self._number = number
        self.environment |= {
            "MEMLEGO_BUDGET_MB": "1100",
            "MEMLEGO_POOL_MB": "128",
            "MEMLEGO_REQUIRE_SWAP": "False",
            # That knob is the real machine's.
            "MEMLEGO_TUNE_KHUGEPAGED": "False",
            # The second has none, as its libvirt runs in a container.
            "MEMLEGO_LIBVIRT_HOOK": str(number == 1),
        }

    def bring_up(self):
        self.power_on()
        network.connect(self)
        if self.is_full:
            openvswitch.start(self)
        self.write("/run/plug-taps", network.RAISE_TAPS if self.is_full else network.PLUG_TAPS)
        self.start("taps", "sh /run/plug-taps")
        self.run(
            "mkdir", "-p", "/var/lib/nova/instances", "/var/lib/libvirt", settings.VOLUME_MOUNTS
        )
        # nova tells a mount point by its device.
        self.run("mount", "-t", "tmpfs", "volumes", settings.VOLUME_MOUNTS)
        if self._number == 2:
            containers.prepare(self)
        if self.is_in_second_cell:
            self.start_rabbitmq()
        self._start_libvirtd()
        self._start_sshd()

    @property
    def has_memlego(self):
        return self.path("/run/memlego-agent.process").exists()

    def set_up(self, memlego):
        """As an operator would, under whatever instances run."""
        if not self.is_on:
            self.bring_up()
        if self.is_full:
            openvswitch.start_agent(self)
        if self.path("/run/n-cpu.process").exists() and memlego == self.has_memlego:
            return
        self.stop("n-cpu")
        nova_conf = settings.nova_compute(self) | {
            "api": {"vendordata_jsonfile_path": "/etc/nova/vd"}
        }
        self.write("/etc/nova/nova.conf", settings.ini(nova_conf))
        self.write("/etc/nova/vd", json.dumps({"cloud-init": OPERATOR_VENDOR_DATA}))
        if self.is_in_second_cell:
            self.write("/etc/nova/cell2.conf", settings.ini(settings.SECOND_CELL))
            files = "--config-file /etc/nova/nova.conf --config-file /etc/nova/cell2.conf"
            self.start("n-cond", f"nova-conductor {files}")
        if memlego:
            self.environment["MEMLEGO_GUEST_KERNELS"] = str(images.kernel().headers.directory)
            self.devstack("phase", "stack", "post-config")
            self.wait_for_agent()
        elif self.has_memlego:
            self.devstack("phase", "unstack")
            self.devstack("phase", "clean")
            self.restart("libvirtd")
        self.wait_for("libvirtd", lambda: not self.virsh("version", check=False).returncode)
        starts = self.log("n-cpu").count(_STARTED)
        self.start("n-cpu", "nova-compute")
        self.wait_for("n-cpu", lambda: self.log("n-cpu").count(_STARTED) > starts)

    def wait_for_agent(self):
        def reaches_libvirt():
            answer = self.run("memlego", "status", "--json", check=False).stdout
            return answer and json.loads(answer)["host"]["libvirt"] == "up"

        self.wait_for("memlego-agent", reaches_libvirt)

    def virsh(self, *words, check=True):
        return self.run("virsh", "--connect=qemu:///system", *words, check=check)

    def check_stack(self):
        """Under the one instance that it has."""
        qemu = int(self.run("pgrep", "--full", f"^{_QEMU} -name").stdout)
        agent = int(self.path("/run/memlego-agent.process").read_text())
        stack.check_running(self.virsh, qemu, agent, self.path("/proc"))
        stack.check_huge_pages(qemu, self.path("/proc"))

    def leftovers(self):
        """Whatever MemLego holds for any guest."""
        places = (
            "/run/memlego/pool",
            "/run/memlego/doorbell",
            "/var/lib/memlego/ledger",
            "/dev/shm",
        )
        return [f"{p}/{file.name}" for p in places for file in self.path(p).glob("*-*-*-*-*")]

    def window_backed_mb(self, server):
        return self.path(f"/run/memlego/pool/{server.id}/window").stat().st_blocks >> 11

    @contextmanager
    def without_ivshmem(self):
        """Its QEMU has no device of that name, like those of the RHEL family."""
        changed = self.path("/run/qemu")
        shutil.copy(self.path(_QEMU), changed)
        changed.write_bytes(changed.read_bytes().replace(b"ivshmem-plain", b"nothing-plain"))
        self.run("mount", "--bind", "/run/qemu", _QEMU)
        try:
            self.restart("libvirtd")
            yield
        finally:
            self.run("umount", "--lazy", _QEMU)
            changed.unlink()
            self.restart("libvirtd")

    def _start_libvirtd(self):
        shutil.rmtree(self.dir / "etc/libvirt/qemu/networks", ignore_errors=True)
        first_port = 49152 + 100 * self._number
        self.write(
            "/etc/libvirt/qemu.conf",
            f'user = "{layout.QEMU_USER}"\ngroup = "{layout.QEMU_USER}"\n'
            'security_driver = "none"\nremember_owner = 0\nstdio_handler = "file"\n'
            "cgroup_controllers = []\nnamespaces = []\n"
            f'shared_filesystems = ["{settings.VOLUME_MOUNTS}"]\n'
            f"migration_port_min = {first_port}\nmigration_port_max = {first_port + 99}\n",
        )
        self.write(
            "/etc/libvirt/libvirtd.conf",
            'auth_unix_ro = "none"\nauth_unix_rw = "none"\nauth_tcp = "none"\n'
            f'listen_tls = 0\nlisten_tcp = 1\nlisten_addr = "{self.address}"\n'
            f'host_uuid = "{uuid.uuid5(uuid.NAMESPACE_DNS, self.name)}"\n',
        )
        library = "/var/cache/tcg_migration.so"
        stack.build_tcg_migration(self.path(library))
        # libvirt passes it on to QEMU.
        self.start("libvirtd", f"env LD_PRELOAD={library} libvirtd --listen")

    def _start_sshd(self):
        """nova copies disks with scp."""
        key = self.dir.with_name("ssh-key")
        if not key.exists():
            tools.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        self.write(
            "/etc/ssh/ssh_config",
            f"IdentityFile {key}\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n",
        )
        self.write(
            "/etc/ssh/sshd_config",
            f"ListenAddress {self.address}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\n"
            "StrictModes no\nPasswordAuthentication no\nSubsystem sftp internal-sftp\n",
        )
        passwd = self.path("/etc/passwd")
        users = passwd.read_text().replace("root:x:0:0:root:/root", "root:*:0:0::/var/lib/root")
        passwd.write_text(f"{users}sshd:*:65533:65534::/run/sshd:/usr/sbin/nologin\n")
        self.path("/run/sshd").mkdir()
        self.start("sshd", f"{cache.package('openssh-server')}/usr/sbin/sshd -D -e")
