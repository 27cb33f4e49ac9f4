# docs/deployment.md says how to make the four Secrets that these need: fleet, fleet-storage, redis and redis-tls.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: fleet
resources:
  - ../redis
  - account.yaml
  - redis.yaml
  - coordinator.yaml
  - worker.yaml
  - oom.yaml
  - server.yaml
  - ui.yaml
  - flower.yaml
  - network.yaml
# For InfiniBand or RoCE. Read rdma/kustomization.yaml first.
#components: [rdma]
# To scale the workers with the queue, add keda to that list. Read keda/kustomization.yaml first.
images:
  - name: fleet
    newName: registry.example.com/fleet # Yours, built from infra/Dockerfile.
    newTag: 0.2.0
configMapGenerator:
  - name: fleet-settings
    literals:
      - FLEET_STORAGE=s3://BUCKET/fleet # Yours.
      - AWS_DEFAULT_REGION=us-east-1
