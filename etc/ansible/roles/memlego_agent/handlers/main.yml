# SPDX-License-Identifier: Apache-2.0
# Guests keep running, with their sizes and their pool memory.
- name: Restart the agent
  ansible.builtin.systemd:
    name: memlego-agent
    state: restarted
    daemon_reload: true
  when: "'service' not in ansible_skip_tags"
