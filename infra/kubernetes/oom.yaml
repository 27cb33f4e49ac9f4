# Since Kubernetes 1.28, when one process in a container runs out of memory, the kernel kills them all: here, the worker
# and every job on its node. This turns that off for workers' containers, which cannot do so for themselves.
# Leave it out if your kubelets have `singleProcessOOMKill: true`. It needs more than the `baseline` security level.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: single-process-oom
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: fleet-single-process-oom}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fleet-single-process-oom}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {nvidia.com/gpu.present: "true"} # As the workers'.
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      hostPID: true # To tell which container has a worker.
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: single-process-oom
          image: fleet
          command: [python, /opt/fleet/single_process_oom.py, /host/cgroup]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            runAsUser: 0 # The owner of the cgroups' files.
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cgroup, mountPath: /host/cgroup}
      volumes:
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
