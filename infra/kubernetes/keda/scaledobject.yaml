# The number of workers is the larger of what the two triggers ask for.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef: {name: worker}
  minReplicaCount: 0
  maxReplicaCount: 8 # Yours.
  pollingInterval: 15
  cooldownPeriod: 120
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 120}
  triggers:
    # The GPUs that are in use, and those that waiting jobs need.
    - type: prometheus
      name: gpus
      metadata:
        serverAddress: http://prometheus.monitoring:9090 # Yours.
        threshold: "8" # The GPUs of one worker.
        ignoreNullValues: "false" # With no leader to scrape there is no answer, and nothing changes.
        query: >-
          ((max(fleet_resources_reserved{pool="default",resource="GPU"}) or vector(0))
          + (max(fleet_demand_resources{pool="default",resource="GPU"}) or vector(0)))
          and on() fleet_queue_jobs{pool="default"}
    # Kubernetes chooses which pod to remove, and does not know which are idle. So all stay while any job runs. One more
    # comes while a job is blocked by the GPUs' fragments, and there is one for a sweep's driver or a job without GPUs.
    - type: prometheus
      name: workers
      metadata:
        serverAddress: http://prometheus.monitoring:9090 # Yours.
        threshold: "1"
        ignoreNullValues: "false"
        query: >-
          (max(fleet_nodes{pool="default",state="ready"}) + (max(fleet_demand_jobs{pool="default",status="blocked"}) > bool 0)
          and on() sum(fleet_jobs{pool="default",state="running"}) > 0)
          or ((sum(fleet_jobs{pool="default",state="queued"}) or vector(0)) > bool 0
          and on() fleet_queue_jobs{pool="default"})
