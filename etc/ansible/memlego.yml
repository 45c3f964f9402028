# SPDX-License-Identifier: Apache-2.0
- name: Put MemLego's agent on the compute hosts
  hosts: compute
  become: true
  roles:
    - memlego_agent
