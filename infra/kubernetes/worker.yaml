# One worker on each GPU node. For nodes with other hardware, make a copy with its own selectors.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: worker
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: fleet-worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fleet-worker, app.kubernetes.io/part-of: fleet}
    spec:
      serviceAccountName: fleet
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      # In effect no limit: a worker exits by itself once its uploads have landed or fallen silent.
      terminationGracePeriodSeconds: 604800
      shareProcessNamespace: true # So that the pod's first process reaps the orphans that ranks leave.
      securityContext:
        fsGroup: 10002 # fleet-job's. The worker reads a role's token with that user's rights, as its jobs do.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: fleet
          command:
            - fleet
            - worker
            - --name=$(NODE_NAME)
            - --run-as=fleet-job
            - --cpus=$(REQUESTED_CPUS)
            - --memory=$(REQUESTED_MEMORY)
            - --http=[$(FLEET_NODE_ADDRESS)]:9401 # IPv4 or IPv6.
          ports: [{name: http, containerPort: 9401}]
          envFrom:
            - configMapRef: {name: fleet-settings}
            - secretRef: {name: fleet-storage, optional: true} # Not needed with a role.
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: FLEET_NODE_ADDRESS
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: REQUESTED_CPUS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            - name: REQUESTED_MEMORY
              valueFrom:
                resourceFieldRef: {resource: requests.memory}
            # A whole URL: jobs would inherit a variable that held only the password.
            - name: FLEET_REDIS_URL
              valueFrom:
                secretKeyRef: {name: fleet, key: worker-url}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 90
            terminationGracePeriodSeconds: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 600 # A process that is stuck would never exit by itself.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
            periodSeconds: 5
          # Set these to what a node can spare. The worker offers jobs the CPUs and memory that it requests.
          resources:
            requests:
              cpu: "32"
              memory: 256Gi
              ephemeral-storage: 200Gi # For staged checkpoints, caches and jobs' working folders.
            limits:
              memory: 256Gi # As requested, so that the kernel ends one rank before the kubelet evicts the whole pod.
              nvidia.com/gpu: 8 # All that the node has.
          # Root, only so that jobs can run as a user who cannot read the worker's credentials.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add: [CHOWN, DAC_OVERRIDE, KILL, SETGID, SETUID]
          volumeMounts:
            - {name: ca, mountPath: /etc/fleet/tls, readOnly: true}
            - {name: home, mountPath: /var/lib/fleet}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: ca
          secret:
            secretName: redis-tls
            items: [{key: ca.crt, path: ca.crt}]
        - {name: home, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}} # DataLoader workers and NCCL outgrow the default 64 MB at once.
---
apiVersion: v1
kind: Service
metadata:
  name: worker
spec:
  clusterIP: None # Lists every pod, ready or not, for Prometheus.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: fleet-worker}
  ports: [{name: http, port: 9401, targetPort: http}]
