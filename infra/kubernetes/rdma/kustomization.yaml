# Gives each worker its node's RDMA devices, and lets jobs lock the memory that RDMA sends.
#
# A pod cannot set a limit on locked memory, and IPC_LOCK is lost when a job becomes fleet-job. So the worker lifts the
# limit as it starts. If your container runtime has LimitMEMLOCK=infinity, you need only the first operation.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: worker}
    patch: |
      # Use the name that your RDMA shared device plugin offers. In this path, ~1 stands for a slash.
      - {op: add, path: /spec/template/spec/containers/0/resources/limits/rdma~1rdma_shared_device_a, value: 1}
      - {op: add, path: /spec/template/spec/containers/0/securityContext/capabilities/add/0, value: SYS_RESOURCE}
      - {op: add, path: /spec/template/spec/containers/0/command/0, value: prlimit}
      - {op: add, path: /spec/template/spec/containers/0/command/1, value: --memlock=unlimited}
