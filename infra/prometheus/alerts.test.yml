# promtool test rules alerts.test.yml
rule_files:
  - alerts.yml
evaluation_interval: 1m

tests:
  - name: a quick failover is no alert, and a fleet with only standbys is
    interval: 1m
    input_series:
      - {series: 'fleet_leader{job="fleet-coordinator", instance="a"}', values: 1x4 0x20}
      - {series: 'fleet_leader{job="fleet-coordinator", instance="b"}', values: 0x5 1x4 0x14}
      - {series: 'fleet_redis_up{job="fleet-coordinator", instance="a"}', values: 1x25}
    alert_rule_test:
      - {eval_time: 6m, alertname: FleetNoLeader, exp_alerts: []}
      - eval_time: 13m
        alertname: FleetNoLeader
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No coordinator leads, so no job starts, restarts or commits a checkpoint."
              runbook_url: docs/runbooks/coordinator-failover.md

  - name: with every coordinator gone there is no leader
    interval: 1m
    input_series:
      - {series: 'up{job="fleet-coordinator", instance="a"}', values: 0x10}
      - {series: 'up{job="fleet-coordinator", instance="b"}', values: 1x10}
      - {series: 'fleet_healthy{job="fleet-coordinator", instance="b"}', values: 1x10}
    alert_rule_test:
      - eval_time: 2m
        alertname: FleetNoLeader
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No coordinator leads, so no job starts, restarts or commits a checkpoint."
              runbook_url: docs/runbooks/coordinator-failover.md
      - {eval_time: 4m, alertname: FleetCoordinatorDown, exp_alerts: []}
      - eval_time: 6m
        alertname: FleetCoordinatorDown
        exp_alerts:
          - exp_labels: {severity: warning, job: fleet-coordinator, instance: a}
            exp_annotations:
              summary: "The coordinator at a is down or stuck."
              runbook_url: docs/runbooks/coordinator-failover.md

  - name: an outage of Redis is one alert, and a worker that stays cut off is another
    interval: 1m
    input_series:
      - {series: 'fleet_redis_up{job="fleet-coordinator", instance="a"}', values: 0x9 1x10}
      - {series: 'fleet_leader{job="fleet-coordinator", instance="a"}', values: 0x9 1x10}
      - {series: 'fleet_redis_up{job="fleet-worker", instance="n1"}', values: 0x20}
      - {series: 'fleet_redis_up{job="fleet-worker", instance="n2"}', values: 0x9 1x10}
    alert_rule_test:
      - eval_time: 8m
        alertname: FleetRedisDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No coordinator reaches Redis."
              runbook_url: docs/runbooks/redis-down.md
      - {eval_time: 8m, alertname: FleetNoLeader, exp_alerts: []}
      - {eval_time: 8m, alertname: FleetWorkerCutOff, exp_alerts: []}
      - {eval_time: 16m, alertname: FleetRedisDown, exp_alerts: []}
      - eval_time: 16m
        alertname: FleetWorkerCutOff
        exp_alerts:
          - exp_labels: {severity: warning, job: fleet-worker, instance: n1}
            exp_annotations:
              summary: "The worker at n1 cannot write to Redis."
              runbook_url: docs/runbooks/redis-down.md

  - name: Redis fills only against a limit
    interval: 1m
    input_series:
      - {series: 'fleet_redis_memory_bytes', values: 900x30}
      - {series: 'fleet_redis_max_memory_bytes', values: 0x9 2000x9 1000x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: FleetRedisFilling, exp_alerts: []}
      - {eval_time: 19m, alertname: FleetRedisFilling, exp_alerts: []}
      - eval_time: 26m
        alertname: FleetRedisFilling
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "Redis has used 90% of its maxmemory, and the fleet stops when it is full."
              runbook_url: docs/runbooks/redis-down.md

  - name: storage fails
    interval: 1m
    input_series:
      - {series: 'fleet_storage_up', values: 1 0 1x8 0x20}
      - {series: 'fleet_unarchived_bytes', values: 1000000x10 536870912x20}
      - {series: 'fleet_storage_errors_total{operation="upload"}', values: 0x5 1x5 1+1x20}
      - {series: 'fleet_storage_errors_total{operation="probe"}', values: 0+2x30}
    alert_rule_test:
      - {eval_time: 3m, alertname: FleetStorageDown, exp_alerts: []}
      - eval_time: 14m
        alertname: FleetStorageDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "Storage fails a write and a read from the leader."
              runbook_url: docs/runbooks/storage-down.md
      - {eval_time: 10m, alertname: FleetStorageErrors, exp_alerts: []}
      - eval_time: 20m
        alertname: FleetStorageErrors
        exp_alerts:
          - exp_labels: {severity: warning, operation: upload}
            exp_annotations:
              summary: "Storage keeps failing at the upload of checkpoints."
              runbook_url: docs/runbooks/storage-down.md
      - {eval_time: 15m, alertname: FleetArchiveBehind, exp_alerts: []}
      - eval_time: 25m
        alertname: FleetArchiveBehind
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "512MiB of logs and results are in Redis and not in storage."
              runbook_url: docs/runbooks/storage-down.md

  - name: nodes are lost, quarantined or short of disk, and a drain is no alert
    interval: 1m
    input_series:
      - {series: 'fleet_nodes{pool="gpu", state="lost"}', values: 0x9 2x10}
      - {series: 'fleet_nodes{pool="gpu", state="quarantined"}', values: 0x9 1x10}
      - {series: 'fleet_nodes{pool="gpu", state="drained"}', values: 3x20}
      - {series: 'fleet_worker_disk_free_bytes{job="fleet-worker", instance="n1"}', values: 50x9 5x10}
      - {series: 'fleet_worker_disk_size_bytes{job="fleet-worker", instance="n1"}', values: 100x20}
      - {series: 'fleet_worker_gpus_quarantined{job="fleet-worker", instance="n1"}', values: 0x9 1x10}
      - {series: 'fleet_worker_info{job="fleet-worker", instance="n1", node="one", pool="gpu"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: FleetNodesLost, exp_alerts: []}
      - {eval_time: 9m, alertname: FleetNodesQuarantined, exp_alerts: []}
      - {eval_time: 9m, alertname: FleetDiskLow, exp_alerts: []}
      - eval_time: 16m
        alertname: FleetNodesLost
        exp_alerts:
          - exp_labels: {severity: warning, pool: gpu}
            exp_annotations:
              summary: "The pool gpu has lost nodes: 2."
              runbook_url: docs/runbooks/bad-node.md
      - eval_time: 16m
        alertname: FleetNodesQuarantined
        exp_alerts:
          - exp_labels: {severity: warning, pool: gpu, state: quarantined}
            exp_annotations:
              summary: "The pool gpu has quarantined nodes: 1."
              runbook_url: docs/runbooks/bad-node.md
      - {eval_time: 9m, alertname: FleetGpusQuarantined, exp_alerts: []}
      - eval_time: 16m
        alertname: FleetGpusQuarantined
        exp_alerts:
          - exp_labels: {severity: warning, job: fleet-worker, instance: n1, node: one}
            exp_annotations:
              summary: "Node one has quarantined GPUs: 1."
              runbook_url: docs/runbooks/bad-node.md
      - eval_time: 16m
        alertname: FleetDiskLow
        exp_alerts:
          - exp_labels: {severity: warning, job: fleet-worker, instance: n1, node: one}
            exp_annotations:
              summary: "The disk of node one has 5% free."
              runbook_url: docs/runbooks/full-disk.md

  - name: a long queue that moves is not stuck
    interval: 1m
    input_series:
      - {series: 'fleet_queue_oldest_wait_seconds{pool="busy"}', values: 0+60x80}
      - {series: 'fleet_queue_wait_seconds_count{pool="busy"}', values: 0+1x80}
      - {series: 'fleet_queue_oldest_wait_seconds{pool="stuck"}', values: 0+60x80}
      - {series: 'fleet_queue_wait_seconds_count{pool="stuck"}', values: 7x80}
      - {series: 'fleet_demand_jobs{pool="busy", status="blocked"}', values: 9x80}
      - {series: 'fleet_demand_jobs{pool="stuck", status="unplaceable"}', values: 1x80}
    alert_rule_test:
      - {eval_time: 59m, alertname: FleetQueueStuck, exp_alerts: []}
      - eval_time: 70m
        alertname: FleetQueueStuck
        exp_alerts:
          - exp_labels: {severity: warning, pool: stuck}
            exp_annotations:
              summary: "Jobs wait in the pool stuck, and none has started there for an hour."
              runbook_url: docs/runbooks/stuck-job.md
      - {eval_time: 29m, alertname: FleetJobsUnplaceable, exp_alerts: []}
      - eval_time: 31m
        alertname: FleetJobsUnplaceable
        exp_alerts:
          - exp_labels: {severity: warning, pool: stuck}
            exp_annotations:
              summary: "The pool stuck has jobs that its nodes could not hold even if idle: 1."
              runbook_url: docs/runbooks/stuck-job.md

  - name: jobs stall or stop saving, and one that never saves is its user's affair
    interval: 1m
    input_series:
      - {series: 'fleet_stalled_jobs{pool="gpu"}', values: 1x20}
      - {series: 'fleet_checkpoint_age_seconds{pool="gpu", has_checkpoint="true"}', values: 600x9 18000x10}
      - {series: 'fleet_checkpoint_age_seconds{pool="gpu", has_checkpoint="false"}', values: 90000x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: FleetJobsStalled, exp_alerts: []}
      - eval_time: 11m
        alertname: FleetJobsStalled
        exp_alerts:
          - exp_labels: {severity: warning, pool: gpu}
            exp_annotations:
              summary: "The pool gpu has jobs that hold their nodes and make no progress: 1."
              runbook_url: docs/runbooks/hung-job.md
      - {eval_time: 9m, alertname: FleetCheckpointsOld, exp_alerts: []}
      - eval_time: 16m
        alertname: FleetCheckpointsOld
        exp_alerts:
          - exp_labels: {severity: warning, pool: gpu}
            exp_annotations:
              summary: "A job in the pool gpu has run for 5h 0m 0s without a new checkpoint."
              runbook_url: docs/runbooks/hung-job.md

  - name: an upgrade has an hour
    interval: 1m
    input_series:
      - {series: 'fleet_services{service="coordinator", version="0.2.0"}', values: 2x140}
      - {series: 'fleet_services{service="worker", version="0.2.0"}', values: 7x140}
      - {series: 'fleet_services{service="worker", version="0.1.0"}', values: _x70 1x70}
    alert_rule_test:
      - {eval_time: 69m, alertname: FleetVersionSkew, exp_alerts: []}
      - {eval_time: 120m, alertname: FleetVersionSkew, exp_alerts: []}
      - eval_time: 135m
        alertname: FleetVersionSkew
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "2 versions of Fleet are running."
              runbook_url: docs/runbooks/rolling-upgrade.md

  - name: a worker that does not come back from a restart, and a Redis that comes back empty
    interval: 1m
    input_series:
      - {series: 'up{job="fleet-worker", instance="a"}', values: 1 0x20}
      - {series: 'up{job="fleet-worker", instance="b"}', values: 1 0 1x19}
      - {series: 'fleet_needs_recovery', values: 0x9 1x10}
    alert_rule_test:
      - {eval_time: 5m, alertname: FleetWorkerDown, exp_alerts: []}
      - eval_time: 12m
        alertname: FleetWorkerDown
        exp_alerts:
          - exp_labels: {severity: warning, job: fleet-worker, instance: a}
            exp_annotations:
              summary: "The worker at a is down or stuck."
              runbook_url: docs/runbooks/bad-node.md
      - {eval_time: 5m, alertname: FleetJobsLost, exp_alerts: []}
      - eval_time: 12m
        alertname: FleetJobsLost
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "Redis has lost unfinished jobs, which wait for fleet recover."
              runbook_url: docs/runbooks/redis-down.md
