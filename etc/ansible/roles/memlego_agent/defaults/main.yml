# SPDX-License-Identifier: Apache-2.0
# The wheel that 'make dist' builds, on the machine that runs Ansible. It must be given.
memlego_wheel: ""
memlego_venv: /opt/memlego
# The host's nova.conf. The agent gets its name and its broker's settings from there.
memlego_nova_conf: "{{ '/etc/kolla/nova-compute/nova.conf' if memlego_kolla else '/etc/nova/nova.conf' }}"
memlego_kolla: false
# Where Kolla's volume for /var/lib/libvirt is on the host.
memlego_libvirt_volume: /var/lib/docker/volumes/libvirtd/_data
# The group of nova-compute, and its number if that runs in a container.
memlego_group: nova
memlego_gid: "{{ 42436 if memlego_kolla else none }}"
# Kernels to prebuild the guest's module for, as 'uname -r' prints them.
memlego_guest_kernels: []
# More of memlego.conf, such as {pool: {size_mb: 8192}}.
memlego_settings: {}
memlego_packages:
  Debian: [gcc, libc6-dev, libelf-dev, libvirt-dev, make, pkg-config, python3-dev, python3-venv]
  RedHat: [elfutils-libelf-devel, gcc, glibc-static, libvirt-devel, make, pkgconf-pkg-config, python3-devel]
