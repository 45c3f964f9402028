# SPDX-License-Identifier: Apache-2.0
# What to add to a Prometheus. The rules expect this job's name.
rule_files:
  - memlego.rules.yml

scrape_configs:
  - job_name: memlego
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:9753"]
