# Each runbook_url is a path in Fleet's repository. Put the address at which you serve that in front of it.
# After a change, run: promtool test rules alerts.test.yml
groups:
  - name: fleet
    rules:
      - alert: FleetNoLeader
        expr: absent(fleet_leader == 1) unless on () max(fleet_redis_up{job="fleet-coordinator"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No coordinator leads, so no job starts, restarts or commits a checkpoint."
          runbook_url: docs/runbooks/coordinator-failover.md

      - alert: FleetCoordinatorDown
        expr: up{job="fleet-coordinator"} == 0 or fleet_healthy{job="fleet-coordinator"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The coordinator at {{ $labels.instance }} is down or stuck."
          runbook_url: docs/runbooks/coordinator-failover.md

      - alert: FleetRedisDown
        expr: max(fleet_redis_up{job="fleet-coordinator"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No coordinator reaches Redis."
          runbook_url: docs/runbooks/redis-down.md

      - alert: FleetRedisFilling
        expr: max(fleet_redis_memory_bytes) / max(fleet_redis_max_memory_bytes > 0) > 0.8
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Redis has used {{ $value | humanizePercentage }} of its maxmemory, and the fleet stops when it is full."
          runbook_url: docs/runbooks/redis-down.md

      - alert: FleetWorkerCutOff
        expr: |
          fleet_redis_up{job="fleet-worker"} == 0
          unless on () max(fleet_redis_up{job="fleet-coordinator"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The worker at {{ $labels.instance }} cannot write to Redis."
          runbook_url: docs/runbooks/redis-down.md

      - alert: FleetJobsLost
        expr: max(fleet_needs_recovery) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Redis has lost unfinished jobs, which wait for fleet recover."
          runbook_url: docs/runbooks/redis-down.md

      - alert: FleetStorageDown
        expr: max(fleet_storage_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Storage fails a write and a read from the leader."
          runbook_url: docs/runbooks/storage-down.md

      - alert: FleetStorageErrors
        expr: sum by (operation) (increase(fleet_storage_errors_total{operation!="probe"}[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Storage keeps failing at the {{ $labels.operation }} of checkpoints."
          runbook_url: docs/runbooks/storage-down.md

      - alert: FleetArchiveBehind
        expr: max(fleet_unarchived_bytes) > 256 * 1024 * 1024
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanize1024 }}B of logs and results are in Redis and not in storage."
          runbook_url: docs/runbooks/storage-down.md

      - alert: FleetWorkerDown
        expr: up{job="fleet-worker"} == 0 or fleet_healthy{job="fleet-worker"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The worker at {{ $labels.instance }} is down or stuck."
          runbook_url: docs/runbooks/bad-node.md

      - alert: FleetNodesLost
        expr: max by (pool) (fleet_nodes{state="lost"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The pool {{ $labels.pool }} has lost nodes: {{ $value }}."
          runbook_url: docs/runbooks/bad-node.md

      - alert: FleetNodesQuarantined
        expr: max by (pool, state) (fleet_nodes{state=~"quarantined|unhealthy"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The pool {{ $labels.pool }} has {{ $labels.state }} nodes: {{ $value }}."
          runbook_url: docs/runbooks/bad-node.md

      - alert: FleetGpusQuarantined
        expr: fleet_worker_gpus_quarantined * on (instance) group_left (node) fleet_worker_info > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.node }} has quarantined GPUs: {{ $value }}."
          runbook_url: docs/runbooks/bad-node.md

      - alert: FleetDiskLow
        expr: |
          (fleet_worker_disk_free_bytes / fleet_worker_disk_size_bytes < 0.1)
          * on (instance) group_left (node) fleet_worker_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The disk of node {{ $labels.node }} has {{ $value | humanizePercentage }} free."
          runbook_url: docs/runbooks/full-disk.md

      - alert: FleetQueueStuck
        expr: |
          max by (pool) (fleet_queue_oldest_wait_seconds) > 3600
          unless sum by (pool) (increase(fleet_queue_wait_seconds_count[1h])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Jobs wait in the pool {{ $labels.pool }}, and none has started there for an hour."
          runbook_url: docs/runbooks/stuck-job.md

      - alert: FleetJobsUnplaceable
        expr: max by (pool) (fleet_demand_jobs{status="unplaceable"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The pool {{ $labels.pool }} has jobs that its nodes could not hold even if idle: {{ $value }}."
          runbook_url: docs/runbooks/stuck-job.md

      - alert: FleetJobsStalled
        expr: max by (pool) (fleet_stalled_jobs) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The pool {{ $labels.pool }} has jobs that hold their nodes and make no progress: {{ $value }}."
          runbook_url: docs/runbooks/hung-job.md

      - alert: FleetCheckpointsOld
        expr: max by (pool) (fleet_checkpoint_age_seconds{has_checkpoint="true"}) > 4 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A job in the pool {{ $labels.pool }} has run for {{ $value | humanizeDuration }} without a new checkpoint."
          runbook_url: docs/runbooks/hung-job.md

      - alert: FleetVersionSkew
        expr: count(count by (version) (fleet_services)) > 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} versions of Fleet are running."
          runbook_url: docs/runbooks/rolling-upgrade.md
