# SPDX-License-Identifier: Apache-2.0
groups:
  - name: memlego
    rules:
      - alert: MemLegoAgentDown
        expr: up{job="memlego"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The MemLego agent of {{ $labels.instance }} does not answer"
          description: "Guests keep their sizes, and get no more. See 'systemctl status memlego-agent'."

      - alert: MemLegoLibvirtDown
        expr: memlego_libvirt_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The agent of {{ $labels.instance }} cannot reach libvirt"
          description: "No balloon moves. Run 'memlego doctor'."

      - alert: MemLegoOverBudget
        expr: memlego_used_bytes > 1.02 * memlego_budget_bytes
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The guests of {{ $labels.instance }} hold more than its budget"
          description: "The host may be swapping. Find those that keep memory with 'memlego status'."

      - alert: MemLegoOutOfDonors
        expr: sum by (instance) (avg_over_time(memlego_guest_starved[5m])) > 0.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Guests of {{ $labels.instance }} want more memory than the others can give"
          description: "Floors hold. Move a guest away, or lower the allocation ratio."

      - alert: MemLegoGuestStalls
        expr: rate(memlego_guest_stalled_seconds_total[5m]) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.domain }} on {{ $labels.instance }} waits for memory"
          description: "Run 'memlego explain {{ $labels.instance_id }}' there."

      - alert: MemLegoGuestConfined
        expr: memlego_guest_confined == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.domain }} on {{ $labels.instance }} does not give memory back"
          description: "It is held to its share. Tell its owner, project {{ $labels.project_id }}."

      - alert: MemLegoBalloonDown
        expr: memlego_guest_brick_up{brick="balloon"} == 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.domain }} on {{ $labels.instance }} has no working balloon"
          description: "It counts in full. 'memlego status' says why."

      - alert: MemLegoPoolFull
        expr: (memlego_pool_granted_bytes - memlego_pool_cache_bytes) / (memlego_pool_size_bytes > 0) > 0.95
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The pool of {{ $labels.instance }} is full"
          description: "Guests swap to their disks. Raise [pool] size_mb, and reload the agent."

      - alert: MemLegoPaused
        expr: memlego_paused == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "Resizing on {{ $labels.instance }} is still paused"
          description: "Run 'memlego resume' there."

      - alert: MemLegoReloadFailed
        expr: memlego_config_last_reload_successful == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The agent of {{ $labels.instance }} has refused its configuration"
          description: "It could not start with that file. 'memlego status' says why."

      - alert: MemLegoJournalDown
        expr: memlego_journal_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The agent of {{ $labels.instance }} cannot write its journal"
          description: "If that disk is full, no chunk is granted either. Run 'memlego doctor'."
