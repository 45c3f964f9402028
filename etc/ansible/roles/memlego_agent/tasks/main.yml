# SPDX-License-Identifier: Apache-2.0
- name: Check the variables
  ansible.builtin.assert:
    that: memlego_wheel is file
    fail_msg: "memlego_wheel={{ memlego_wheel }} is no file: give the wheel that 'make dist' builds"
    quiet: true

- name: Install what building needs
  ansible.builtin.package:
    name: "{{ memlego_packages[ansible_facts.os_family] }}"
  tags: packages

- name: Make the environment
  ansible.builtin.command:
    argv: [python3, -m, venv, "{{ memlego_venv }}"]
    creates: "{{ memlego_venv }}/bin/pip"

- name: Copy the wheel
  ansible.builtin.copy:
    src: "{{ memlego_wheel }}"
    dest: "{{ memlego_venv }}/"
    mode: "0644"
  register: memlego_copy

# So that a run which has failed halfway is finished by the next.
- name: Name the mark of this wheel and these kernels
  ansible.builtin.set_fact:
    memlego_mark: "{{ memlego_venv }}/installed-{{ [memlego_copy.checksum, memlego_guest_kernels] | string | hash }}"

- name: Install MemLego, and build the guest software
  ansible.builtin.shell:
    cmd: |
      set -e
      cd {{ memlego_venv | quote }}
      rm -f installed-*
      bin/pip install {{ wheel | quote }}'[agent]'
      # A wheel that has changed may have kept its version.
      bin/pip install --force-reinstall --no-deps {{ wheel | quote }}
      bin/memlego bundle build --dir=/var/lib/memlego/bundle {% for each in memlego_guest_kernels %} --kernel={{ each | quote }}{% endfor %}

      touch {{ memlego_mark | quote }}
    creates: "{{ memlego_mark }}"
  vars:
    wheel: "./{{ memlego_wheel | basename }}"
  notify: Restart the agent

- name: Link its programs
  ansible.builtin.file:
    state: link
    src: "{{ memlego_venv }}/bin/{{ item }}"
    path: /usr/local/bin/{{ item }}
  loop: [memlego, memlego-agent, memlego-hook]

- name: Have nova's group
  ansible.builtin.group:
    name: "{{ memlego_group }}"
    gid: "{{ memlego_gid or omit }}"

- name: Show the agent Kolla's libvirt at its usual place
  ansible.builtin.file:
    state: link
    src: "{{ memlego_libvirt_volume }}"
    path: /var/lib/libvirt
  when: memlego_kolla | bool

- name: Read nova.conf
  ansible.builtin.command:
    argv:
      - "{{ memlego_venv }}/bin/python"
      - -c
      - |
        import json, sys
        from oslo_config import cfg
        cfg.ConfigParser(sys.argv[1], sections := {}).parse()
        print(json.dumps({name: {k: v[-1] for k, v in keys.items()} for name, keys in sections.items()}))
      - "{{ memlego_nova_conf }}"
  register: memlego_read
  changed_when: false
  check_mode: false
  no_log: true

- name: Make the directory of the configuration
  ansible.builtin.file:
    path: /etc/memlego
    state: directory
    mode: "0755"

- name: Write memlego.conf
  ansible.builtin.template:
    src: memlego.conf.j2
    dest: /etc/memlego/memlego.conf
    group: "{{ memlego_group }}"
    mode: "0640"
    # This runs the agent's own check of the file, whose messages show no password.
    validate: >-
      {{ memlego_venv }}/bin/python -c
      "import pathlib, sys; from memlego_plugin import conf; conf.load([pathlib.Path(sys.argv[1])])" %s
  diff: false
  vars:
    nova: "{{ memlego_read.stdout | from_json }}"
    own:
      DEFAULT: {transport_url: "{{ nova.DEFAULT.transport_url }}"}
      host: "{{ {'name': nova.DEFAULT.host} if 'host' in nova.DEFAULT else {} }}"
      api: {group: "{{ memlego_group }}"}
      oslo_messaging_rabbit: "{{ nova.oslo_messaging_rabbit | default({}) }}"
      # use_queue_manager needs it.
      oslo_concurrency: {lock_path: /run/lock/memlego}
    memlego_sections: "{{ own | combine(memlego_settings, recursive=true) }}"
  notify: Restart the agent

- name: Find the systemd unit
  ansible.builtin.command:
    argv: ["{{ memlego_venv }}/bin/memlego", files]
  register: memlego_files
  changed_when: false
  check_mode: false

- name: Install the systemd unit
  ansible.builtin.copy:
    remote_src: true
    src: "{{ memlego_files.stdout }}/etc/systemd/memlego-agent.service"
    dest: /etc/systemd/system/
    mode: "0644"
  notify: Restart the agent

- name: Start the agent
  ansible.builtin.systemd:
    name: memlego-agent
    enabled: true
    state: started
    daemon_reload: true
  tags: service
