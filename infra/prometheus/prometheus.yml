# Scrapes one fleet whose services run with `--http 0.0.0.0:9400` (coordinators) and `--http 0.0.0.0:9401` (workers).
# Put your own hosts in place of these targets. Keep the jobs' names: the alert rules use them.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: fleet-coordinator
    static_configs:
      - targets: ["127.0.0.1:9400"] # Every coordinator, standbys too.
  - job_name: fleet-worker
    static_configs:
      - targets: ["127.0.0.1:9401"]
